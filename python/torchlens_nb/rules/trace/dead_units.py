"""The rule `dead_units`: most units of a layer never fire, or are saturated.

Trained networks are sparse: on a short input over nine tenths of a layer of T5 may be silent. So
silence alone is no evidence, and `_are_dead` asks for more.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from torchlens_nb.ops.table import (
    CONVOLUTIONS,
    COPIES,
    FLOAT_CASTS,
    JOINS,
    NORMS,
    RESHAPES,
    canonical,
    functions,
)
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.records.wording import listed
from torchlens_nb.rules.inspection import Inspection
from torchlens_nb.rules.registry import define

RULE = define(
    "dead_units",
    "trace",
    "Most units of a layer never fire, or are saturated",
    "check the bias and the initialisation, lower the learning rate, or use a leaky ReLU",
    order=80,
    reads_values=True,
)

# Below this input a function gives nearly nothing, and passes nearly no gradient.
SILENT_BELOW = {
    **dict.fromkeys(("relu", "relu6"), 0.0),
    **dict.fromkeys(("gelu", "hardswish"), -3.0),
    **dict.fromkeys(("silu", "mish", "elu", "softplus"), -5.0),
}
# Beyond this magnitude the slope is about a hundredth of its largest.
FLAT_BEYOND = {"tanh": 3.0, "sigmoid": 6.0}

FEWEST_ROWS = 32
FEWEST_UNITS = 4
MOST_ROWS = 256
# How many standard deviations a unit's mean input is short of firing. Layers of pretrained T5 and
# Whisper reach the first, and do not reach the second.
FAR = 4.0
VERY_FAR = 10.0
# A saturated unit is flat in this share of the rows.
MOSTLY = 0.85

_KEEPS_UNITS = (
    FLOAT_CASTS
    | COPIES
    | RESHAPES
    | NORMS
    | functions("dropout add max_pool1d max_pool2d avg_pool2d")
)
_GOES_AROUND = JOINS | functions("add")


class Activation(NamedTuple):
    """An activation function, its input, and the layer that made that input."""

    op: OpRecord
    func: str
    before: OpRecord
    layer: OpRecord


@RULE.implement
def dead_units(look: Inspection) -> Iterator[FindingRecord]:
    look.require_magnitudes()
    passes: dict[tuple[str, str], list[Activation]] = defaultdict(list)
    for activation in _activations(look):
        passes[activation.layer.layer, activation.func].append(activation)
    stuck: dict[bool, list[tuple[Activation, int, int, int]]] = {False: [], True: []}
    for group in passes.values():
        if counts := _count_stuck(look, group):
            stuck[group[0].func in FLAT_BEYOND].append((group[0], *counts))
    for saturated, layers in stuck.items():
        if layers:
            yield _finding(look, layers, saturated)


def _finding(
    look: Inspection, layers: list[tuple[Activation, int, int, int]], saturated: bool
) -> FindingRecord:
    first, count, units, rows = layers[0]
    state = "are saturated" if saturated else "never fire"
    others = [look.recording.module_of(it.op).address or it.op.label for it, *_ in layers[1:]]
    return look.finding(
        RULE,
        f"Most units of a layer {state}",
        ops=[activation.op for activation, *_ in layers],
        params=[arg.param for arg in first.layer.args if arg.param is not None],
        evidence=f"{count:,} of {units:,} {first.func} units {state} over {rows:,} rows"
        + (f"; likewise in {listed(dict.fromkeys(others), 4)}" if others else ""),
        advice="scale the inputs or the weights down, or normalise before the activation"
        if saturated
        else "",
        stuck=count,
        units=units,
        rows=rows,
    )


def _activations(look: Inspection) -> Iterator[Activation]:
    calls = look.calling(functions(" ".join([*SILENT_BELOW, *FLAT_BEYOND])))
    found = [(op, canonical(op.func), look.operand(op)) for op in calls]
    for call in look.document.calls:
        # GPT-2 and its heirs write GELU out, in a module of its own.
        module = look.document.modules[call.module]
        if "GELU" in module.type and call.stop - call.start > 1 and call.outputs:
            before = look.operand(look.ops[call.start]) or look.operand(
                look.ops[call.start], "other"
            )
            found.append((look.ops[call.outputs[0]], "gelu", before))
    for op, func, before in sorted(found, key=lambda it: it[0].index):
        # A sigmoid at the end of a good classifier is saturated.
        if before is None or before.check != "finite" or (func == "sigmoid" and _is_last(look, op)):
            continue
        if layer := _layer_of(look, before):
            yield Activation(op, func, before, layer)


def _is_last(look: Inspection, op: OpRecord) -> bool:
    waiting = [op]
    for step in waiting:
        if step.index in look.layers:
            return False
        waiting += look.children(step) if len(waiting) < 16 else ()
    return True


def _layer_of(look: Inspection, before: OpRecord) -> OpRecord | None:
    """The layer whose units lie along an axis of this value."""
    op: OpRecord | None = before
    for _ in range(6):
        if op is None or not op.shape or not before.shape:
            return None
        if op.index in look.layers:
            same = op.shape[:2] == before.shape[:2] if op.func in CONVOLUTIONS else None
            return op if same or (same is None and op.shape[-1] == before.shape[-1]) else None
        op = look.operand(op) if op.func in _KEEPS_UNITS else None
    return None


def _unit_axis(activation: Activation) -> int:
    rank = len(activation.before.shape or ())
    is_convolution = activation.layer.func in CONVOLUTIONS
    return rank - int(activation.layer.func[-2]) - 1 if is_convolution else rank - 1


def _count_stuck(look: Inspection, passes: list[Activation]) -> tuple[int, int, int] | None:
    """The stuck units, all units and the rows, if most units are stuck."""
    func = passes[0].func
    shapes = [(it.before.shape or (), _unit_axis(it)) for it in passes]
    widths = {shape[axis] for shape, axis in shapes if 0 <= axis < len(shape)}
    if len(widths) != 1 or (units := widths.pop()) < FEWEST_UNITS:
        return None
    if (rows := sum(math.prod(shape) for shape, _ in shapes) // units) < FEWEST_ROWS:
        return None
    # No cell can be past a bound that the largest magnitude does not reach.
    bound = FLAT_BEYOND.get(func) or -SILENT_BELOW[func]
    if all(it.before.absmax is not None and it.before.absmax < bound for it in passes):
        return None
    values = []
    for activation in passes:
        if (value := look.value(look.recording.slot("op", activation.before.index))) is None:
            return None
        values.append(value.movedim(_unit_axis(activation), -1))
    # Nearly every layer is cleared by a few rows.
    for count, mostly in ((FEWEST_ROWS, MOSTLY - 0.15), (MOST_ROWS, MOSTLY)):
        if (sample := _sample(look, values, rows, count)) is None:
            return None
        if func in FLAT_BEYOND:
            stuck = (sample.abs() > bound).float().mean(0) >= mostly
        else:
            stuck = sample.amax(0) <= -bound
        if 2 * int(stuck.sum()) <= units:
            return None
    if func in SILENT_BELOW:
        assert sample is not None
        if not _are_dead(look, passes[0], sample, stuck):
            return None
        # The sample may have missed the one row in which a unit fires.
        for value in values:
            if not look.charge(value.nbytes):
                return None
            highest = value.amax(tuple(range(value.dim() - 1))) if value.dim() > 1 else value
            stuck &= highest.cpu() <= -bound
        if not _are_dead(look, passes[0], sample, stuck):
            return None
    return int(stuck.sum()), units, rows


def _sample(
    look: Inspection, values: list[torch.Tensor], rows: int, count: int
) -> torch.Tensor | None:
    """About `count` rows, spread over all passes, as a matrix on the CPU."""
    parts = []
    for value in values[:: max(1, len(values) // count)]:
        width = value.shape[-1]
        own = value.numel() // width
        wanted = min(own, max(1, count * own // rows))
        if not look.charge(wanted * width * value.element_size()):
            return None
        if wanted < own:
            # A prime stride does not fall in step with the width of an image or a sequence.
            flat = np.arange(wanted) * 1_000_003 % own
            value = value[tuple(map(torch.from_numpy, np.unravel_index(flat, value.shape[:-1])))]
        parts.append(value.reshape(wanted, width).cpu().float())
    return torch.cat(parts)


def _are_dead(
    look: Inspection, activation: Activation, sample: torch.Tensor, silent: torch.Tensor
) -> bool:
    """Whether these silent units would stay so on other inputs. Any of four signs will do."""
    count, units = int(silent.sum()), len(silent)
    if count == units:
        return True
    mean, spread = sample.mean(0), sample.std(0)
    # Deep in an untrained network the rows look alike, and each unit is on or off by chance.
    always_on = int((sample.amin(0) > 0).sum())
    if count - always_on <= max(units / 2, 3 * math.sqrt(count + always_on)):
        return False
    gap = SILENT_BELOW[activation.func] - mean
    far = silent & (mean + FAR * spread <= 0)
    if 2 * int(far.sum()) > units and _is_cluster(-mean[far]):
        return True
    very_far = silent & (gap >= VERY_FAR * spread)
    # The rows must differ enough to switch the live units on and off.
    varied = 8 * always_on <= units - count and _distinct_rows(sample) >= 0.75 * FEWEST_ROWS
    if varied and int(very_far.sum()) >= 2 / 3 * units:
        return True
    return count >= 0.75 * units and _blocks_the_way(look, activation, sample)


def _is_cluster(gaps: torch.Tensor) -> bool:
    """Whether the units lie together far below zero, unlike the tail of a sparse code."""
    middle = gaps.median()
    return bool(middle >= VERY_FAR * (gaps - middle).abs().median())


def _distinct_rows(sample: torch.Tensor) -> float:
    """Rows that are nearly alike, as those of padding, count as one."""
    distances = torch.cdist(sample, sample, compute_mode="donot_use_mm_for_euclid_dist")
    return float((distances <= 0.1 * distances.max()).sum(1).reciprocal().sum())


def _blocks_the_way(look: Inspection, activation: Activation, sample: torch.Tensor) -> bool:
    """Whether many examples all pass through the few live units, with no way around them."""
    op, shape = activation.layer, activation.before.shape or ()
    examples = shape[0] if op.func in CONVOLUTIONS else len(sample)
    firings = (sample > 0).sum(0)
    # In a sparse code many units fire just once, and more rows would wake more of them.
    if examples < 2 * FEWEST_ROWS or 3 * int((firings == 1).sum()) > int((firings > 0).sum()):
        return False
    first = op
    for _ in range(16):
        if not op.parents:
            break
        op = look.ops[op.parents[0]]
        first = op if op.index in look.layers else first
        later = (child for child in look.children(op) if child.index > activation.op.index)
        if any(child.func in _GOES_AROUND or child.index in look.layers for child in later):
            return False
    # Copies of one example prove nothing. An early layer shows whether the examples differ.
    value = look.value(look.recording.slot("op", first.index))
    if value is None or not value.numel():
        return False
    value = value.movedim(_unit_axis(activation._replace(layer=first, before=first)), -1)
    early = _sample(look, [value], value.numel() // value.shape[-1], 2 * FEWEST_ROWS)
    return early is not None and len(early.unique(dim=0)) >= FEWEST_ROWS
