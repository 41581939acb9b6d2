"""The error that each op adds to that of its operands, and the verdict on a quantized model.

An op is run again on its partner's operands, so all that still differs is its own doing. A
quantized op may not run again, so then the float one is given the quantized run's operands.
"""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from msgspec.structs import replace

from torchlens_nb.analysis.matching.side import is_quantized
from torchlens_nb.analysis.propagate import recompute_each
from torchlens_nb.analysis.wording import describe_place
from torchlens_nb.arrays.layouts import Strided
from torchlens_nb.errors import ValueUnavailableError
from torchlens_nb.questions.compare.outcome import SUMMARIES, Diff, percent
from torchlens_nb.questions.compare.values import Difference, read_plain
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.values import Slot
from torchlens_nb.records.wording import counted

_BYTES = re.compile(r"q?u?int[1-8](?!\d)|float[48]")


def quantized_side(found: Diff) -> str | None:
    """The name of the one run that is quantized."""
    names = [name for name, side in found.sides() if _is_quantized(side)]
    return names[0] if len(names) == 1 else None


def _is_quantized(recording: Recording) -> bool:
    document = recording.document
    return (
        any(map(is_quantized, document.ops))
        or any(p.kind == "parameter" and _BYTES.match(p.dtype) for p in document.params)
        or any(param.quantized for param in document.params)
    )


def measure_added(found: Diff) -> None:
    ops = found.after.document.ops
    # A view has the error of its operand.
    own = {
        index: error
        for index, error in found.errors.items()
        if ops[index].aliases is None or ops[index].intervention or index == found.first_divergence
    }
    if not any(error.max_abs for error in own.values()):
        return
    backwards = found.quantized == "after" or not found.after.invocations
    measured = _measured(found, list(own), backwards)
    inherited: list[float] = []
    estimated = 0
    for op in ops:
        size = max((inherited[parent] for parent in op.parents), default=0.0)
        if (error := own.get(op.index)) is not None:
            if op.index not in measured:
                estimated += bool(size and error.relative)
                # Errors that have nothing to do with each other add up in their squares.
                square = error.relative**2 - size**2 if error.relative > size else 0.0
                measured[op.index] = math.sqrt(square) if size else error.relative
            found.errors[op.index] = replace(error, added=measured[op.index])
        inherited.append(found.errors[op.index].relative if op.index in found.errors else size)
    if estimated and found.quantized:
        found.notices.append(
            f"For {counted(estimated, 'op')} that cannot be run again, the error added is "
            "estimated from the errors of its operands."
        )


def _measured(found: Diff, own: list[int], backwards: bool) -> dict[int, float]:
    """By op of `after`. With `backwards`, it is the ops of `before` that run again."""
    source = found.before if backwards else found.after
    if not source.invocations:
        return {}

    def old_as_new(b: int) -> torch.Tensor:
        old, alignment = found.before.slot("op", found.pairs[b]), found.alignments.get(b)
        value = read_plain(old, "before")
        return (
            alignment.apply(value, found.after.document.ops[b].shape or ()) if alignment else value
        )

    def new_as_old(b: int) -> torch.Tensor:
        value = read_plain(found.after.slot("op", b), "after")
        return value.reshape(found.before.document.ops[found.pairs[b]].shape or ())

    places = {found.pairs[b]: b for b in reversed(own) if _is_in_order(found, b)}
    places = places if backwards else {b: b for b in own}
    partner = new_as_old if backwards else old_as_new
    substitutes: dict[int, Callable[[], torch.Tensor] | None] = {
        at: partial(partner, b) if found.errors[b].max_abs else None for at, b in places.items()
    }
    measured = {}
    with suppress(ValueUnavailableError):
        for at, value in recompute_each(source, substitutes):
            b, error = places[at], found.errors[places[at]]
            if value is source.slot("op", at).tensor:
                measured[b] = error.relative
            else:
                pair = Strided(partner(b)), Strided(read_plain(Slot(value), ""))
                cells = Difference(*(pair[::-1] if backwards else pair))
                measured[b] = cells.measure(error.rtol, math.inf).relative
    return measured


def _is_in_order(found: Diff, b: int) -> bool:
    """Whether the op has all the cells of its partner, and in the same order."""
    shapes = found.before.document.ops[found.pairs[b]].shape, found.after.document.ops[b].shape
    alignment = found.alignments.get(b)
    is_turned = alignment and (alignment.before_axes or alignment.after_axes)
    return not is_turned and len({math.prod(shape or ()) for shape in shapes}) == 1


def judge_quantized(found: Diff) -> None:
    """Every layer differs a little, so the first that does says nothing. Name the worst."""
    ops, first = found.after.document.ops, found.first_divergence
    if first is None or ops[first].kind == "input" or not found.errors:
        return
    worst = max(found.errors, key=lambda index: found.errors[index].added)
    if not (added := found.errors[worst].added):
        return
    found.most_added = worst
    place = describe_place(found.after, ops[worst])
    found.headline = f"Quantization adds most error at {place}: {percent(added)}"
    if outputs := [
        found.errors[op.index] for op in ops if op.kind == "output" and op.index in found.errors
    ]:
        found.headline += f"; the outputs differ by {percent(max(e.relative for e in outputs))}"
    advice = "leave this layer in float, or give it more bits or a scale for each channel"
    kept = {name: text for name, text in found.findings.items() if name in SUMMARIES}
    cause = f"It is quantized only in {found.quantized}, and is this far off on equal operands."
    found.findings = {"cause": cause, "try": advice} | kept
