"""See inside any PyTorch model from a notebook cell."""
