"""Many runs of one model, which read or change chosen values and record nothing else."""
