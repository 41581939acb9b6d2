"""What we know about each torch function. `table.py` is the way in."""
