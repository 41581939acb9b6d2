"""All that is installed in the process to see a running model."""
