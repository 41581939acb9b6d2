"""Explains a loss that "does not require grad": the op or the grad mode that cut its graph."""

from torchlens_nb.analysis.exceptions.clues import at_line, clue_at, tensors_of
from torchlens_nb.analysis.wording import describe_param
from torchlens_nb.capture.listeners.failures import FailureFacts
from torchlens_nb.ops.table import FROM_NUMBERS, SHAPED_AS, SHAPED_LIKE
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Arg, Clue, Failure, OpRecord, RootCause
from torchlens_nb.tensors.facts import FLOATING

CUTS_SHOWN = 3


def explain_missing_graph(
    recording: Recording, failure: Failure, facts: FailureFacts
) -> RootCause | None:
    document = recording.document
    seeds = [document.ops[index] for index in facts.passes[-1].seeds]
    waiting = {op.index for op in seeds if not op.requires_grad}
    if not waiting or not any(it in failure.message for it in ("require grad", "has no gradient")):
        return None
    cuts, behind = [], []
    for op in reversed(document.ops):
        if op.index in waiting:
            operands = _giving_values(op)
            behind.append(op)
            if any(recording.record_of(arg).requires_grad for arg in operands):
                cuts.append(op)
            waiting.update(
                arg.op
                for arg in operands
                if arg.op is not None and not document.ops[arg.op].requires_grad
            )
    if not cuts:
        return _without_cut(recording, behind, facts)
    # Under `no_grad` each layer is a cut, and the first stands for all.
    causes = {_cause(recording, op, facts): op for op in cuts}
    clues: list[Clue] = []
    for (why, switch), op in list(causes.items())[:CUTS_SHOWN]:
        clues += [clue_at(recording, op, f"cuts the graph: {why}"), *switch]
    (why, _), op = next(iter(causes.items()))
    return RootCause(f"the loss has no gradient, since {op.label} cuts it: {why}", tuple(clues))


def _giving_values(op: OpRecord) -> list[Arg]:
    """The operands, without those that lend only their shape or their dtype."""
    if op.func in SHAPED_LIKE:
        return tensors_of(op)[1:]
    return tensors_of(op)[:1] if op.func in SHAPED_AS else tensors_of(op)


def _cause(recording: Recording, op: OpRecord, facts: FailureFacts) -> tuple[str, tuple[Clue, ...]]:
    """Why the result needs no gradient although an operand does, and where to look besides."""
    if op.autograd_function:
        return f"it runs in {op.autograd_function}, no input of which requires grad", ()
    invocation = recording.invocations.get(op.index)
    if invocation and not invocation.grad_enabled:
        switch = facts.turned_grad_off(op.index)
        clues = []
        if switch:
            # For a decorator, that is the line which calls the function.
            how = "" if "grad" in switch.text else " by the call"
            clues.append(Clue(f"Gradients were turned off{how}{at_line(switch)}", switch))
        if facts.in_optimizer_step:
            clues.append(Clue("The optimizer runs the closure; it must do so under enable_grad"))
        return "it runs under no_grad or inference_mode", tuple(clues)
    if op.kind == "opaque":
        return "it is computed outside autograd", ()
    if op.dtype not in FLOATING:
        return f"its result is {op.dtype}, which has no derivative", ()
    return f"{op.func} gives a tensor without a graph", ()


def _without_cut(recording: Recording, behind: list[OpRecord], facts: FailureFacts) -> RootCause:
    document = recording.document
    for op in behind:
        if op.kind == "op" and not op.parents and op.func in FROM_NUMBERS:
            reads = [(when, read) for read, when in recording.read_by_python.items()]
            tracked = [
                it for it in reads if it[0] <= op.index and document.ops[it[1]].requires_grad
            ]
            if tracked:
                read = document.ops[max(tracked)[1]]
                return RootCause(
                    f"the loss has no gradient, since {op.label} makes it from Python numbers",
                    (
                        clue_at(recording, read, "has a graph, but Python read its value"),
                        clue_at(recording, op, "makes a new tensor, which has none"),
                    ),
                )
    frozen = {
        arg.param: op
        for op in behind
        for arg in op.args
        if arg.param is not None and document.params[arg.param].kind == "parameter"
    }
    if frozen:
        index, op = next(iter(frozen.items()))
        return RootCause(
            "the loss has no gradient, since every weight that it comes from is frozen",
            (clue_at(recording, op, f"reads {describe_param(document, index)}, the last of them"),),
        )
    return RootCause(
        "the loss has no gradient, since it comes from no weight and no tensor that requires one",
        (clue_at(recording, behind[-1], "is where it starts"),),
    )
