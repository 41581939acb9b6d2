"""Explains a tensor that `autograd.grad` was asked about and that was "not used in the graph"."""

from torchlens_nb.analysis.exceptions.clues import clue_at, name_of_tensor, tensors_of
from torchlens_nb.capture.listeners.failures import FailureFacts
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Failure, RootCause


def explain_unused_input(
    recording: Recording, failure: Failure, facts: FailureFacts
) -> RootCause | None:
    if "been used in the graph" not in failure.message:
        return None
    ops = recording.document.ops
    reached: set[tuple[int | None, int | None]] = {(it, None) for it in facts.passes[-1].seeds}
    for op in reversed(ops):
        if op.requires_grad and (op.index, None) in reached:
            for arg in tensors_of(op):
                reached |= {(arg.op, arg.param), (arg.op, None)}
    asked = (arg for arg in tensors_of(ops[failure.op]) if arg.name.startswith("1"))
    unused = next((arg for arg in asked if (arg.op, arg.param) not in reached), None)
    if unused is None:
        return RootCause("a tensor whose gradient was asked for does not lead to the outputs")
    readers = (
        op for op in ops if any((it.op, it.param) == (unused.op, unused.param) for it in op.args)
    )
    cut = next((op for op in readers if op.kind == "op" and not op.requires_grad), None)
    clues = (clue_at(recording, cut, "reads it, and has no gradient"),) if cut else ()
    return RootCause(f"{name_of_tensor(recording, unused)} does not lead to the outputs", clues)
