"""What only a run on an accelerator needs."""
