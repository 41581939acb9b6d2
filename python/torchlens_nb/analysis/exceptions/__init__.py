"""Explains the exceptions whose message hides the cause. Each file knows one kind."""
