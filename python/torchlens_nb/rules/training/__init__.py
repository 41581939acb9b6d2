"""The rules of a training run, one in each file. `observed.py` has what they are told."""
