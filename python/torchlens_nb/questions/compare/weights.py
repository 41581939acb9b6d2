"""Checks the weights that two runs read between their last agreement and a disagreement.

Weights are compared as they are applied. `nn.Linear` stores the transpose of what GPT-2's `Conv1D`
does, so there a plain copy is the mistake and a transposed one is right.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from posixpath import commonpath

import torch
from torch import Tensor

from torchlens_nb.arrays.layouts import Strided
from torchlens_nb.errors import ValueUnavailableError
from torchlens_nb.ops.arguments import argument
from torchlens_nb.ops.table import COPIES, FLOAT_CASTS, canonical, functions
from torchlens_nb.questions.compare.arrangement import Value
from torchlens_nb.questions.compare.stretch import Stretch
from torchlens_nb.questions.compare.value_graph import ValueGraph
from torchlens_nb.questions.compare.values import Difference, read_plain
from torchlens_nb.records.schema import Arg, OpRecord
from torchlens_nb.records.wording import counted, listed

_KNOWN_ORIENTATION = functions("linear addmm matmul embedding getitem")
_KEEPS_WEIGHT = FLOAT_CASTS | COPIES


@dataclass(eq=False)
class Weight:
    reader: OpRecord
    address: str
    # Without axes of length one. A matrix is turned so that the product is `x @ tensor`.
    tensor: Tensor
    turned: bool
    is_parameter: bool


def wrong_weight(stretch: Stretch) -> tuple[str, int | None] | None:
    """What is wrong with the first weight that has no equal, and the op of `after` to blame."""
    before, after = stretch.before, stretch.after
    old, new = _weights(before, stretch.old), _weights(after, stretch.new)
    # One run may add a bias only in its next op.
    lone_new = _lone(new, old + _weights(before, _readers(before, stretch.old)))
    lone_old = _lone(old, new + _weights(after, _readers(after, stretch.new)))
    matrices = [[w for w in lone if w.tensor.ndim > 1] for lone in (lone_old, lone_new)]
    one, factors = sorted(matrices, key=len)
    if len(one) == 1 and len({w.tensor.shape for w in factors}) > 1:
        # The layers of an adapter share a long address, which the places of the two ops show.
        shared = commonpath([w.address.replace(".", "/") for w in factors]).replace("/", ".")
        was, now = (
            listed(w.address.removeprefix(f"{shared}." * (ws is factors)) for w in ws)
            for ws in matrices
        )
        return f"After computes it from {now}, and before from {was}; they do not add up.", None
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


def stored_rounding(stretch: Stretch) -> str:
    """Why the stretch may differ by the rounding of what was stored, or "" if it may not.

    A merged adapter or a stored table was rounded before the run began. A parameter that only one
    run reads is no such thing.
    """
    old, new = _weights(stretch.before, stretch.old), _weights(stretch.after, stretch.new)
    lone = [[*filter(_has_effect, _lone(*sides, exact=True))] for sides in ((old, new), (new, old))]
    rounded = [w.address for w in (*lone[1], *lone[0]) if all(lone) or not w.is_parameter]
    return f"{listed(rounded, 1)} may have been rounded when stored" if rounded else ""


def _readers(graph: ValueGraph, roots: list[int]) -> list[int]:
    return [child for root in roots[-1:] for child in graph.children[root]]


def _lone(weights: list[Weight], others: list[Weight], exact: bool = False) -> list[Weight]:
    return [w for w in weights if not any(_is_same(w, other, exact) for other in others)]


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
                other = read_plain(before.side.recording.slot_as_read(index), "before").squeeze()
                if _close(own.tensor, other) or (other.ndim == 2 and _close(own.tensor, other.t())):
                    return f"{text}; it equals {param.address}."
    if rivals and rivals[0].tensor.shape == weight.tensor.shape:
        error = Difference(Strided(rivals[0].tensor), Strided(weight.tensor)).measure(0.0, 0.0)
        cells = f"{error.differing:,} of {counted(error.cells, 'cell')}"
        text += f" in {cells}, by up to {error.max_abs:.3g}"
    return f"{text}."


def _matters(weight: Weight) -> bool:
    """A buffer may be a mask."""
    return weight.is_parameter and _has_effect(weight)


def _has_effect(weight: Weight) -> bool:
    """A bias of zeros or a gain of ones changes nothing."""
    value = Value(0, weight.tensor)
    return not (value.is_constant and value.fingerprint.low in (0, 1) and weight.tensor.ndim < 2)


def _weights(graph: ValueGraph, roots: list[int]) -> list[Weight]:
    """A matrix comes before its bias, since it says more about what went wrong."""
    return sorted(_read_weights(graph, roots), key=lambda w: (w.reader.index, -w.tensor.ndim))


def _read_weights(graph: ValueGraph, roots: list[int]) -> Iterator[Weight]:
    recording = graph.side.recording
    for op in (graph.ops[root] for root in roots):
        # A view of a weight is judged where it is used.
        if op.index != roots[-1] and _viewed_param(graph, Arg("", op.index)) is not None:
            continue
        for arg in op.args:
            if (param := _viewed_param(graph, arg)) is None:
                continue
            slot = recording.slot_as_read(param) if arg.op is None else recording.slot("op", arg.op)
            with suppress(ValueUnavailableError):
                tensor, record = read_plain(slot, "").squeeze(), graph.side.params[param]
                turned = tensor.ndim == 2 and (
                    (op.func == "linear" and arg is argument(op, "weight"))
                    or (canonical(op.func) == "matmul" and arg.name == "0")
                )
                if tensor.is_floating_point() and tensor.numel() and not slot.changed:
                    tensor = tensor.t() if turned else tensor
                    yield Weight(op, record.address, tensor, turned, record.kind == "parameter")


def _viewed_param(graph: ValueGraph, arg: Arg) -> int | None:
    """The parameter that an argument is, or is a view or a cast of."""
    while arg.param is None and arg.op is not None:
        op = graph.ops[arg.op]
        if op.aliases is None and op.func not in _KEEPS_WEIGHT:
            return None
        arg = op.args[op.aliases or 0]
    return arg.param


def _is_same(weight: Weight, other: Weight, exact: bool) -> bool:
    if _holds(weight.tensor, other.tensor, exact):
        return True
    # Other functions, such as einsum and lstm, do not show which way round they read a matrix.
    known = weight.reader.func in _KNOWN_ORIENTATION and other.reader.func in _KNOWN_ORIENTATION
    return not known and weight.tensor.ndim == 2 and _holds(weight.tensor.t(), other.tensor, exact)


def _holds(one: Tensor | None, other: Tensor, exact: bool = False) -> bool:
    """Whether two weights are equal, or one is a piece of an even split of the other."""
    if one is None or one.ndim != other.ndim:
        return False
    small, large = sorted((one, other), key=Tensor.numel)
    axes = [axis for axis in range(one.ndim) if small.shape[axis] != large.shape[axis]]
    if len(axes) != 1:
        return _close(small, large, exact)
    return any(_close(small, piece, exact) for piece in large.split(small.shape[axes[0]], axes[0]))


def _close(one: Tensor, other: Tensor, exact: bool = False) -> bool:
    if one.shape != other.shape or not other.is_floating_point():
        return False
    eps = 0.0 if exact else max(torch.finfo(tensor.dtype).eps for tensor in (one, other))
    # Most weights that differ do so in their first cells.
    corner = (slice(4),) * one.ndim
    return not any(
        Difference(Strided(a), Strided(b)).measure(eps, None).differing
        for a, b in ((one[corner], other[corner]), (one, other))
    )
