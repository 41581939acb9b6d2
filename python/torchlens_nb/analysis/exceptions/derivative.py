"""Explains any other failure in a backward pass: the forward op whose derivative raised."""

from torchlens_nb.analysis.exceptions.clues import at_line, clue_at, name_of_tensor
from torchlens_nb.capture.listeners.backward import ACCUMULATOR
from torchlens_nb.capture.listeners.failures import FailureFacts
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Clue, Failure, RootCause


def explain_derivative(
    recording: Recording, failure: Failure, facts: FailureFacts
) -> RootCause | None:
    node, raised_at = facts.node, facts.raised_at
    inner = (Clue(f"It was raised{at_line(raised_at)}", raised_at),) if raised_at else ()
    # The hooks of a tensor run before its node is started, so the node says nothing of them.
    if facts.in_hook or failure.message.startswith("hook "):
        return RootCause(f"a hook{at_line(raised_at)} raised in the backward pass", inner)
    if node is None or node.name == ACCUMULATOR:
        return None
    if node.behind is not None:
        tensor = name_of_tensor(recording, node.behind)
        return RootCause(f"{node.name} raised, in the graph that {tensor} came with", inner)
    op = None if node.op is None else recording.document.ops[node.op]
    if node.is_custom:
        inside = op and op.autograd_function and clue_at(recording, op, "ran in its forward")
        summary = f"the backward of {node.name.removesuffix('Backward')} raised"
        return RootCause(summary, (*inner, inside) if inside else inner)
    if op is None:
        return None
    clue = clue_at(recording, op, f"is the op whose derivative, {node.name}, raised")
    return RootCause(f"the derivative of {op.label} raised", (clue,))
