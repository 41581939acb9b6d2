"""The rules about code that `torch.compile` has compiled."""
