"""Noting the state around a call, making the call again, and putting everything back."""
