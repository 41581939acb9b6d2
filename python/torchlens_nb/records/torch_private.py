"""Every use of torch's private API, so that a new torch release can break only this module."""

import torch


def version_of(tensor: torch.Tensor) -> int | None:
    """How often the tensor has been written. Inference tensors keep no count."""
    return None if tensor.is_inference() else tensor._version
