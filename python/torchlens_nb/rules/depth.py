"""What `vanishing_gradient` and `exploding` look for: sizes that change steadily with depth.

Sizes are taken at the ops that apply weights. Along each path only a new maximum counts, so a
residual stream that keeps its size hides whatever its branches do, as it does in training. The
largest single step is left out of the test: a layer scale or a loss scale is one step, by design.
"""

from typing import NamedTuple

from torchlens_nb.analysis.replay import operand_slots
from torchlens_nb.ops.arguments import argument, literal
from torchlens_nb.ops.table import functions
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.rules.inspection import CannotCheck, Inspection
from torchlens_nb.rules.registry import Rule

# The whole change, and what must be left of it without its largest step.
FACTOR = 1e5
STEADY_FACTOR = 1e4
# The change starts at the first layer that is this far from the size at its own end.
ONSET = 10


class Climb(NamedTuple):
    """A chain of layers of rising size. It ends at `op`, and `below` is the rest of it."""

    size: float
    op: OpRecord
    base: float
    largest_step: float
    below: "Climb | None"

    @property
    def steady_factor(self) -> float:
        return self.size / self.base / self.largest_step

    def from_top(self) -> list["Climb"]:
        chain = [self]
        while chain[-1].below is not None:
            chain.append(chain[-1].below)
        return chain


def activation_sizes(look: Inspection) -> dict[int, float]:
    return {index: op.absmax for index, op in look.layers.items() if op.absmax}


def gradient_sizes(look: Inspection) -> dict[int, float]:
    return {index: op.grad.norm for index, op in look.layers.items() if op.grad and op.grad.norm}


def spans_enough(sizes: dict[int, float]) -> bool:
    return bool(sizes) and max(sizes.values()) >= FACTOR * min(sizes.values())


def steepest_climb(look: Inspection, sizes: dict[int, float], forward: bool) -> Climb | None:
    """The steepest steady rise of these sizes, along the ops or against them, if it is alarming."""
    if not spans_enough(sizes):
        return None
    highest: dict[int, Climb] = {}
    steepest = None
    for op in look.ops if forward else reversed(look.ops):
        climb = None
        for earlier in op.parents if forward else look.recording.children[op.index]:
            if (other := highest.get(earlier)) and (climb is None or other.size > climb.size):
                climb = other
        size = sizes.get(op.index)
        if size and climb is None:
            climb = Climb(size, op, size, 1.0, None)
        elif size and climb and size > climb.size:
            climb = Climb(size, op, climb.base, max(climb.largest_step, size / climb.size), climb)
            steep = size >= FACTOR * climb.base and climb.steady_factor >= STEADY_FACTOR
            if steep and (steepest is None or climb.steady_factor > steepest.steady_factor):
                steepest = climb
        if climb:
            highest[op.index] = climb
    return steepest


def _has_idle_norm(look: Inspection, start: int, stop: int) -> bool:
    """An untrained batch norm does nothing in eval mode, and will keep sizes steady in training."""
    for op in look.calling(functions("batch_norm")):
        variance = argument(op, "running_var")
        if start < op.index < stop and variance and variance.param is not None:
            if literal(op, "training") == "True":
                return False
            value = look.value(operand_slots(look.recording, variance)[0])
            return value is None or not look.charge(value.nbytes) or bool((value == 1).all())
    return False


def climb_finding(
    look: Inspection, rule: Rule, what: str, measure: str, climb: Climb, grows: bool
) -> FindingRecord:
    chain = climb.from_top()[:: -1 if grows else 1]
    first, last = chain[0], chain[-1]
    if _has_idle_norm(look, *sorted((first.op.index, last.op.index))):
        raise CannotCheck("batch norm has no statistics yet; trace in train mode")
    onset = next(it for it in chain if not 1 / ONSET < it.size / first.size < ONSET)

    def named(step: Climb) -> str:
        return f"{step.size:.2g} at {look.recording.module_of(step.op).address or step.op.label}"

    return look.finding(
        rule,
        f"{what}, from here on",
        ops=list({step.op.index: step.op for step in (onset, last)}.values()),
        evidence=f"{measure} goes from {named(first)} to {named(last)}, over {len(chain):,} layers",
        first=first.size,
        last=last.size,
        layers=len(chain),
    )
