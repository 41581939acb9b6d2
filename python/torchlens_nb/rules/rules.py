"""The codes whose rules are not in the registry yet."""

RUN_CODES = ("growing", "never_zeroed", "steps_skipped")
