"""How far a trace can be trusted, as plain facts that the card and the report both show."""

from collections import Counter
from typing import NamedTuple

from torchlens_nb.analysis.health import verdict_of
from torchlens_nb.analysis.verify import last_proof
from torchlens_nb.cards.blocks import Tone, clip
from torchlens_nb.cards.numbers import byte_size
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.wording import counted
from torchlens_nb.rules.survey import survey_of

STATUS_TONES: dict[str, Tone] = {"healthy": "good", "unchecked": "warn"}


class Fact(NamedTuple):
    """`text` reads on its own, without `name`."""

    name: str
    text: str
    tone: Tone = "plain"


_OUTCOMES = {
    "complete": Fact("outcome", "recorded to the end"),
    "partial": Fact("outcome", "recorded in part", "warn"),
    "failed": Fact("outcome", "recorded up to the failure"),
}
NO_VALUES = Fact("save policy", "this file holds no values")


def verdict_tone(recording: Recording) -> Tone:
    tone = STATUS_TONES.get(verdict_of(recording).status, "bad")
    return "warn" if tone == "good" and survey_of(recording, for_card=True).findings else tone


def proof_facts(recording: Recording, in_report: bool = False) -> list[Fact]:
    """The PROOF row: how much was recorded, checked and kept, and whether it was replayed."""
    verdict = verdict_of(recording)
    if (proof := last_proof(recording)) is None:
        verification = Fact("verification", "not replayed by .verify()")
    else:
        tone: Tone = "good" if proof.ok else "bad" if proof.mismatches else "warn"
        verification = Fact("verification", clip(proof.badge, 400), tone)
    return [
        _OUTCOMES[recording.document.outcome],
        Fact("non-finite check", verdict.coverage, "warn" if verdict.ok is None else "plain"),
        _kept(recording, in_report),
        verification,
    ]


def notices_of(recording: Recording) -> list[str]:
    """What has happened to the values since the capture, and the capture's own notices."""
    notices = []
    params, copied = recording.document.params, recording.initial_params
    changed = [
        index
        for index, slot in recording.values.get("param", {}).items()
        # Running statistics change in every training pass, and replay has its own copy of them.
        if slot.changed and (params[index].kind == "parameter" or index not in copied)
    ]
    if changed:
        notices.append(
            f"{counted(len(changed), 'parameter or buffer has', 'parameters or buffers have')} "
            f"{when_changed(recording, changed)}, first {params[changed[0]].address}."
        )
    saved = recording.values.get("op", {}).values()
    if lost := sum(slot.missing == "overwritten" for slot in saved):
        notices.append(f"{counted(lost, 'saved value was', 'saved values were')} overwritten.")
    notices += survey_of(recording, for_card=True).notices
    return notices + [notice.text for notice in recording.document.notices]


def when_changed(recording: Recording, params: list[int]) -> str:
    """Capture copies a parameter only when the run itself may write to it."""
    during = any(index in recording.initial_params for index in params)
    return f"changed {'during or since' if during else 'since'} capture"


def conditions_of(recording: Recording) -> list[str]:
    """The circumstances of the run in a few words each, with its rank first."""
    document = recording.document
    conditions = document.conditions
    # A plain function has no mode.
    has_mode = conditions.training or len(document.modules) > 1 or document.modules[0].params
    of_world = f" of {conditions.world_size}" if conditions.world_size else ""
    return [
        *([] if conditions.rank is None else [f"rank {conditions.rank}{of_world}"]),
        *(["train mode" if conditions.training else "eval mode"] if has_mode else []),
        *([] if conditions.grad_mode == "grad" else [conditions.grad_mode]),
        *(f"autocast {state}" for state in conditions.autocast),
        *conditions.devices,
    ]


def quiet_summary(recording: Recording) -> str:
    """How many ops hold non-finite values that are no fault, by reason; "" when none do."""
    reasons = Counter(verdict_of(recording).quiet.values())
    return ", ".join(f"{reason}: {counted(count, 'op')}" for reason, count in reasons.items())


def _kept(recording: Recording, in_report: bool) -> Fact:
    saving = recording.document.saving
    policy = f'"{saving.policy}"' if saving.policy in ("all", "none") else clip(saving.policy, 120)
    if not recording.has_values:
        return NO_VALUES._replace(tone="warn")
    budget = "" if saving.budget is None else f" of {byte_size(saving.budget)}"
    counts = {
        "on disk": saving.spilled,
        "around the first fault": saving.around_fault,
        f"dropped past the budget{budget}": saving.over_budget,
    }
    kept = f"{counted(saving.saved, 'value')} kept ({byte_size(saving.saved_bytes)})"
    kept = kept if saving.saved else "no values kept"
    parts = [kept + " in the trace" * in_report]
    parts += [f"{count:,} {where}" for where, count in counts.items() if count]
    tone: Tone = "warn" if saving.over_budget else "plain"
    return Fact(
        "save policy", f"save={policy}: " * (saving.policy != "all") + ", ".join(parts), tone
    )
