"""Checks the weights that two runs read between their last agreement and a disagreement.

Weights are compared as they are applied. `nn.Linear` stores the transpose of what GPT-2's `Conv1D`
does, so there a plain copy is the mistake and a transposed one is right.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from torchlens_nb.analysis.matching.side import param_slot
from torchlens_nb.arrays.layouts import Strided
from torchlens_nb.errors import ValueUnavailableError
from torchlens_nb.questions.compare.arrangement import Value
from torchlens_nb.questions.compare.value_graph import ValueGraph
from torchlens_nb.questions.compare.values import Difference, read_plain
from torchlens_nb.records.schema import Arg, OpRecord

_KNOWN_ORIENTATION = {"linear", "addmm", "matmul", "mm", "embedding", "getitem"}


@dataclass(eq=False)
class Weight:
    reader: OpRecord
    address: str
    # Without axes of length one. A matrix is turned so that the product is `x @ tensor`.
    tensor: Tensor
    turned: bool
    is_parameter: bool


def wrong_weight(
    before: ValueGraph, old_ops: list[int], after: ValueGraph, new_ops: list[int]
) -> tuple[str, int | None] | None:
    """What is wrong with the first weight that has no equal, and the op of `after` to blame."""
    old, new = [*_weights(before, old_ops)], [*_weights(after, new_ops)]
    # A matrix says more about what went wrong than its bias.
    old, new = (sorted(ws, key=lambda w: (w.reader.index, -w.tensor.ndim)) for ws in (old, new))
    lone_new = [w for w in new if not any(_is_same(w, other) for other in old)]
    lone_old = [w for w in old if not any(_is_same(w, other) for other in new)]
    for weight in new:
        for other in old if weight in lone_new else lone_old:
            if _holds(weight.tensor.t() if weight.tensor.ndim == 2 else None, other.tensor):
                return _transposed(weight, other), weight.reader.index
    for weight in lone_new:
        rivals = [other for other in lone_old if other.tensor.numel() == weight.tensor.numel()]
        if rivals or _matters(weight):
            return _unlike(weight, rivals, old, before), weight.reader.index
    for weight in filter(_matters, lone_old):
        return f"Before reads {weight.address} here, and after reads no equal of it.", None
    return None


def _transposed(weight: Weight, other: Weight) -> str:
    whose = "its partner" if weight.tensor.numel() == other.tensor.numel() else "its share of"
    text = f"{weight.address} is the transpose of {whose} {other.address}"
    if weight.turned == other.turned:
        return f"{text}."
    funcs = (weight.reader.func, other.reader.func)[:: 1 if weight.turned else -1]
    return f"As applied, {text}: {funcs[0]} transposes its weight and {funcs[1]} does not."


def _unlike(weight: Weight, rivals: list[Weight], read: list[Weight], before: ValueGraph) -> str:
    partner = f"its partner {rivals[0].address}" if rivals else "any weight that before reads here"
    own = Value(0, weight.tensor)
    if rivals and own.fingerprint.gap(Value(0, rivals[0].tensor).fingerprint) < 1e-6:
        return f"{weight.address} has the numbers of {partner} in another order."
    text = f"{weight.address} does not equal {partner}"
    if own.is_constant:
        return f"{text}: every cell is {own.fingerprint.low:g}, as if it had never been loaded."
    names = {other.address for other in read}
    for index, param in enumerate(before.side.params):
        if prod(param.shape) == own.size and param.address not in names:
            with suppress(ValueUnavailableError):
                other = read_plain(param_slot(before.side.recording, index), "before").squeeze()
                if _close(own.tensor, other) or (other.ndim == 2 and _close(own.tensor, other.t())):
                    return f"{text}; it equals {param.address}."
    if rivals and rivals[0].tensor.shape == weight.tensor.shape:
        error = Difference(Strided(rivals[0].tensor), Strided(weight.tensor)).measure(0.0, 0.0)
        text += (
            f": {error.differing:,} of {error.cells:,} cells differ, by up to {error.max_abs:.3g}"
        )
    return f"{text}."


def _matters(weight: Weight) -> bool:
    """A buffer may be a mask, and a bias of zeros or a gain of ones changes nothing."""
    value = Value(0, weight.tensor)
    idle = value.is_constant and value.fingerprint.low in (0, 1) and weight.tensor.ndim < 2
    return weight.is_parameter and not idle


def _weights(graph: ValueGraph, roots: list[int]) -> Iterator[Weight]:
    recording = graph.side.recording
    for op in (graph.ops[root] for root in roots):
        # A view of a weight is judged where it is used.
        if op.index != roots[-1] and _viewed_param(graph, Arg("", op.index)) is not None:
            continue
        for arg in op.args:
            if (param := _viewed_param(graph, arg)) is None:
                continue
            slot = param_slot(recording, param) if arg.op is None else recording.slot("op", arg.op)
            with suppress(ValueUnavailableError):
                tensor, record = read_plain(slot, "").squeeze(), graph.side.params[param]
                turned = tensor.ndim == 2 and (
                    (op.func == "linear" and arg.name in ("1", "weight"))
                    or (op.func in ("matmul", "mm") and arg.name == "0")
                )
                if tensor.is_floating_point() and tensor.numel() and not slot.changed:
                    tensor = tensor.t() if turned else tensor
                    yield Weight(op, record.address, tensor, turned, record.kind == "parameter")


def _viewed_param(graph: ValueGraph, arg: Arg) -> int | None:
    """The parameter that an argument is, or is a view or a cast of."""
    while arg.param is None and arg.op is not None:
        op = graph.ops[arg.op]
        if op.aliases is None and op.func not in ("to", "contiguous", "float", "type_as"):
            return None
        arg = op.args[op.aliases or 0]
    return arg.param


def _is_same(weight: Weight, other: Weight) -> bool:
    if _holds(weight.tensor, other.tensor):
        return True
    # Other functions, such as einsum and lstm, do not show which way round they read a matrix.
    known = {weight.reader.func, other.reader.func} <= _KNOWN_ORIENTATION
    return not known and weight.tensor.ndim == 2 and _holds(weight.tensor.t(), other.tensor)


def _holds(one: Tensor | None, other: Tensor) -> bool:
    """Whether two weights are equal, or one is a piece of an even split of the other."""
    if one is None or one.ndim != other.ndim:
        return False
    small, large = sorted((one, other), key=Tensor.numel)
    axes = [axis for axis in range(one.ndim) if small.shape[axis] != large.shape[axis]]
    if len(axes) != 1:
        return _close(small, large)
    return any(_close(small, piece) for piece in large.split(small.shape[axes[0]], axes[0]))


def _close(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape or not other.is_floating_point():
        return False
    eps = max(torch.finfo(tensor.dtype).eps for tensor in (one, other))
    # Most weights that differ do so in their first cells.
    corner = (slice(4),) * one.ndim
    return not any(
        Difference(Strided(a), Strided(b)).measure(eps, None).differing
        for a, b in ((one[corner], other[corner]), (one, other))
    )
