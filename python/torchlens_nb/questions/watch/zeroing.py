"""Notices gradients that are never zeroed, by following one weight of each optimizer."""

from torch.optim import Optimizer

from torchlens_nb.internals.torch_private import unobserved
from torchlens_nb.questions.watch.norms import Held, Reading, Readings, cells, norms
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.run import RunState

# Gradients that stay for this many steps in a row are no accident of how the loop begins.
UNZEROED_STEPS = 3
# An optimizer that has not stepped for this many backward passes is out of use.
MAX_PASSES = 1024


class Zeroing:
    def __init__(self, state: RunState) -> None:
        self._state = state
        self._probes: dict[Optimizer, Held] = {}
        # The norm of the probe's gradient at the start of each backward pass since its step.
        self._carried: dict[Optimizer, list[Reading]] = {}
        self._streaks: dict[Optimizer, int] = {}

    @unobserved
    def choose_probe(self, optimizer: Optimizer, weights: list[Held]) -> None:
        if optimizer not in self._probes:
            ids = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
            own = [held for held in weights if id(held.get()) in ids]
            if graded := [held for held in own if held.get().grad is not None]:
                self._probes[optimizer] = graded[-1]
        self._carried[optimizer] = []

    def backward_starting(self, readings: Readings) -> None:
        for optimizer, carried in list(self._carried.items()):
            probe = self._probes.get(optimizer)
            grad = getattr(probe and probe.get(), "grad", None)
            if grad is None or (value := cells(grad)) is None or len(carried) > MAX_PASSES:
                del self._carried[optimizer]
            else:
                carried.append(readings.add(norms([value])))

    def judge(self, optimizer: Optimizer, step: int) -> None:
        carried = self._carried.pop(optimizer, [])
        stayed = bool(carried) and all(reading.values[0] > 0 for reading in carried)
        streak = self._streaks[optimizer] = self._streaks.get(optimizer, 0) + 1 if stayed else 0
        is_said = any(finding.code == "never_zeroed" for finding in self._state.findings)
        if streak == UNZEROED_STEPS and not is_said:
            probe, since = self._probes[optimizer].address, step - streak + 1
            finding = FindingRecord(
                "never_zeroed",
                f"Gradients are not zeroed between the steps of {type(optimizer).__name__}, so "
                "each update also applies all earlier gradients",
                "call optimizer.zero_grad() once in each step, before the backward pass",
                evidence=f"From step {since:,} on, {probe} still had its gradient from the step "
                "before when the backward pass began",
                numbers={"since_step": since},
                params=(probe,),
            )
            self._state.findings.append(finding)
