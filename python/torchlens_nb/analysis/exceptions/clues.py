"""The sentences from which explanations are made."""

from torchlens_nb.analysis.wording import describe_operand, describe_place
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Arg, Clue, OpRecord, Source


def clue_at(recording: Recording, op: OpRecord, text: str) -> Clue:
    """`text` continues the op's name and place, and the op's line is shown under it."""
    return Clue(f"{describe_place(recording, op)} {text}", op.source)


def tensors_of(op: OpRecord) -> list[Arg]:
    return [arg for arg in op.args if arg.is_tensor]


def name_of_tensor(recording: Recording, arg: Arg) -> str:
    return describe_operand(recording.document, arg)


def at_line(source: Source | None) -> str:
    return f" at {source.brief}" if source else ""
