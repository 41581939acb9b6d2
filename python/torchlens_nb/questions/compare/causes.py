"""The likely cause of a disagreement between two runs that were paired by values.

Each cause looks at the stretch that ends at the blamed op for one common mistake. They are asked in
the order of this file, from the most telling to the least, and the first that finds one answers.
"""

import math
import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from torchlens_nb.analysis.matching.changes import mode_of
from torchlens_nb.analysis.matching.side import literal
from torchlens_nb.analysis.wording import describe_place
from torchlens_nb.ops.arguments import argument_names
from torchlens_nb.ops.masks import LARGE_MASK
from torchlens_nb.ops.table import DROPOUTS, canonical, functions
from torchlens_nb.questions.compare.stretch import Stretch
from torchlens_nb.questions.compare.value_graph import FORMULA_STEPS, ValueGraph
from torchlens_nb.questions.compare.weights import wrong_weight
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.records.wording import counted
from torchlens_nb.tensors.facts import FLOATING

_NUMBER = re.compile(r"-?\d+(\.\d*)?(e[+-]\d+)?")
_NOT_GIVEN = "not given"
_LOOKUPS, _TRIANGLES = functions("embedding getitem index_select"), functions("triu tril")
_NO_EFFECT = frozenset({"inplace", "device", "dtype", "out", "_stacklevel", "keepdim"})
# Beside cells that are larger than this, a vast difference need not be a mask.
_MAX_SCORE = 1e6
_STEPS_SHOWN, _CELLS_SHOWN = 10, 8


class FoundCause(NamedTuple):
    text: str
    advice: str
    # The op of the stretch that is at fault, when that is not its last.
    blamed: int | None = None


# A cause gives its text, alone or with the op at fault, or nothing.
Finder = Callable[[Stretch], str | tuple[str, int | None] | None]
_CAUSES: list[tuple[Finder, str]] = []


def cause(advice: str) -> Callable[[Finder], Finder]:
    def register(find: Finder) -> Finder:
        _CAUSES.append((find, advice))
        return find

    return register


def explain(stretch: Stretch) -> FoundCause:
    if stretch.has_unread_values():
        text = "Values on the way were not compared, so it may have begun earlier."
        return FoundCause(text, 'trace both with save="all"')
    for find, advice in _CAUSES:
        if found := find(stretch):
            text, blamed = (found, None) if isinstance(found, str) else found
            return FoundCause(text, advice, blamed)
    return FoundCause("No weight or argument explains it.", "look for randomness or another kernel")


@cause("give both runs the same input")
def other_inputs(stretch: Stretch) -> str | None:
    differs = stretch.op.kind == "input" and stretch.new
    return "The inputs of the two runs differ." if differs else None


@cause("read the two side by side from where they last agreed")
def no_partner(stretch: Stretch) -> str | None:
    if stretch.pair:
        return None
    if not stretch.new:
        return "Before goes on from here."
    return f"From here on, nothing in before matches {_steps(stretch.after, stretch.new)}."


@cause("look at its reshapes and transposes")
def other_order(stretch: Stretch) -> str | None:
    """A reshape in place of a transpose keeps every number."""
    assert stretch.pair
    old, new = stretch.pair.fit.old, stretch.pair.fit.new
    slack = 1e-6 if stretch.new else stretch.pairing.slack(new)
    if not new.is_float or new.fingerprint.gap(old.fingerprint) > slack:
        return None
    place = describe_place(stretch.before.side.recording, stretch.before.ops[old.op])
    return f"{stretch.op.label} has the numbers of {place} in another order."


cause("check how these weights are loaded")(wrong_weight)


@cause("call .eval() on both models first")
def dropout(stretch: Stretch) -> tuple[str, int | None] | None:
    for name, graph, roots in (
        ("after", stretch.after, stretch.new),
        ("before", stretch.before, stretch.old),
    ):
        for op in (graph.ops[root] for root in roots):
            if op.func in DROPOUTS and mode_of(graph.side.module(op.call)) == "train":
                text = f"In {name}, {op.label} drops cells at random; call .eval() first."
                return text, op.index if graph is stretch.after else None
    return None


@cause("check the order of its operands")
def swapped_operands(stretch: Stretch) -> tuple[str, int] | None:
    """The right function on the wrong one of two right values, as with a gate and its input."""
    before, after, pairing = stretch.before, stretch.after, stretch.pairing
    olds, news = [before.ops[at] for at in stretch.old], [after.ops[at] for at in stretch.new]
    partners = {canonical(op.func): op for op in olds}
    counts = Counter(canonical(op.func) for op in (*olds, *news))
    for op in news:
        func = canonical(op.func)
        if func not in partners or counts[func] != 2 or func in ("add", "mul"):
            continue
        wanted = {a.name: before.root[a.op] for a in partners[func].args if a.op is not None}
        for arg in op.args:
            if arg.op is None or wanted.get(arg.name) not in pairing.agreeing:
                continue
            root = after.root[arg.op]
            is_right = pairing.agrees(root) and after.varies[root]
            if is_right and pairing.partner(root) != wanted[arg.name]:
                now, was = (
                    describe_place(before.side.recording, before.ops[at])
                    for at in (pairing.partner(root), wanted[arg.name])
                )
                return f"Its operand {arg.name} holds before's {now}, not its {was}.", op.index
    return None


@cause("compare the masks, positions and caches that the two runs are given")
def other_operand(stretch: Stretch) -> str | None:
    after, pairing = stretch.after, stretch.pairing
    recording = after.side.recording
    for root in reversed(stretch.new[:-1]):
        op, pair = after.ops[root], pairing.pairs.get(root)
        if op.kind == "input" and pair is None and op.dtype in FLOATING:
            return f"It reads the input {op.name or op.label}, which matches nothing in before."
        if pair and pairing.partner(root) in stretch.old:
            old, new = pair.fit.old, pair.fit.new
            how = f"differs in {pair.error.differing:,} of {counted(pair.error.cells, 'cell')}"
            if not new.is_float and new.size <= _CELLS_SHOWN:
                how = f"is {new.tensor.tolist()} where before has {old.tensor.tolist()}"
            return f"It depends on {describe_place(recording, op)}, which {how}."
    # Within a part, the same code should have a partner for every operand.
    for root in after.parents[after.root[stretch.op.index]] if stretch.before.part else ():
        if root in stretch.new and after.varies[root] and after.ops[root].dtype in FLOATING:
            place = describe_place(recording, after.ops[root])
            return f"It reads {place}, which matches nothing in before."
    return None


@cause("read the verdict of that run's own trace, which says why")
def not_finite(stretch: Stretch) -> str | None:
    assert stretch.pair
    for name, op in zip(("after", "before"), stretch.ends(), strict=False):
        if op.nonfinite and op.nonfinite.origins and stretch.pair.error.max_abs > -LARGE_MASK:
            return f"It holds NaN or infinity in {name}."
    return None


@cause("compare the two masks, and which way round each is meant")
def other_mask(stretch: Stretch) -> str | None:
    assert stretch.pair
    values = stretch.pair.fit.old, stretch.pair.fit.new
    are_scores = all(0 < value.fingerprint.rms < _MAX_SCORE for value in values)
    is_vast = stretch.pair.error.max_abs > -LARGE_MASK
    return "One run masks cells that the other does not." if is_vast and are_scores else None


@cause("look at the positions")
def other_rows(stretch: Stretch) -> str | None:
    looks_up = stretch.old and all(op.func in _LOOKUPS for op in stretch.ends())
    return "The runs look up different rows or cells." if looks_up else None


@cause("look at the mask, and at statistics over the batch")
def reads_outside_part(stretch: Stretch) -> str | None:
    same_function = len({canonical(op.func) for op in stretch.ends()}) == 1
    reads_part = stretch.before.part and stretch.after.varies[stretch.op.index]
    if not (reads_part and stretch.old and same_function) or _scale(stretch):
        return None
    text = "Its operands agree inside the part, so the runs differ in what else they let it read."
    return f"{text} {_arguments(stretch)}".strip()


@cause("give it the arguments that before does")
def other_arguments(stretch: Stretch) -> str:
    return (text := _arguments(stretch)) and f"{text} {_scale(stretch)}".strip()


@cause("read the two side by side from where they last agreed")
def other_steps(stretch: Stretch) -> str:
    sides = (stretch.before, stretch.old), (stretch.after, stretch.new)
    old, new = (_steps(*side) for side in sides)
    families = [graph.family(at) for graph, roots in sides for at in roots if graph.varies[at]]
    if old == new or families == ["weighted"] * 2:
        return _scale(stretch)
    text = f"Since they last agreed, before computes {old} and after computes {new}."
    if not (stretch.old and stretch.new):
        name, steps = ("after", new) if stretch.new else ("before", old)
        text = f"Only {name} goes on from where they last agreed, with {steps}."
    elif "gelu" in old + new and "tanh" in old + new:
        text += ' GELU has an exact form and an approximate="tanh" one.'
    return f"{text} {_scale(stretch)}".strip()


@cause("look at where the error begins, in the plot")
def built_up(stretch: Stretch) -> str | None:
    assert stretch.pair
    parents = stretch.after.parents[stretch.after.root[stretch.op.index]]
    pairs = (stretch.pairing.pairs.get(parent) for parent in parents)
    inherited = max((pair.error.relative for pair in pairs if pair), default=0.0)
    if inherited > stretch.pair.error.relative / 100:
        return f"Error built up: its operands are off by up to {inherited:.3g}."
    return None


@cause("look at the code that makes that operand")
def computed_weight(stretch: Stretch) -> str | None:
    """As under pruning or a parametrization, where the stored weight may well be the same."""
    sides = ("after", stretch.after, stretch.new), ("before", stretch.before, stretch.old)
    for name, graph, roots in sides:
        for op in (graph.ops[root] for root in reversed(roots[:-1]) if not graph.varies[root]):
            if any(arg.param is not None for arg in op.args):
                place = describe_place(graph.side.recording, op)
                return f"In {name} it depends on {place}, which is computed from weights."
    return None


@cause("compute it in the same dtype")
def other_dtype(stretch: Stretch) -> str | None:
    now, *was = dict.fromkeys(op.dtype for op in stretch.ends())
    return f"Its dtype is {now} in after and {was[0]} in before." if was else None


def _arguments(stretch: Stretch) -> str:
    if not (stretch.old and stretch.new):
        return ""
    now, was = stretch.ends()
    same_length = len(stretch.old) == len(stretch.new)
    if canonical(was.func) != canonical(now.func) or (
        now.func in FORMULA_STEPS and not same_length
    ):
        return ""
    old, new = _settings(was), _settings(now)
    # An argument that one side leaves at its default is a weaker lead than different steps.
    names = {**old, **new} if same_length else [name for name in old if name in new]
    texts = [(name, old.get(name, _NOT_GIVEN), new.get(name, _NOT_GIVEN)) for name in names]
    differing = [
        f"{name} is {b} in after and {a} in before" for name, a, b in texts if _differ(a, b)
    ]
    return f"Argument {'; '.join(differing)}." if differing else ""


def _scale(stretch: Stretch) -> str:
    if stretch.pair is None or not stretch.pair.fit.in_order:
        return ""
    old, new = stretch.pair.fit.old.probe, stretch.pair.fit.new.probe
    factor = float(old @ new) / (float(old @ old) or np.inf)
    rest = np.linalg.norm(new - factor * old) / (np.linalg.norm(new) or np.nan)
    if abs(factor - 1) > 1e-3 and rest < abs(factor - 1) / 100 and rest < 0.02:
        return f"Its value is {factor:.4g} times that in before."
    return ""


def _differ(old: str, new: str) -> bool:
    if _NUMBER.fullmatch(old) and _NUMBER.fullmatch(new):
        return not math.isclose(float(old), float(new), rel_tol=1e-9)
    # Where an argument is left out, its default is usually one of these.
    return old != new and {old, new} not in ({_NOT_GIVEN, "0.0"}, {_NOT_GIVEN, "False"})


def _settings(op: OpRecord) -> dict[str, str]:
    """The arguments that are no tensors, by name, with an axis counted from the end."""
    found, rank = {}, len(op.shape or ())
    for name, arg in zip(argument_names(op), op.args, strict=True):
        if name not in _NO_EFFECT and (text := literal(arg)) not in (None, "None"):
            from_start = name == "dim" and text.isdigit() and int(text) < rank
            found[name] = str(int(text) - rank) if from_start else text
    return found


def _steps(graph: ValueGraph, roots: list[int]) -> str:
    """The functions with their numbers, such as `mul(0.5), tanh`."""
    steps = []
    for root in roots:
        op = graph.ops[root]
        if graph.varies[root] or root == roots[-1] or op.func in _TRIANGLES:
            settings = _settings(op)
            shown = [
                text if len(settings) == 1 and _NUMBER.fullmatch(text) else f"{name}={text}"
                for name, text in settings.items()
                if _NUMBER.fullmatch(text) or name in ("approximate", "is_causal", "unbiased")
                if name != "dropout_p"
            ]
            numbers = ", ".join(re.sub(r"(\.\d{6})\d+", r"\1", text) for text in shown)
            steps.append(f"{op.func}({numbers})" if numbers else op.func)
    cut = ["…"] * (len(steps) > _STEPS_SHOWN)
    return ", ".join(cut + steps[-_STEPS_SHOWN:]) or "nothing"
