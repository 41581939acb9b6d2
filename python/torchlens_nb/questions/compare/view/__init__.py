"""How a comparison is shown: its card, its plot, its widget and its page."""
