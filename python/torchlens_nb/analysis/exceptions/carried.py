"""Explains "Trying to backward through the graph a second time".

An earlier backward pass has freed part of the graph. The tensor at fault is the one through which
the new loss reaches that part.
"""

from torchlens_nb.analysis.exceptions.clues import at_line, clue_at, name_of_tensor
from torchlens_nb.capture.listeners.failures import FailureFacts
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Arg, Clue, Failure, OpRecord, RootCause

_DETACH = "Detach it between steps, or compute it again in each step"


def explain_second_backward(
    recording: Recording, failure: Failure, facts: FailureFacts
) -> RootCause | None:
    node, ops = facts.node, recording.document.ops
    if "through the graph a second time" not in failure.message or node is None:
        return None
    failed = ops[failure.op]
    reaching = _reaching(ops, facts.passes[-1].seeds)
    if node.behind is not None:
        return _carried(recording, facts, node.behind, [*reaching, failed], "")
    if node.op is None:
        return None
    # The results of one call share their node.
    results = {op.index for op in ops[node.op :] if op.index - op.result == node.op}
    for earlier in reversed(facts.passes[:-1]):
        freed = {op.index for op in _reaching(ops, earlier.seeds)}
        if freed.isdisjoint(results):
            continue
        # The way from the node that raised to the new loss, as far as it is older than that pass.
        way = set(results)
        for op in reaching:
            if op.index < earlier.start and not way.isdisjoint(op.parents):
                way.add(op.index)
        fresh = [op for op in reaching if op.index >= earlier.start]
        if read := [parent for op in fresh for parent in op.parents if parent in way]:
            return _carried(recording, facts, Arg("", read[0]), fresh, at_line(earlier.source))
        shared = ops[max(way & freed)]
        return RootCause(
            f"the backward pass{at_line(earlier.source)} has freed the graph of {shared.label}",
            (
                clue_at(recording, shared, "is part of the loss of both backward passes"),
                Clue("Add the losses and call backward once, or give the first retain_graph=True"),
            ),
        )
    return None


def _reaching(ops: list[OpRecord], seeds: list[int]) -> list[OpRecord]:
    """The ops to which a gradient flows from these, in the order in which they ran."""
    waiting, found = set(seeds), []
    for op in reversed(ops):
        if op.index in waiting and (op.requires_grad or op.autograd_function):
            waiting.update(op.parents)
            found.append(op)
    return found[::-1]


def _carried(
    recording: Recording, facts: FailureFacts, tensor: Arg, readers: list[OpRecord], freed_at: str
) -> RootCause:
    document = recording.document
    name, holder = name_of_tensor(recording, tensor), facts.holder_of(tensor)
    clues = []
    if tensor.op is not None and (maker := document.ops[tensor.op]).kind != "input":
        clues.append(clue_at(recording, maker, "made it"))
    for op in readers:
        if any((arg.op, arg.param) == (tensor.op, tensor.param) for arg in op.args):
            clues.append(clue_at(recording, op, "reads it"))
            break
    return RootCause(
        f"{f'the attribute {holder}' if holder else name} is carried over from an earlier step, "
        f"whose backward pass{freed_at} freed its graph",
        (*clues, Clue(_DETACH)),
    )
