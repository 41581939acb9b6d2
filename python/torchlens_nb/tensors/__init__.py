"""Plain facts about any tensor, and the tensors inside any object."""
