"""The attention pattern that a fused `scaled_dot_product_attention` never materialised.

It is worked out again from the saved query, key and mask, a few rows of one head at a time, so
looking at one head of a long sequence costs no more than that head. No row is handed out unless,
multiplied by the saved values, it gives the op's saved output.
"""

import itertools
import math
import re

import torch
from torch import Tensor

from torchlens_nb.analysis.replay import operand_slots, operand_value
from torchlens_nb.arrays.cells import CHUNK, Box, Cells, extent, whole
from torchlens_nb.capture.nonfinite.call import number_in
from torchlens_nb.errors import UsageError, ValueUnavailableError
from torchlens_nb.ops.arguments import argument_names
from torchlens_nb.records.recording import Recording

FUSED = "scaled_dot_product_attention"

# Accelerators multiply float32 in fewer bits when TF32 is on.
_LEAST_TOLERANCE = 4e-3
_CAUSAL_BIAS = re.compile(r"causal_(upper_left|lower_right)\((\d+), (\d+)\)")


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
        args = dict(zip(argument_names(op), op.args, strict=True))

        def operand(name: str) -> Tensor:
            if args[name].writes or args[name].op is None:
                return operand_value(recording, args[name]).detach()
            # Left where it is kept: a loaded trace may come from a device that is not here.
            return operand_slots(recording, args[name])[0].get(f"the {name} of {op.label}").detach()

        def setting(name: str) -> float | None:
            if name not in args:
                return None
            if args[name].is_tensor:
                return float(operand(name))
            try:
                return None if args[name].text == "None" else number_in(args[name].text or "")
            except ValueError:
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
        # For causal attention, how many keys past its own position a query sees.
        self.lookahead = 0 if setting("is_causal") else None
        if "attn_mask" in args and args["attn_mask"].is_tensor:
            self.mask = operand("attn_mask").expand(self.shape)
        elif "attn_mask" in args and args["attn_mask"].text != "None":
            if not (bias := _CAUSAL_BIAS.fullmatch(args["attn_mask"].text or "")):
                raise ValueUnavailableError(f"the mask of {op.label} was not recorded as a tensor")
            self.lookahead = 0 if bias[1] == "upper_left" else int(bias[3]) - int(bias[2])
        scale = setting("scale")
        self.scale = 1 / math.sqrt(query.shape[-1] or 1) if scale is None else scale
        self.note = "reconstructed from the saved query, key and mask"
        self.label = op.label
        # The saved values and output, against which each row is checked.
        self.proof: tuple[Tensor, Tensor] | None = None
        if setting("dropout_p"):
            self.note += ", before dropout, so not checked against the output"
            return
        try:
            value, output = operand("value"), recording.slot("op", index).get().detach()
        except ValueUnavailableError:
            self.note += ", and not checked against the output, for want of saved values"
            return
        if op.intervention:
            self.note += ", and not checked against the output, which an intervention replaced"
        elif output.shape[:-1] != self.shape[:-1]:
            self.note += ", and not checked against the output, which has further heads"
        else:
            self.proof = (value.expand(*key_heads, -1, -1), output)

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
        key_head = (*head[:-1], head[-1] // self.group) if head else ()
        key = self.key[key_head]
        scores = (
            self.query[at].to(self.dtype) @ key.to(self.query.device, self.dtype).T * self.scale
        )
        if self.lookahead is not None:
            future = torch.ones_like(scores, dtype=torch.bool).triu_(
                rows.start + 1 + self.lookahead
            )
            scores.masked_fill_(future, -math.inf)
        if self.mask is not None:
            mask = self.mask[at].to(scores.device)
            scores += torch.where(mask, 0, -math.inf) if mask.dtype == torch.bool else mask
        # The fused kernel gives zeros, not NaN, to a query that may see no key.
        weights = scores.softmax(-1).masked_fill_(scores.isneginf().all(-1, keepdim=True), 0)
        if self.proof:
            self._check(weights, scores, self.proof[0][key_head], self.proof[1][at])
        return weights

    def _check(self, weights: Tensor, scores: Tensor, value: Tensor, output: Tensor) -> None:
        rounding = max(torch.finfo(output.dtype).eps, torch.finfo(self.query.dtype).eps)
        value, output = value.to(weights), output.to(weights)
        # The kernel rounds the scores too, and softmax turns an error in a large score into a
        # like share of its weight. Under autocast it has even rounded the query and the key.
        size = (weights * scores.abs().nan_to_num_(0, 0, 0)).sum(-1, keepdim=True)
        share = max(8 * rounding, _LEAST_TOLERANCE) + 4 * rounding * size
        slack = share * value.abs().amax(0) + torch.finfo(output.dtype).tiny
        # A NaN compares as false. A row that holds one is shown, since that is what it should be.
        if bool(((weights @ value - output).abs() > slack).any()):
            raise ValueUnavailableError(
                f"the pattern worked out for {self.label} does not give its saved output, so it is "
                "not the one that the kernel used"
            )
