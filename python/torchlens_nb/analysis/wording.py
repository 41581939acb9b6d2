"""How the verdicts on the forward and the backward pass name ops, cells and lists of things."""

import re
from collections.abc import Sequence

from torchlens_nb.records import wording
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Arg, Clue, Document, OpRecord, ParamRecord, Shape

# How many ops back from an operand to look for the one parameter or buffer that it comes from.
_SOURCE_DISTANCE = 4


def describe_place(recording: Recording, op: OpRecord) -> str:
    """An op with its module and line, such as `linear_2_3 in head (model.py:12)`."""
    module = recording.module_of(op).address
    text = f"{op.label} in {module}" if module else op.label
    return f"{text} ({op.source.brief})" if op.source else text


def source_lines(op: OpRecord | Clue) -> list[str]:
    return [op.source.text] if op.source and op.source.text else []


def listed(lead: str, names: Sequence[str]) -> list[str]:
    """One line that names the first few, or no line when there are none."""
    return [f"{lead}: {wording.listed(names)}"] if names else []


def subscripted(name: str, cell: Shape) -> str:
    return f"{name}{list(cell)}" if cell else name


def describe_param(document: Document, index: int, cell: Shape = ()) -> str:
    param = document.params[index]
    name = subscripted(param.address, cell)
    # A tensor that no module holds is addressed by its kind, and a gradient by its weight.
    says_kind = re.fullmatch(rf"{param.kind}(_\d+)?", param.address) or is_gradient(param)
    return name if says_kind else f"{param.kind} {name}"


def is_gradient(param: ParamRecord) -> bool:
    """Whether it is the `.grad` of a weight, which an optimizer reads as a constant."""
    return param.kind == "constant" and bool(re.search(r"\.grad(_\d+)?$", param.address))


def describe_operand(document: Document, arg: Arg, cell: Shape = ()) -> str:
    if arg.param is not None:
        return describe_param(document, arg.param, cell)
    op = document.ops[arg.op or 0]
    if op.kind == "input" and op.name:
        return f"the input {subscripted(op.name, cell)}"
    return subscripted(op.label, cell)


def evidence_lines(document: Document, op: OpRecord) -> list[str]:
    """The operand that an op's `reason` points at, with its value unless that was removed."""
    reason = op.reason
    if reason is None or reason.operand is None:
        return [f"Cause: {reason.evidence}"] if reason and reason.evidence else []
    arg = op.args[reason.operand]
    operand = describe_operand(document, arg, reason.cell)
    text = f"Cause: {operand} {reason.evidence}"
    if not reason.evidence:
        text = f"Cause: the value of {operand}, which this file leaves out"
    for _ in range(_SOURCE_DISTANCE):
        if arg.param is not None or arg.op is None:
            break
        tensors = [each for each in document.ops[arg.op].args if each.is_tensor]
        if len(tensors) != 1:
            break
        [arg] = tensors
        if arg.param is not None:
            text += f"; it is computed from {describe_param(document, arg.param)}"
    return [text]
