"""What looks wrong in a run whose numbers are finite. `survey.py` is the way in."""
