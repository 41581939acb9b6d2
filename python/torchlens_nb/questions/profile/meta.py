"""Makes attention on the meta device take the memory that it takes in a real run.

On meta, torch always works attention out step by step, which holds every weight of every head. A
real device uses a fused kernel that never does, so a long sequence would seem far too costly.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from torchlens_nb.internals.torch_private import fused_cpu_attention


class FusedAttentionOnMeta(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        fused = _fused(*args, **kwargs) if func is F.scaled_dot_product_attention else None
        return func(*args, **kwargs) if fused is None else fused


def _fused(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: object,
) -> torch.Tensor | None:
    """None where the CPU would not use its fused kernel either."""
    shapes_fit = query.dim() == key.dim() == 4 and query.shape[-1] == value.shape[-1]
    mask_fits = attn_mask is None or (
        type(attn_mask) is torch.Tensor and not attn_mask.requires_grad
    )
    if not (query.is_meta and shapes_fit and mask_fits) or dropout_p:
        return None
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.empty_like(attn_mask, dtype=query.dtype)
    return fused_cpu_attention(query, key, value, is_causal, attn_mask)
