"""Makes one op's call again from the values that the trace has kept."""

import torch

from torchlens_nb.capture.invoke import invoke, overlay
from torchlens_nb.records.errors import ValueUnavailableError
from torchlens_nb.records.recording import Invocation, Recording
from torchlens_nb.records.schema import Arg, OpRecord
from torchlens_nb.records.values import Slot


def operand_slots(recording: Recording, arg: Arg) -> list[Slot]:
    """Where the operand's value is kept, followed by the writes that are laid over it."""
    if arg.op is not None:
        base = recording.slot("op", arg.op)
    else:
        assert arg.param is not None
        base = recording.initial_params.get(arg.param) or recording.slot("param", arg.param)
    return [base, *(recording.slot("op", write.op) for write in arg.writes)]


def operand_value(recording: Recording, arg: Arg) -> torch.Tensor:
    """The operand as the op saw it."""
    value, *written = (slot.get("an operand") for slot in operand_slots(recording, arg))
    for write, cells in zip(arg.writes, written, strict=True):
        value = overlay(value, write, cells.to(value.device))
    # A spilled value is mapped on the CPU, wherever it was computed.
    if arg.op is not None and value.is_cpu:
        return value.to(recording.document.ops[arg.op].device)
    return value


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
