"""The search for results that depend on other rows, on later positions or on padding."""
