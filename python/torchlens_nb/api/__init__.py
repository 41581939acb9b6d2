"""The public functions that take any kind of result."""
