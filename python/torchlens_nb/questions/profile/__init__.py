"""Time and memory, measured in further runs of a recorded call and laid on its records."""
