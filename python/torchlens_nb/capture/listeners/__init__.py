"""Turn what the observer and autograd report into records."""
