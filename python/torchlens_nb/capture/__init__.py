"""From a running model to records."""
