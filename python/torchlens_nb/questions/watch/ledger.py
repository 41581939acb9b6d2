"""The findings of a run: who looks for them, which are reported, and what was not checked."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace

from torchlens_nb.internals.torch_private import unobserved
from torchlens_nb.questions.watch.result import Run
from torchlens_nb.records.findings import FindingRecord, RuleResult
from torchlens_nb.records.recording import Recording
from torchlens_nb.results.finding import Finding
from torchlens_nb.results.trace import Trace
from torchlens_nb.rules.registry import codes_of, rules_of
from torchlens_nb.rules.survey import settle
from torchlens_nb.rules.trace.not_updated import is_about_the_rate
from torchlens_nb.rules.training.leaks import Leaks
from torchlens_nb.rules.training.observed import Checkup, RunRule, WatchedRun
from torchlens_nb.tensors.facts import is_dense

# A finding's trace keeps so many bytes of values, on the CPU.
KEPT_BYTES = 1 << 24
_LEAKS = "leaks"
KEPT_TRACES, FINDINGS_OF_A_CODE = 16, 8
# One pass may leave out weights that another trains, and a warm-up begins with steps that are too
# small. So such findings wait for so many further steps.
WAITING_STEPS = 20


@dataclass
class _Waiting:
    finding: FindingRecord
    trace: Recording
    # As of the latest step, since the model may be gone by the end of the block.
    is_borne_out: bool


def _identity(finding: FindingRecord) -> tuple[str, ...]:
    """An op's label and the list of the weights may differ from step to step. A line does not."""
    if finding.op is None:
        return finding.what, "" if finding.params else finding.place
    return finding.module, finding.place.rpartition("(")[2]


class Ledger:
    def __init__(
        self,
        run: Run,
        announce: Callable[[Finding], None],
        is_borne_out: Callable[[FindingRecord], bool],
    ) -> None:
        self._run, self._state = run, run.state
        self._announce, self._is_borne_out = announce, is_borne_out
        self._rules: dict[str, RunRule] = {}
        self._listeners: dict[str, list[tuple[str, Callable[..., None]]]] = {}
        # For each code: "" once it has been looked for everywhere, or else why not.
        self._gaps = dict.fromkeys(codes_of("trace"), "the run had no checkup")
        self._failed: dict[str, str] = {}
        self._waiting: list[_Waiting] = []
        self._in_checkup: list[FindingRecord] | None = None

    def start_rules(self, watched: WatchedRun) -> None:
        self._rules = {rule.code: rule.check(watched) for rule in rules_of("run") if rule.check}
        self._rules[_LEAKS] = Leaks(watched)
        for event in (name for name in vars(RunRule) if name[0] != "_"):
            self._listeners[event] = [
                (code, getattr(rule, event))
                for code, rule in self._rules.items()
                if getattr(type(rule), event) is not getattr(RunRule, event)
            ]
        self.refresh()

    @property
    def has_rules(self) -> bool:
        return bool(self._rules)

    def stop_rules(self) -> None:
        self._rules, self._listeners = {}, {}

    def tell(self, event: str, *arguments: Any) -> None:
        for code, handle in self._listeners.get(event, ()):
            self._ask(code, handle, *arguments)

    def _ask(self, code: str, method: Callable[..., Any], *arguments: Any) -> Any:
        """A rule that has failed is asked nothing more, and answers with why."""
        try:
            return self._failed.get(code) or method(*arguments)
        except Exception as error:
            self._failed[code] = f"the rule failed with {type(error).__name__}"
            self._state.notice(f"{code} was not checked, because {self._failed[code]}.")
            return self._failed[code]

    def checked_up(self, checkup: Checkup) -> list[FindingRecord]:
        found = self._in_checkup = []
        try:
            self.tell("checked_up", checkup)
        finally:
            self._in_checkup = None
        return found

    def note_checked(self, results: Mapping[str, RuleResult]) -> None:
        for code, result in results.items():
            if self._gaps.get(code, "unseen"):
                self._gaps[code] = result.not_checked
            if result.not_checked.startswith("the rule failed"):
                self._state.notice(f"{code} was not checked, because {result.not_checked}.")

    def checkup_failed(self, why: str) -> None:
        self._state.notice(f"A checkup was left out, because {why}.")
        if not self._state.checkups:
            self._gaps = dict.fromkeys(self._gaps, why)
        self.refresh()

    def checkup_missed_loss_code(self) -> None:
        self._state.notice(
            "The loss uses a tensor whose making was not seen, as of compiled loss code, so the "
            "checkups lack that part of the step."
        )

    def checkup_done(self, step: int, trace: Recording, found: Iterable[FindingRecord]) -> None:
        if step not in self._state.checkups:
            self._state.checkups.append(step)
        for finding in found:
            finding = replace(finding, step=step)
            if finding.code == "no_gradient" or is_about_the_rate(finding):
                self._waiting.append(_Waiting(finding, trace, self._is_borne_out(finding)))
            elif self._is_borne_out(finding):
                self._add(finding, trace)
        self.refresh()

    def release_waiting(self, step: int | None) -> None:
        """None releases all, at the end of the run."""
        for waiting in () if step is None else self._waiting:
            waiting.is_borne_out = self._is_borne_out(waiting.finding)
        while self._waiting and (
            step is None or step >= (self._waiting[0].finding.step or 0) + WAITING_STEPS
        ):
            if (waiting := self._waiting.pop(0)).is_borne_out:
                self._add(waiting.finding, waiting.trace)

    def refresh(self) -> None:
        gaps = {code: why for code, why in self._gaps.items() if why}
        for code, rule in self._rules.items():
            if why := self._ask(code, rule.not_checked):
                gaps[code] = why
            elif isinstance(rule, Leaks):
                gaps |= {leak: why for leak, why in rule.gaps.items() if why}
        found = {finding.code for finding in self._state.findings}
        self._state.not_checked = {code: why for code, why in gaps.items() if code not in found}

    def report(self, finding: FindingRecord, trace: Recording | None = None) -> None:
        if self._in_checkup is not None:
            self._in_checkup.append(finding)
        elif self._is_new(finding):
            if trace is not None:
                settle(trace)
                self.let_go_of_values(trace, [finding])
            self._add(finding, trace)

    def revise(self, code: str, rewrite: Callable[[Recording | None], FindingRecord]) -> None:
        """The finding with this code has more to say now. `rewrite` gets its trace."""
        state = self._state
        for at, position in enumerate(state.finding_traces):
            if state.findings[at].code == code:
                trace = None if position is None else self._run.further[position].recording
                state.findings[at] = rewrite(trace)

    def withdraw(self, code: str) -> None:
        state = self._state
        kept = [at for at, finding in enumerate(state.findings) if finding.code != code]
        if len(kept) < len(state.findings):
            state.finding_traces = [state.finding_traces[at] for at in kept]
            state.findings = [state.findings[at] for at in kept]
            state.notice(f"The finding {code} was withdrawn: later steps did not bear it out.")

    def _is_new(self, finding: FindingRecord) -> bool:
        alike = [it for it in self._state.findings if it.code == finding.code]
        return len(alike) < FINDINGS_OF_A_CODE and _identity(finding) not in map(_identity, alike)

    def _add(self, finding: FindingRecord, recording: Recording | None) -> None:
        if not self._is_new(finding):
            return
        further, position = self._run.further, None
        if recording is not None:
            position = next(
                (at for at, it in enumerate(further) if it.recording is recording), None
            )
            if position is None and len(further) < KEPT_TRACES:
                position = len(further)
                further.append(Trace(recording))
        self._state.finding_traces.append(position)
        self._state.findings.append(finding)
        self._state.not_checked.pop(finding.code, None)
        self._announce(Finding(finding, None if position is None else further[position]))

    @staticmethod
    @unobserved
    def let_go_of_values(recording: Recording, found: list[FindingRecord]) -> None:
        """A trace that outlives its step must hold no memory of the device, nor the weights."""
        ops = recording.document.ops
        near = [at for it in found if it.op is not None for at in (it.op, *ops[it.op].parents)]
        near += [op.index for op in ops if op.kind == "input"]
        slots = [recording.slot("op", index) for index in near]
        for table in (*recording.values.values(), recording.initial_params):
            slots += table.values()
        room = KEPT_BYTES if found else 0
        for slot in {id(slot): slot for slot in slots if slot.tensor is not None}.values():
            value = None if slot.missing else slot.get()
            slot.live, slot.cache = False, None
            if value is not None and is_dense(value) and value.nbytes <= room:
                room -= value.nbytes
                slot.hold(value.to(torch.device("cpu"), copy=True))
            else:
                slot.drop("over_budget")
