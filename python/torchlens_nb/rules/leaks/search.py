"""Runs the probes of each leak, and turns what moved into a finding."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

import torch

from torchlens_nb.ops.table import (
    ATTENTION,
    CONVOLUTIONS,
    PRODUCTS,
    RECURRENT,
    RESHAPES,
    TRANSPOSES,
    functions,
)
from torchlens_nb.records.findings import FindingRecord, RuleResult
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord, Shape
from torchlens_nb.rules.inspection import CannotCheck, Inspection
from torchlens_nb.rules.leaks import batch_leak, future_leak, padding_leak
from torchlens_nb.rules.leaks.amount import Evaluate, leak_by_amount
from torchlens_nb.rules.leaks.by_design import LOSSES_OF_CLASSES, drops_padding_by_id, pairing_rows
from torchlens_nb.rules.leaks.effect import Effect, Movement
from torchlens_nb.rules.leaks.probes import Code, Plan, Probe
from torchlens_nb.rules.registry import Rule

# Runs the model again, with other tensors in place of the inputs that have these ids. The flag
# says whether the masks that the model makes from its input are held as they were.
Rerun = Callable[[Mapping[int, torch.Tensor], bool], Recording]

_WHAT: dict[Code, tuple[Rule, str, str]] = {
    "batch_leak": (batch_leak.RULE, "other rows", "the rest"),
    "future_leak": (future_leak.RULE, "later positions", "earlier ones"),
    "padding_leak": (padding_leak.RULE, "padded positions", "real results"),
}
_ATTENTION = PRODUCTS | ATTENTION | functions("baddbmm")
# Mathematics may cancel what these bring in, as a softmax cancels a maximum, and rounding stays.
_MAY_CANCEL = functions("max* amax logsumexp fft* index_* nonzero")


class LeakSearch:
    def __init__(
        self, look: Inspection, plan: Plan, rerun: Rerun, has_statistics: bool, makes_masks: bool
    ) -> None:
        self._look, self._plan, self._rerun = look, plan, rerun
        self._has_statistics = has_statistics
        self._varies_masks = makes_masks or bool(plan.row_masks)
        # With fixed statistics batch norm takes another kernel, which rounds otherwise.
        self._plain = None if has_statistics else look.recording
        self._other_reading = False
        self._repeats: bool | None = None
        dtypes = {op.dtype for op in look.ops if "float" in op.dtype and "8" not in op.dtype}
        epsilon = max((torch.finfo(getattr(torch, name)).eps for name in dtypes), default=0.0)
        self._coarse = epsilon > 1e-5
        self._rounding = epsilon * (2 if self._coarse else 64)

    def results(self, evaluate: Evaluate | None = None) -> dict[str, RuleResult]:
        """With `evaluate`, the amount of padding is varied too."""
        results: dict[str, RuleResult] = {}
        for code in self._plan.asked:
            try:
                results[code] = self._search(code, results.get("batch_leak") == RuleResult())
                # Less padding cuts the other rows short, which a row must not depend on.
                is_clear = not any(result.findings for result in results.values())
                if evaluate and code == "padding_leak" and is_clear:
                    coarse = self._coarse or bool(self._look.document.conditions.tf32)
                    if finding := leak_by_amount(self._look, self._plan, evaluate, coarse):
                        results[code] = RuleResult((finding,))
            except CannotCheck as reason:
                results[code] = RuleResult((), str(reason))
        return results

    def _search(self, code: Code, rows_are_independent: bool) -> RuleResult:
        if reason := self._plan.why_not(code):
            raise CannotCheck(reason)
        if self._look.document.outcome == "failed":
            raise CannotCheck("the model failed")
        self._plain = self._plain or self._rerun({}, True)
        gap = ""
        if self._has_statistics and code != "batch_leak":
            gap = "through the statistics of batch norm in training"
        paired = pairing_rows(self._look, self._plan.rows) if code == "batch_leak" else set()
        if not any(op.index in paired for op in self._look.calling({"output"})):
            paired.clear()
        for probe in self._plan.probes(code, rows_are_independent):
            probe = replace(probe, paired=frozenset(paired))
            effect, outputs = self._effect(probe, self._plain)
            if self._other_reading and None in probe.doubtful.values():
                gap = "in an input whose axes cannot be told apart; give them different sizes"
            if not outputs:
                axis = "rows" if code == "batch_leak" else "positions"
                raise CannotCheck(f"no output has an axis for the {axis}")
            # The first output that moved by more than rounding is the one that users know best.
            output, movement = max(
                outputs, key=lambda it: min(it[1].share, 2 * self._rounding or 1)
            )
            if movement.share == 0:
                if all(it.scale == 0 for _, it in outputs) and code != "padding_leak":
                    gap = "the outputs did not change with the input"
                continue
            if finding := self._finding(probe, effect, output, movement):
                return RuleResult((finding,))
            gap = "changes as small as rounding were let pass"
        return RuleResult((), gap)

    def _effect(
        self, probe: Probe, plain: Recording
    ) -> tuple[Effect, list[tuple[OpRecord, Movement]]]:
        """A leak counts only if it shows under both readings of the doubtful inputs."""
        effect = Effect(self._look, plain, self._run(probe), probe)
        outputs = list(effect.of_outputs())
        if probe.doubtful and not self._other_reading and self._leaks(outputs):
            self._other_reading = True
            other, others = self._effect(probe, plain)
            if not self._leaks(others):
                return other, others
            self._other_reading = False
        return effect, outputs

    def _leaks(self, outputs: list[tuple[OpRecord, Movement]]) -> bool:
        return any(movement.share > self._rounding for _, movement in outputs)

    def _run(self, probe: Probe) -> Recording:
        """A row's masks and lengths change with it, unless other ops then run or the model raises.

        Other ops would draw other random numbers, which moves every row.
        """
        is_own_batch = probe.paired and self._other_reading
        if probe.code == "batch_leak" and self._varies_masks and not is_own_batch:
            with suppress(CannotCheck):
                rolled = probe.rolled(self._plan.row_masks)
                run = self._rerun(probe.replacements(self._other_reading) | rolled, False)
                if self._plain and _steps(run) == _steps(self._plain):
                    return run
            self._varies_masks = False
        return self._rerun(probe.replacements(self._other_reading), True)

    def _finding(
        self, probe: Probe, effect: Effect, output: OpRecord, movement: Movement
    ) -> FindingRecord | None:
        is_large = movement.share > self._rounding
        if not (is_large or self._coarse):
            return None
        noise = 0 if self._coarse else min(self._rounding / 8, movement.share / 100)
        op, there = effect.entry(output, noise)
        # In 16 bits a real leak may be as small as rounding by the end, but not where it enters.
        stands_out = there is not None and there.share > self._rounding and not effect.has_gap
        if not (is_large or (stands_out and op.func not in _MAY_CANCEL)):
            return None
        if probe.code == "padding_leak" and drops_padding_by_id(self._look, op):
            raise CannotCheck(f"{op.func} tells padding by its id, which a probe must change")
        if not self._is_repeatable(probe):
            raise CannotCheck("the model gives other results for the same input and random state")
        rule, changed, protected = _WHAT[probe.code]
        moved = movement.share * movement.scale
        where = f"output{output.name}" if output.kind == "output" else output.label
        return self._look.finding(
            rule,
            ops=[op],
            evidence=f"Changing only {changed} moved {protected} in {where} by "
            f"{moved:.2g}, in values of up to {movement.scale:.2g}"
            + ("; it may enter earlier, where values could not be compared" * effect.has_gap),
            advice=(probe.code == "padding_leak" and self._plan.doubt) or _advice(probe.code, op),
            # JSON has no infinity, which is how far a cell moves when it turns NaN.
            moved=min(moved, torch.finfo(torch.float32).max),
            scale=movement.scale,
        )

    def _is_repeatable(self, probe: Probe) -> bool:
        if self._repeats is None:
            assert self._plain is not None
            again = Effect(self._look, self._plain, self._rerun({}, True), probe)
            self._repeats = all(it.share <= self._rounding for _, it in again.of_outputs())
        return self._repeats


def _steps(run: Recording) -> list[tuple[str, Shape | None]]:
    return [(op.func, op.shape) for op in run.document.ops]


def _advice(code: Code, op: OpRecord) -> str:
    if op.func in RESHAPES or op.func in TRANSPOSES:
        return "check the order of the axes here: transpose to move an axis, and reshape only after"
    if op.func in _ATTENTION | RECURRENT or (op.func, code) == ("softmax", "padding_leak"):
        if code == "batch_leak":
            return "check which axis this takes for the sequence, as set by batch_first"
        if op.func in RECURRENT:
            return "use one direction" if code == "future_leak" else "use pack_padded_sequence"
        hidden = "every later position" if code == "future_leak" else "the padded keys"
        return f"check that a mask hides {hidden} before the softmax"
    if op.func in CONVOLUTIONS and code != "batch_leak":
        return "pad on the left only" if code == "future_leak" else "zero the padding before this"
    if code == "padding_leak" and op.func in LOSSES_OF_CLASSES:
        return "ignore each label that a padded position predicts, as the first after left padding"
    return ""
