"""Removes the rounding from a comparison that it leaves in doubt.

In bfloat16 a right layer is off by as much as a dropped bias, so no tolerance tells them apart.
Both runs are then replayed in a wider float, from the same inputs and weights, and compared again.
"""

import math
from collections.abc import Callable

import torch
from msgspec.structs import replace

from torchlens_nb.analysis.contributions import CHECKPOINT
from torchlens_nb.analysis.propagate import propagate
from torchlens_nb.analysis.replay import replay, weight_as_read, widest_float
from torchlens_nb.arrays.layouts import Strided
from torchlens_nb.capture.aliasing import memory_roots, root_of
from torchlens_nb.capture.values.free_memory import free_memory
from torchlens_nb.errors import ValueUnavailableError
from torchlens_nb.questions.compare.added import measure_added
from torchlens_nb.questions.compare.outcome import Diff, percent
from torchlens_nb.questions.compare.value_graph import data_parents
from torchlens_nb.questions.compare.values import DEFAULT_RTOL, Difference, Tolerance, kernel_noise
from torchlens_nb.records.recording import Recording
from torchlens_nb.tensors.facts import FLOATING, is_dense, is_out_of_memory

_HALVES = ("bfloat16", "float16")
# What is left in float64 of the rounding of numbers that were stored or written in float32.
_RTOL_OF_FLOAT64 = 5e-6
# The share of the tolerance by which one rounding of its weights may move the result of a layer.
_STORED_SHARE = 0.2

# Its last argument says whether ops must be paired by their values.
Compare = Callable[[tuple[Recording, Recording], Tolerance, bool], Diff]


def remove_rounding(found: Diff, compare: Compare) -> None:
    """Revises the verdict, if a mistake could be hiding within its tolerance."""
    rtol = max((error.rtol for error in found.errors.values() if error.max_abs), default=0.0)
    is_coarse = rtol > DEFAULT_RTOL["float32"]
    if not _is_in_doubt(found, is_coarse):
        return
    conditions = [side.document.conditions for _, side in found.sides()]
    dtype = torch.float32
    if not is_coarse or any(each.tf32 for each in conditions):
        dtypes = (widest_float(device) for each in conditions for device in each.devices)
        dtype = min(dtypes, key=lambda widest: widest.itemsize, default=torch.float64)
    tolerance = Tolerance(DEFAULT_RTOL["float32"] if is_coarse else _RTOL_OF_FLOAT64, None)
    try:
        sides = _widened(found, dtype)
        wide = compare(sides, tolerance, found.match == "values")
        size = wide.blamed_error.relative if wide.blamed_error else 1.0
        if stored := wide.stored_rounding * (size <= _STORED_SHARE * rtol):
            # No replay removes that rounding, and a larger mistake may come after it.
            wide = compare(sides, Tolerance(_STORED_SHARE * rtol, None), True)
            if _added_by_blamed(wide) <= _STORED_SHARE * rtol:
                _leave_in_doubt(found, rtol, stored)
                return
    except Exception as error:
        if not (isinstance(error, ValueUnavailableError) or is_out_of_memory(error)):
            raise
        reason = str(error) if isinstance(error, ValueUnavailableError) else "memory ran out"
        _leave_in_doubt(found, rtol, f"the runs could not be replayed in a wider float ({reason})")
        return
    name = str(dtype).removeprefix("torch.")
    if wide.first_divergence is not None:
        found.take_blame(wide)
        found.notices.append(f"The blame and its error are from a replay of both in {name}.")
    elif found.first_divergence is not None and not found.outputs_agree:
        found.findings["cause"] = f"Rounding alone: replayed in {name}, the runs agree."
        found.findings["try"] = "compute this part in a wider float"
    elif found.match == "values":
        found.take_blame(wide)
        found.caveats, found.headline = wide.caveats, f"{wide.headline}, replayed in {name}"


def doubt_own_derivatives(found: Diff) -> None:
    """A backward pass is not replayed. Of equal forward passes, autograd's own are equal too."""
    errors = found.gradient_errors.values()
    rtol = max((error.rtol for error in errors if error.max_abs), default=0.0)
    if rtol <= DEFAULT_RTOL["float32"] or found.first_divergence is not None:
        return
    is_other_code = found.match == "values" or found.section("computation", "wiring", "unmatched")
    for name, side in found.sides():
        ops = side.document.ops
        for op in (op for op in ops if op.dtype in FLOATING and op.kind == "op"):
            is_cut = not op.requires_grad and any(ops[at].requires_grad for at in data_parents(op))
            if (is_cut and is_other_code) or op.autograd_function not in ("", CHECKPOINT):
                what = f"{op.autograd_function or op.label} in {name} sets its own derivative"
                _leave_in_doubt(found, rtol, f"{what}, and gradients are not replayed wider")
                return


def _added_by_blamed(found: Diff) -> float:
    if found.first_divergence is None or found.first_divergence not in found.errors:
        return 0.0
    measure_added(found)
    return found.errors[found.first_divergence].added


def _is_in_doubt(found: Diff, is_coarse: bool) -> bool:
    first = found.first_divergence
    if first is not None and (found.after.document.ops[first].kind == "input" or not is_coarse):
        return False
    if found.match == "values":
        return is_coarse or (found.status == "equal" and "onset" in found.findings)
    # The same code on the same weights has no mistake to hide.
    edits = [change for change in found.section("observation") if change.kind == "parameter"]
    return is_coarse and bool(edits or found.section("computation", "wiring", "unmatched"))


def _leave_in_doubt(found: Diff, rtol: float, reason: str) -> None:
    found.notices.append(f"A mistake of up to {percent(rtol)} would pass for rounding: {reason}.")
    if found.status == "equal":
        found.status = "close"
        found.headline = found.headline.replace("Equal", "Close", 1) + "; rounding may hide more"


def _widened(found: Diff, dtype: torch.dtype) -> tuple[Recording, Recording]:
    needed: dict[str, int] = {}
    for name, side in found.sides():
        if not side.invocations:
            raise ValueUnavailableError(f"{name} was not captured in this process")
        _refuse_edited_weights(side)
        for op in side.document.ops:
            if op.aliases is None and op.shape is not None:
                size = dtype.itemsize * torch.Size(op.shape).numel()
                needed[op.device] = needed.get(op.device, 0) + size
    # The system would kill the process rather than refuse it memory.
    if any(size > free_memory(torch.device(device)) / 2 for device, size in needed.items()):
        raise ValueUnavailableError("it would take too much memory")
    return _replayed(found.before, found.after, dtype), _replayed(found.after, found.before, dtype)


def _replayed(recording: Recording, other: Recording, dtype: torch.dtype) -> Recording:
    """The run in `dtype`. What it holds in float32 and the other run in half is rounded alike."""
    given, theirs = _given(recording), _given(other)
    halves = {value.dtype for value in theirs.values() if value.itemsize == 2}
    halves -= {value.dtype for value in given.values()}
    shared = {_checksum(value) for value in theirs.values() if value.itemsize > 2 and halves}
    rounded = {
        key: value.to(next(iter(halves)))
        for key, value in given.items()
        if halves and value.itemsize > 2 and _checksum(value) not in shared
    }
    inputs = {
        at: rounded.get((kind, at), value) for (kind, at), value in given.items() if kind == "op"
    }
    params = {at: value for (kind, at), value in rounded.items() if kind == "param"}
    everything = range(len(recording.document.ops))
    wide = propagate(recording, inputs, params=params, recompute=everything, dtype=dtype)
    for index in wide.rounded:
        if (op := recording.document.ops[index]).dtype in _HALVES and op.parents:
            raise ValueUnavailableError(f"{op.label} runs only in {op.dtype}")
    # The loss is among the results that are compared.
    wide.document = replace(wide.document, backward=recording.document.backward)
    return wide


def _given(recording: Recording) -> dict[tuple[str, int], torch.Tensor]:
    """The floats among the inputs and the weights."""
    document = recording.document
    inputs = (op for op in document.ops if op.kind == "input")
    found = {("op", op.index): recording.slot("op", op.index).get(op.label) for op in inputs}
    read = (at for at, users in enumerate(recording.users_of) if users)
    found |= {("param", at): weight_as_read(recording, at) for at in read}
    return {key: v for key, v in found.items() if is_dense(v) and v.is_floating_point()}


def _checksum(value: torch.Tensor) -> int:
    """The same for a tensor and for its transpose."""
    return int(value.float().view(torch.int32).sum())


def _refuse_edited_weights(recording: Recording) -> None:
    """A write through `.data` leaves no mark, and a replay would read the new weight."""
    ops = recording.document.ops
    roots = memory_roots(ops)
    for op in ops:
        saved = recording.slot("op", op.index)
        reads_weight = any(root_of(arg, roots)[0] == "param" for arg in op.args if arg.is_tensor)
        is_computed = op.aliases is None and not (op.intervention or saved.missing)
        if reads_weight and is_computed and is_dense(saved.get()):
            cells = Difference(Strided(saved.get()), Strided(replay(recording, op)))
            if cells.measure(0.0, math.inf).relative > kernel_noise(op.dtype):
                raise ValueUnavailableError(f"a weight of {op.label} has changed since capture")
