"""Makes one op's call again from the values that the trace has kept, as it was or wider."""

import re
from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from msgspec.structs import replace

from torchlens_nb.capture.aliasing import Root, memory_roots, root_of
from torchlens_nb.errors import ValueUnavailableError
from torchlens_nb.ops.functions import describe
from torchlens_nb.ops.table import FLOAT_CASTS, functions
from torchlens_nb.records.recording import Invocation, Recording
from torchlens_nb.records.schema import Arg, OpRecord
from torchlens_nb.records.values import Slot
from torchlens_nb.rerun.invoke import invoke, overlay, substitute
from torchlens_nb.tensors.bits import bits_of, sum_of_bits
from torchlens_nb.tensors.facts import is_dense, stored_numbers

# Kernels choose their order of summation by memory layout, so a replay may round otherwise.
_ROUNDINGS = 8
_LEAST_TOLERANCE = {4: 1e-5, 8: 1e-12}
_PACKED = re.compile(r"torch\.(bits.*|u?int[1-7]|float4.*)")
# A float of 8 bits or fewer is a way to quantize, which is part of what the model computes.
_ROUNDING = (torch.float16, torch.bfloat16, torch.float32, torch.complex32, torch.complex64)
_NAMED_CASTS = FLOAT_CASTS - functions("to type type_as double cdouble")
# A few roundings in the narrowest float, and far less than other random numbers would change.
_SAME_DRAWS = 0.03

_checksums: WeakKeyDictionary[Recording, dict[int, torch.Tensor]] = WeakKeyDictionary()


def operand_slots(recording: Recording, arg: Arg) -> list[Slot]:
    """Where the operand's value is kept, followed by the writes that are laid over it."""
    if arg.op is not None:
        base = recording.slot("op", arg.op)
    else:
        assert arg.param is not None
        base = recording.slot_as_read(arg.param)
    return [base, *(recording.slot("op", write.op) for write in arg.writes)]


def operand_value(recording: Recording, arg: Arg) -> torch.Tensor:
    """The operand as the op saw it. A weight that has changed since is refused."""
    refuse_changed_weight(recording, arg)
    value, *written = (slot.get("an operand") for slot in operand_slots(recording, arg))
    for write, cells in zip(arg.writes, written, strict=True):
        value = overlay(value, write, cells.to(value.device))
    # A spilled value is mapped on the CPU, wherever it was computed. A loaded trace runs no call
    # again, and this machine may lack its device.
    if arg.op is not None and value.is_cpu and recording.invocations:
        return value.to(recording.document.ops[arg.op].device)
    return value


def weight_as_read(recording: Recording, param: int) -> torch.Tensor:
    """The parameter or buffer as the run found it."""
    refuse_changed_weight(recording, Arg("", param=param))
    return recording.slot_as_read(param).get(recording.document.params[param].address)


def refuse_changed_weight(recording: Recording, arg: Arg) -> None:
    """Raises if the operand is a weight, or a view of one, that is no longer as the op saw it."""
    kind, index = root_of(arg, recording.memo(_memory_roots))
    if kind == "param" and has_changed(recording, index):
        raise _changed_error(recording.document.params[index].address)


def _memory_roots(recording: Recording) -> list[Root]:
    return memory_roots(recording.document.ops)


def _changed_error(what: str) -> ValueUnavailableError:
    return ValueUnavailableError(
        f"{what} has changed since capture, and the trace has no copy of it; capture again, or "
        "record the optimizer's step too, which keeps the weights from before it"
    )


def has_changed(recording: Recording, param: int) -> bool:
    """Whether the trace has a value for this weight that is not the one which the run read."""
    slot = recording.slot_as_read(param)
    if slot.missing:
        return False
    is_live = param not in recording.initial_params
    before = _checksums.get(recording, {}).get(param) if is_live else None
    if not slot.changed and before is not None and not before.equal(_checksum(slot.get())):
        # No tensor has this version, so the slot reads as changed from now on, in files too.
        slot.version = -1
    return slot.changed


def remember_weights(recording: Recording) -> None:
    """Lets `has_changed` notice a later write through `.data`, which torch does not count."""
    if recording.document.saving.policy == "none":
        return
    _checksums[recording] = {
        index: _checksum(value)
        for index, slot in recording.values.get("param", {}).items()
        if index not in recording.initial_params and not slot.missing
        if is_dense(value := slot.get()) and value.is_floating_point() and not value.is_meta
        if value.itemsize > 1
    }


def share_weight_checks(recording: Recording, derived: Recording) -> None:
    """Lets a recording that holds the same live weights notice the same writes."""
    if recording in _checksums:
        _checksums[derived] = _checksums[recording]


def _checksum(value: torch.Tensor) -> torch.Tensor:
    """The first row goes in whole, since sums miss columns that change places or signs in pairs."""
    if value.dim() < 2 or not value.numel():
        return bits_of(value).clone()
    return torch.cat([sum_of_bits(value).flatten(), bits_of(value)[(0,) * (value.dim() - 1)]])


def check_replayed(recording: Recording, op: OpRecord, result: torch.Tensor) -> None:
    """Refuses a replay that does not give the saved value, since it had other operands."""
    slot = recording.slot("op", op.index)
    if slot.missing or not difference(slot.get(), result.detach()):
        return
    # For operands that require grad, torch may choose another kernel, which rounds otherwise.
    if difference(slot.get(), replay(recording, op)):
        raise _changed_error(f"an operand of {op.label}")


def _invocation(recording: Recording, op: OpRecord) -> Invocation:
    if op.index not in recording.invocations:
        raise ValueUnavailableError(
            f"{op.label} cannot be run again: only ordinary ops of a trace that was captured in "
            "this process can"
        )
    return recording.invocations[op.index]


def replay_call(
    recording: Recording, op: OpRecord, operands: dict[int, torch.Tensor] | None = None
) -> list[torch.Tensor]:
    """All results of the op's call. They are differentiable in `operands`, given by position."""
    given = operands or {}
    with torch.inference_mode(False), torch.set_grad_enabled(bool(given)):
        return invoke(
            _invocation(recording, op),
            lambda at: given[at] if at in given else operand_value(recording, op.args[at]),
        )


def replay(
    recording: Recording, op: OpRecord, operands: dict[int, torch.Tensor] | None = None
) -> torch.Tensor:
    return replay_call(recording, op, operands)[op.result]


def replay_wider(
    recording: Recording, op: OpRecord, dtype: torch.dtype | None = None
) -> torch.Tensor | None:
    """The op's result from its own operands in a wider float, or None if it cannot run in one."""
    invocation = _invocation(recording, op)

    def operand(at: int) -> torch.Tensor:
        return operand_value(recording, op.args[at])

    with torch.inference_mode(False), torch.no_grad():
        wide = dtype or widest_float(op.device)
        results, is_wide = invoke_wider(invocation, operand, lambda at: operand(at).dtype, wide)
    return results[op.result] if is_wide else None


def widest_float(device: str) -> torch.dtype:
    return torch.float32 if device.startswith("mps") else torch.float64


def widened(dtype: torch.dtype, wide: torch.dtype | None) -> torch.dtype:
    """What stands for `dtype` in a computation in `wide`."""
    return torch.promote_types(dtype, wide) if wide and dtype in _ROUNDING else dtype


def invoke_wider(
    invocation: Invocation,
    operand: Callable[[int], torch.Tensor],
    recorded_dtype: Callable[[int], torch.dtype],
    wide: torch.dtype,
) -> tuple[list[torch.Tensor], bool]:
    """The call's results in `wide`, and whether they were computed in it.

    They were not if the call has no such kernel, reads the bits of a float, or would draw other
    random numbers. It is then made as recorded, on operands rounded to their recorded dtypes.
    """

    def widen(value: torch.Tensor) -> torch.Tensor:
        return value.to(widened(value.dtype, wide)) if value.dtype in _ROUNDING else value

    def narrow(at: int) -> torch.Tensor:
        value = operand(at)
        return value.to(recorded_dtype(at)) if recorded_dtype(at) in _ROUNDING else value

    def as_recorded() -> list[torch.Tensor]:
        return [widen(result) for result in invoke(invocation, narrow)]

    name, dtypes = describe(invocation.func).name, []

    def widen_literal(value: torch.Tensor | torch.dtype) -> torch.Tensor | torch.dtype:
        if isinstance(value, torch.Tensor):
            return widen(value)
        dtypes.append(value)
        return widened(value, wide)

    arguments = (invocation.args, invocation.kwargs)
    args, kwargs = substitute(arguments, widen_literal, torch.Tensor | torch.dtype)
    if name == "view" and dtypes:
        return as_recorded(), False
    wider = replace(invocation, args=args, kwargs=kwargs, autocast=None)
    if name in _NAMED_CASTS:
        target = widened(torch.complex64, wide) if name.startswith("c") else wide
        wider = Invocation(torch.Tensor.to, (args[0], target), {})
    try:
        results = invoke(wider, lambda at: widen(operand(at)))
    except (RuntimeError, TypeError):
        return as_recorded(), False
    if invocation.random and not all(map(_is_near, recorded := as_recorded(), results)):
        return recorded, False
    return [widen(result) for result in results], not any(
        widened(result.dtype, wide) != result.dtype for result in results
    )


def _is_near(recorded: torch.Tensor, wide: torch.Tensor) -> bool:
    if not recorded.is_floating_point():
        return recorded.equal(wide)
    scale = float(recorded.abs().nan_to_num(0, 0, 0).mean())
    return recorded.allclose(wide.to(recorded), _SAME_DRAWS, _SAME_DRAWS * scale, equal_nan=True)


def difference(saved: torch.Tensor, replayed: torch.Tensor) -> str:
    """How a replay differs from the saved value by more than rounding, or "" if it does not."""
    if saved.dtype != replayed.dtype or not (saved.is_nested or saved.shape == replayed.shape):
        return "its replay has another shape or dtype"
    if saved.is_meta:
        return ""
    if saved.is_quantized:
        saved, replayed = saved.dequantize(), replayed.dequantize()
    elif _PACKED.fullmatch(str(saved.dtype)):
        # torch has no arithmetic for packed and placeholder dtypes, but their bytes can be read.
        saved, replayed = bits_of(saved), bits_of(replayed)
    saved, replayed = stored_numbers(saved), stored_numbers(replayed.to(saved.device))
    if saved.equal(replayed):
        return ""
    if saved.is_floating_point() or saved.is_complex():
        precision = torch.finfo(saved.dtype)
        tolerance = _LEAST_TOLERANCE.get(precision.bits // 8, _ROUNDINGS * precision.eps)
        scale = float(saved.abs().nan_to_num(0, 0, 0).clamp(max=precision.max**0.5).mean())
        if saved.allclose(replayed, tolerance, tolerance * scale, equal_nan=True):
            return ""
    return "its replay gives other values"
