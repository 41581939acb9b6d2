"""The reductions over tokens that `tl.collect` has by name."""

import re
from collections.abc import Callable, Sequence

import torch

from torchlens_nb.capture.interventions import Place
from torchlens_nb.errors import UsageError


def _mean(value: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    # Padding may hold NaN, so it is replaced and not multiplied by zero.
    wide = value.to(torch.promote_types(value.dtype, torch.float32))
    mean = wide.masked_fill(~real[..., None], 0).sum(1) / real.sum(1, keepdim=True)
    return mean.to(value.dtype) if value.is_floating_point() else mean


def _last_token(value: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    rows, positions = (torch.arange(length, device=value.device) for length in real.shape)
    return value[rows, (real * positions).amax(1)]


REDUCTIONS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "mean": _mean,
    "last_token": _last_token,
}


def reduce_tokens(
    name: str, value: torch.Tensor, place: Place, given: Sequence[tuple[str, torch.Tensor]]
) -> torch.Tensor:
    """`given` are the tensors of the batch, under the model's names for them."""
    problem = f"reduce={name!r} cannot reduce {place}, of shape {list(value.shape)}"
    if value.ndim != 3:
        raise UsageError(f"{problem}: it takes [batch, token, feature]; give a function instead")
    # A tensor inside a dict or an object, such as `batch['attention_mask']`, goes by its own name.
    inputs = {re.findall(r"\w+", path)[-1]: tensor for path, tensor in reversed(given)}
    has_decoder = any(key.startswith("decoder_") for key in inputs)
    in_decoder = has_decoder and "encoder" not in place.name.split(".")
    mask = inputs.get("decoder_attention_mask" if in_decoder else "attention_mask")
    if mask is None:
        rows = {len(tensor) for _, tensor in given if tensor.ndim}
        if value.shape[0] not in rows and value.shape[1] in rows:
            raise UsageError(f"{problem}: its batch axis is not the first; give a function instead")
        return REDUCTIONS[name](value, value.new_ones(value.shape[:2], dtype=torch.bool))
    if mask.shape != value.shape[:2]:
        raise UsageError(f"{problem}: the attention mask has shape {list(mask.shape)}")
    if (mask < 0).any():
        raise UsageError(f"{problem}: the attention mask is additive, and not 1 for a real token")
    real = mask.to(value.device) != 0
    if not real.any(1).all():
        raise UsageError(f"{problem}: the attention mask leaves no token in one row")
    return REDUCTIONS[name](value, real)
