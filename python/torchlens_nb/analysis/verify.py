"""The proof: each op, made again from its saved operands, gives its saved value."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from torchlens_nb.analysis.replay import difference, has_changed, operand_slots, replay_call
from torchlens_nb.ops.table import UNINITIALISED
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.records.wording import counted


class Mismatch(NamedTuple):
    label: str
    reason: str


@dataclass(frozen=True)
class Proof:
    checked: int
    skip_reasons: dict[str, int]
    mismatches: tuple[Mismatch, ...]
    # How many of those checked have a shape to compare but no values.
    on_meta: int = 0

    @property
    def ok(self) -> bool:
        """Nothing was found wrong, and that is not because nothing could be checked."""
        return not self.mismatches and (self.checked > 0 or not self.skipped)

    @property
    def skipped(self) -> int:
        return sum(self.skip_reasons.values())

    @property
    def badge(self) -> str:
        if self.mismatches:
            text = f"verification FAILED: {len(self.mismatches):,} of {self.checked:,} ops differ"
        elif self.checked:
            text = f"verified: {counted(self.checked, 'op')} replayed"
            text += f", {self.on_meta:,} for their shapes alone" if self.on_meta else ""
        else:
            text = "nothing to verify"
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.skip_reasons.items())
        return f"{text}, {self.skipped:,} skipped ({reasons})" if reasons else text


_proofs: WeakKeyDictionary[Recording, Proof] = WeakKeyDictionary()


def last_proof(recording: Recording) -> Proof | None:
    return _proofs.get(recording)


def verify(recording: Recording) -> Proof:
    checked = on_meta = 0
    skips: Counter[str] = Counter()
    mismatches = []
    # The results of the latest call, which serve all of its ops.
    latest: tuple[object, list[torch.Tensor]] = (None, [])
    for op in recording.document.ops:
        problem = _tampering(recording, op)
        if not problem:
            if op.kind in ("input", "output"):
                continue
            if reason := skip_reason(recording, op):
                skips[reason] += 1
                continue
            try:
                if latest[0] is not recording.invocations[op.index]:
                    latest = (recording.invocations[op.index], replay_call(recording, op))
                problem = difference(recording.slot("op", op.index).get(), latest[1][op.result])
            except Exception as error:
                problem = f"its replay raised {type(error).__name__}"
        checked += 1
        on_meta += op.device == "meta"
        if problem:
            mismatches.append(Mismatch(op.label, problem))
    proof = _proofs[recording] = Proof(checked, dict(skips), tuple(mismatches), on_meta)
    return proof


def _tampering(recording: Recording, op: OpRecord) -> str:
    """What is wrong with the op that needs no replay to see."""
    if recording.slot("op", op.index).changed:
        return "its value has changed since capture"
    sources = {arg.op for arg in op.args} | {write.op for arg in op.args for write in arg.writes}
    if sources - {None} != set(op.parents):
        return "its parents are not its operands"
    for arg in op.args:
        if arg.op is None and arg.param is not None and has_changed(recording, arg.param):
            return f"{recording.document.params[arg.param].address} has changed since capture"
    return ""


def skip_reason(recording: Recording, op: OpRecord) -> str:
    """Why the op cannot be made again and compared with its saved value, or "" if it can."""
    if op.kind != "op":
        return op.kind
    if op.intervention:
        return "intervened"
    if op.collective or op.placements:
        return "distributed"
    if op.func in UNINITIALISED or op.func.startswith("resize"):
        return "uninitialised"
    slots = [slot for arg in op.args if arg.is_tensor for slot in operand_slots(recording, arg)]
    if any(slot.missing for slot in (*slots, recording.slot("op", op.index))):
        return "without saved values"
    return "" if op.index in recording.invocations else "not replayable"
