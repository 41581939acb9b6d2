"""What looks wrong in a run whose numbers are finite.

`registry.py` knows every rule, each of which is one file in a folder here. `survey.py` applies them
to a trace.
"""
