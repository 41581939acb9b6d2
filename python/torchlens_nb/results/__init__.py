"""The objects that users hold, and the calls that make a trace."""
