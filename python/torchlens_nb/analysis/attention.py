"""The attention pattern that a fused `scaled_dot_product_attention` never materialised.

It is worked out again from the saved query, key and mask, a few rows of one head at a time, so
looking at one head of a long sequence costs no more than that head.
"""

import ast
import itertools
import math

import torch
from torch import Tensor

from torchlens_nb.analysis.replay import operand_slots, operand_value
from torchlens_nb.arrays.cells import CHUNK, Box, Cells, extent, whole
from torchlens_nb.records.errors import UsageError, ValueUnavailableError
from torchlens_nb.records.recording import Recording

FUSED = "scaled_dot_product_attention"
POSITIONAL = {"0": "query", "1": "key", "3": "attn_mask", "4": "dropout_p", "5": "is_causal"}


def attention_pattern(recording: Recording, index: int) -> Tensor:
    """The weights of every head, shaped (..., heads, queries, keys), before any dropout."""
    pattern = Attention(recording, index)
    return pattern.read(whole(pattern.shape))


class Attention(Cells):
    tolerance = 1e-5

    def __init__(self, recording: Recording, index: int) -> None:
        op = recording.document.ops[index]
        if op.func != FUSED or op.kind != "op":
            raise UsageError(f"{op.label} is not a completed {FUSED}, so it has no pattern")
        args = {POSITIONAL.get(arg.name, arg.name): arg for arg in op.args}

        def operand(name: str) -> Tensor:
            if args[name].writes:
                return operand_value(recording, args[name]).detach()
            # Left where it is kept: a loaded trace may come from a device that is not here.
            return operand_slots(recording, args[name])[0].get(f"the {name} of {op.label}").detach()

        def setting(name: str) -> float | None:
            if name not in args:
                return None
            if args[name].is_tensor:
                return float(operand(name))
            try:
                value = ast.literal_eval(args[name].text or "")
                return None if value is None else float(value)
            except (SyntaxError, TypeError, ValueError):
                raise ValueUnavailableError(f"{name} of {op.label} was not recorded") from None

        query, key = operand("query"), operand("key")
        if any(tensor.is_meta or tensor.is_nested for tensor in (query, key)):
            raise ValueUnavailableError("the pattern of meta or nested operands is not available")
        # With grouped heads, consecutive query heads share one key head.
        self.group = query.shape[-3] // key.shape[-3] if setting("enable_gqa") else 1
        spare = (*key.shape[:-3], 1) if self.group > 1 else key.shape[:-2]
        batch = torch.broadcast_tensors(*(torch.empty(*s, 0) for s in (query.shape[:-2], spare)))
        heads = tuple(batch[0].shape[:-1])
        key_heads = (*heads[:-1], -1) if self.group > 1 else heads
        self.query, self.key = query.expand(*heads, -1, -1), key.expand(*key_heads, -1, -1)
        self.shape = (*heads, query.shape[-2], key.shape[-2])
        self.dtype = torch.promote_types(query.dtype, torch.float32)
        self.mask = None
        if "attn_mask" in args and args["attn_mask"].is_tensor:
            self.mask = operand("attn_mask").expand(self.shape)
        elif "attn_mask" in args and args["attn_mask"].text != "None":
            raise ValueUnavailableError(f"the mask of {op.label} was not recorded as a tensor")
        self.causal = bool(setting("is_causal"))
        scale = setting("scale")
        self.scale = 1 / math.sqrt(query.shape[-1] or 1) if scale is None else scale
        self.note = "reconstructed from the saved query, key and mask"
        if setting("dropout_p"):
            self.note += ", before dropout"

    def read(self, box: Box) -> Tensor:
        *heads, rows, columns = (range(span.start, span.stop) for span in box)
        block = self.query.new_empty(extent(box), dtype=self.dtype)
        if not block.numel():
            return block
        # A softmax needs its whole row, however few columns were asked for.
        height = max(1, CHUNK // self.shape[-1])
        patterns = block.view(-1, len(rows), len(columns))
        with torch.autocast(block.device.type, enabled=False):
            for pattern, head in zip(patterns, itertools.product(*heads), strict=True):
                for top in range(0, len(rows), height):
                    weights = self._weights(head, rows[top : top + height])
                    pattern[top : top + height] = weights[:, columns.start : columns.stop]
        return block

    def _weights(self, head: tuple[int, ...], rows: range) -> Tensor:
        at: tuple[int | slice, ...] = (*head, slice(rows.start, rows.stop))
        key = self.key[(*head[:-1], head[-1] // self.group) if head else ()]
        scores = (
            self.query[at].to(self.dtype) @ key.to(self.query.device, self.dtype).T * self.scale
        )
        if self.causal:
            future = torch.ones_like(scores, dtype=torch.bool).triu_(rows.start + 1)
            scores.masked_fill_(future, -math.inf)
        if self.mask is not None:
            mask = self.mask[at].to(scores.device)
            scores += torch.where(mask, 0, -math.inf) if mask.dtype == torch.bool else mask
        # The fused kernel gives zeros, not NaN, to a query that may see no key.
        return scores.softmax(-1).masked_fill_(scores.isneginf().all(-1, keepdim=True), 0)
