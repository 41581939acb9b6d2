"""Runs the real compiled code against the eager pass. `call.py` is the way in."""
