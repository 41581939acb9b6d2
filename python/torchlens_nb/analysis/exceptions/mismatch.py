"""Explains sizes, dtypes and devices that do not match, by following each to where it began."""

import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from torchlens_nb.analysis.exceptions.axes import Axis, axes_of, meeting_axes, sources_of
from torchlens_nb.analysis.exceptions.clues import clue_at, name_of_tensor, tensors_of
from torchlens_nb.capture.listeners.failures import FailureFacts
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Arg, Clue, Failure, OpRecord, ParamRecord, RootCause

FOLLOWED = 3

_ABOUT_SIZES = re.compile("size|shape|channels|elements|dimension", re.IGNORECASE)
_ABOUT_DEVICES = re.compile(r"device|\btype\b.* should be the same", re.IGNORECASE)
_ABOUT_DTYPES = re.compile(r"type|not implemented for '", re.IGNORECASE)
# torch's messages have several names for each dtype.
_DTYPE_NAMES = {
    "float16": "half",
    "float32": "float",
    "float64": "double",
    "int32": "(?<!long )int",
    "int64": "long",
    "uint8": "byte",
}


class _Trail(NamedTuple):
    """A size, a dtype or a device of an operand, and the tensor that had it first."""

    what: str
    operand: Arg
    origin: Arg
    remark: str


def explain_mismatch(
    recording: Recording, failure: Failure, facts: FailureFacts
) -> RootCause | None:
    op = recording.document.ops[failure.op]
    for follow in (_follow_devices, _follow_sizes, _follow_dtypes):
        if trails := follow(recording, op, failure.message)[:FOLLOWED]:
            origins = (
                f"{it.what} comes from {name_of_tensor(recording, it.origin)}" for it in trails
            )
            clues = tuple(_clue(recording, trail) for trail in trails)
            return RootCause(", and ".join(dict.fromkeys(origins)), clues)
    return None


def _clue(recording: Recording, trail: _Trail) -> Clue:
    origin, what = (
        recording.record_of(trail.origin),
        f"{trail.what} of operand {trail.operand.name}",
    )
    if isinstance(origin, OpRecord) and origin.kind != "input":
        return clue_at(recording, origin, f"sets {what}: {trail.remark}")
    name = name_of_tensor(recording, trail.origin)
    return Clue(f"{name[0].upper()}{name[1:]} brings {what}: {trail.remark}")


def _follow_sizes(recording: Recording, op: OpRecord, message: str) -> list[_Trail]:
    if not _ABOUT_SIZES.search(message):
        return []
    named = Counter(map(int, re.findall(r"\d+", message)))
    free = re.search(r"except in dimension (\d+)", message)
    for one, other in meeting_axes(recording, op):
        is_free = free is not None and one.dim == int(free[1])
        if one.size != other.size and {one.size, other.size} <= named.keys() and not is_free:
            return [_follow_size(recording, one), _follow_size(recording, other)]
    operands = axes_of(recording, op)
    if len(operands) != 1 and op.func != "forward":
        return []
    # The other size is a number in the call, as in `view`, or a setting of the module.
    asked = set(map(int, re.findall(r"\d+", " ".join(arg.text or "" for arg in op.args))))
    odd = [[axis for axis in axes if axis.size not in {1, *asked}] for axes in operands]
    if "is invalid for input of size" in message:
        return [_follow_size(recording, axis) for axes in odd[:1] for axis in axes]
    # A size that is both in the expected shape and in the given one is not at fault.
    odd = [[axis for axis in axes if named[axis.size] == 1] for axes in odd]
    by_size = {axes[0].size: axes[0] for axes in reversed(odd) if len(axes) == 1}
    return [_follow_size(recording, axis) for axis in reversed(by_size.values())]


def _follow_size(recording: Recording, start: Axis) -> _Trail:
    axis, ops = start, recording.document.ops
    sources: list[Axis] = []
    while axis.arg.op is not None:
        sources = sources_of(recording, ops[axis.arg.op], axis.dim)
        if len(sources) != 1:
            break
        [axis] = sources
    remark = f"axis {axis.dim} of {list(axis.shape)}"
    if axis.arg.op is not None and (operands := tensors_of(ops[axis.arg.op])):
        shapes = [str(list(recording.record_of(arg).shape or ())) for arg in operands[:FOLLOWED]]
        remark += f", made from {' and '.join(shapes)}"
        remark += "; it may only hand on one of their sizes" * (len(sources) > 1)
    return _Trail(f"the size {start.size}", start.arg, axis.arg, remark)


def _follow_devices(recording: Recording, op: OpRecord, message: str) -> list[_Trail]:
    # A scalar on the CPU goes with any device.
    records = {arg: recording.record_of(arg) for arg in reversed(tensors_of(op))}
    args = {it.device: arg for arg, it in records.items() if it.shape or it.device != "cpu"}
    if len(args) < 2 or not _ABOUT_DEVICES.search(message):
        return []
    return [_follow(recording, arg, "device", lambda it: it.device) for arg in _in_order(op, args)]


def _follow_dtypes(recording: Recording, op: OpRecord, message: str) -> list[_Trail]:
    def is_named(arg: Arg) -> bool:
        dtype = recording.record_of(arg).dtype
        names = rf"\b({dtype}|{_DTYPE_NAMES.get(dtype, dtype)})(tensor|type)?\b"
        return bool(re.search(names, message, re.IGNORECASE))

    named = list(filter(is_named, tensors_of(op))) if _ABOUT_DTYPES.search(message) else []
    by_dtype = {recording.record_of(arg).dtype: arg for arg in reversed(named)}
    # When the message names one dtype, it does not say which operand should have had another.
    computed = [arg for arg in named if arg.param is None]
    args = _in_order(op, by_dtype) if len(by_dtype) > 1 else computed or named
    return [_follow(recording, arg, "dtype", lambda it: it.dtype) for arg in args]


def _in_order(op: OpRecord, args: dict[str, Arg]) -> list[Arg]:
    return sorted(args.values(), key=op.args.index)


def _follow(
    recording: Recording, start: Arg, noun: str, read: Callable[[OpRecord | ParamRecord], str]
) -> _Trail:
    arg, value = start, read(recording.record_of(start))
    remark = f"it is {value}" if noun == "dtype" else f"it is on {value}"
    while arg.op is not None:
        op = recording.document.ops[arg.op]
        operands = [(each, read(recording.record_of(each))) for each in tensors_of(op)]
        if same := [each for each, its in operands if its == value]:
            arg = same[0]
            continue
        if op.kind != "input":
            remark = f"its operand has {operands[0][1]}" if operands else "it makes a new tensor"
        invocation = recording.invocations.get(op.index)
        if noun == "dtype" and invocation and invocation.autocast:
            remark += ", under autocast"
        break
    return _Trail(f"the {noun} {value}", start, arg, remark)
