"""The codes whose rules are not in the registry yet."""

LEAK_CODES = ("batch_leak", "future_leak", "padding_leak")
RUN_CODES = ("growing", "never_zeroed", "steps_skipped")
