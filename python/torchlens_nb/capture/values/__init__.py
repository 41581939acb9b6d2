"""Keeping the values of a run: which ones, within what budget, and where."""
