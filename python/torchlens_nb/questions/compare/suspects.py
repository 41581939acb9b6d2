"""The likely cause of a disagreement between two runs that were paired by values.

The suspects are the ops of each run between the last agreement and the disagreement. Each check
below looks for one common mistake among them, and the first that finds it answers.
"""

import math
import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from torchlens_nb.analysis.matching.changes import mode_of
from torchlens_nb.analysis.matching.side import is_quantized, literal
from torchlens_nb.analysis.wording import describe_place
from torchlens_nb.questions.compare.arrangement import fit
from torchlens_nb.questions.compare.divergence import Divergence
from torchlens_nb.questions.compare.pairing import NEAR, ValuePair
from torchlens_nb.questions.compare.value_graph import ARITHMETIC, ValueGraph
from torchlens_nb.questions.compare.values import LARGE_MASK
from torchlens_nb.questions.compare.weights import wrong_weight
from torchlens_nb.records.schema import OpRecord, Shape

_NUMBER = re.compile(r"-?\d+(\.\d*)?(e[+-]\d+)?")
_NOT_GIVEN = "not given"
_LOOKUPS = ("embedding", "getitem", "index_select")
_NO_EFFECT = frozenset({"inplace", "device", "dtype", "out", "_stacklevel", "keepdim"})
# Beside cells that are larger than this, a vast difference need not be a mask.
_MAX_SCORE = 1e6
_STEPS_SHOWN, _CELLS_SHOWN = 10, 8


class Cause(NamedTuple):
    text: str
    # The op of `after` that is at fault, when that is not the one that disagrees.
    blamed: int | None = None


class Suspects:
    def __init__(self, divergence: Divergence, root: int, pair: ValuePair | None) -> None:
        self.pairing, self.pair = divergence.pairing, pair
        self.before, self.after = before, after = self.pairing.before, self.pairing.after
        self.op, self.is_rounding = after.ops[root], root in divergence.rounded
        passed, agreed = after.walk([root], after.parents, self.pairing.agrees)
        self.new = [*passed, root]
        if self.pairing.agrees(root):
            self.new, agreed = [], [root]
        # The last op on the way here at which the runs agree.
        self.agreed = max(agreed, key=lambda at: (after.varies[at], at), default=None)
        self.old: list[int] = []
        if pair and (end := before.root[pair.fit.old.op]):
            inputs = {*map(self.pairing.partner, agreed)} | self.pairing.agreeing
            if end not in {*map(self.pairing.partner, agreed)}:
                self.old = [*before.walk([end], before.parents, inputs.__contains__)[0], end]

    def cause(self) -> Cause:
        if self.op.kind == "input" and self.new:
            return Cause("The inputs of the two runs differ.")
        if self.pair is None:
            steps = f"nothing in before matches {_steps(self.after, self.new)}"
            return Cause(f"From here on, {steps}." if self.new else "Before goes on from here.")
        for name, op in zip(("after", "before"), self._ends(), strict=False):
            if is_quantized(op) and not all(map(is_quantized, self._ends())):
                return Cause(f"It is quantized in {name} only.")
        if found := wrong_weight(self.before, self.old, self.after, self.new):
            return Cause(*found)
        if self.is_rounding:
            return Cause("Error built up: its own is no more than the rounding before it explains.")
        return (
            self._training()
            or self._rearranged(self.old, self.new)
            or self._swapped()
            or Cause(
                self._operand()
                or self._masks_or_rows()
                or self._outside_part()
                or " ".join(filter(None, (self._arguments() or self._other_steps(), self._scale())))
                or self._fallback()
            )
        )

    def _training(self) -> Cause | None:
        for name, graph, roots in (
            ("after", self.after, self.new),
            ("before", self.before, self.old),
        ):
            for op in (graph.ops[root] for root in roots):
                if "dropout" in op.func and mode_of(graph.side.module(op.call)) == "train":
                    text = f"In {name}, {op.label} drops cells at random; call .eval() first."
                    return Cause(text, op.index if graph is self.after else None)
        return None

    def _rearranged(self, old_ops: list[int], new_ops: list[int], depth: int = 8) -> Cause | None:
        """A reshape in place of a transpose keeps every number, and the next op is wrong."""
        assert self.pair is not None
        before, after = self.before, self.after
        read = [at for root in old_ops for at in before.ops[root].parents] or [self.pair.fit.old.op]
        operands = [at for root in new_ops for at in after.ops[root].parents]
        for index in operands or [self.pair.fit.new.op]:
            root, op = after.root[index], after.ops[index]
            # Attention that is written out transposes its keys, and the fused kind does not.
            keys = op.func in ("transpose", "mT") and self._written_out_attention()
            if keys or root not in self.pairing.pairs or not self.pairing.agrees(root):
                continue
            used = [at for at in read if before.root[at] == self.pairing.partner(root)]
            fits = [
                fit(old, new, transposing=False)
                for new in after.values(index)
                for at in used
                for old in before.values(at)
                if old.size == new.size and _same_rows(old.shape, new.shape)
            ]
            if fits and self.pair.fit.in_order and all(f.distance > NEAR / 2 for f in fits):
                # A layer that treats all rows alike hands on their wrong order, and seems to agree.
                handed_on = not self.pairing.pairs[root].fit.in_order and after.parents[root]
                if (
                    handed_on
                    and depth
                    and (
                        earlier := self._rearranged([self.pairing.partner(root)], [root], depth - 1)
                    )
                ):
                    return earlier
                while after.root[op.index] != op.index and _keeps_rows(
                    op, after.ops[op.parents[0]]
                ):
                    op = after.ops[op.parents[0]]
                place = describe_place(before.side.recording, before.ops[fits[0].old.op])
                text = f"{op.label} has the numbers of {place} in another order"
                return Cause(f"{text}: look at its reshapes and transposes.", op.index)
        return None

    def _written_out_attention(self) -> bool:
        fused = any(self.before.ops[at].func.startswith("scaled_dot") for at in self.old)
        return fused and not self.op.func.startswith("scaled_dot")

    def _swapped(self) -> Cause | None:
        """The right function on the wrong one of two right values, as with a gate and its input."""
        before, after, pairing = self.before, self.after, self.pairing
        partners = {before.ops[at].func: before.ops[at] for at in self.old}
        counts = Counter(
            [*(before.ops[at].func for at in self.old), *(after.ops[at].func for at in self.new)]
        )
        for op in (after.ops[at] for at in self.new):
            if op.func not in partners or counts[op.func] != 2 or op.func in ("add", "mul"):
                continue
            old = {
                arg.name: before.root[arg.op]
                for arg in partners[op.func].args
                if arg.op is not None
            }
            for arg in op.args:
                if arg.op is not None and old.get(arg.name) in pairing.agreeing:
                    root = after.root[arg.op]
                    if (
                        pairing.agrees(root)
                        and after.varies[root]
                        and pairing.partner(root) != old[arg.name]
                    ):
                        read, wanted = (
                            describe_place(before.side.recording, before.ops[at])
                            for at in (pairing.partner(root), old[arg.name])
                        )
                        text = f"Its operand {arg.name} holds before's {read}, not its {wanted}."
                        return Cause(text, op.index)
        return None

    def _operand(self) -> str:
        """A mask, positions or a cache that differ."""
        recording = self.after.side.recording
        for root in reversed(self.new[:-1]):
            op, pair = self.after.ops[root], self.pairing.pairs.get(root)
            if op.kind == "input" and pair is None and "float" in op.dtype:
                return f"It reads the input {op.name or op.label}, which matches nothing in before."
            if pair and self.pairing.partner(root) in self.old:
                old, new = pair.fit.old, pair.fit.new
                how = f"differs in {pair.error.differing:,} of {pair.error.cells:,} cells"
                if not new.is_float and new.size <= _CELLS_SHOWN:
                    how = f"is {new.tensor.tolist()} where before has {old.tensor.tolist()}"
                return f"It depends on {describe_place(recording, op)}, which {how}."
        # Within a part, the same code should have a partner for every operand.
        for op in (
            self.after.ops[at] for at in self.after.parents[self.op.index] if self.before.part
        ):
            if op.index in self.new and self.after.varies[op.index] and "float" in op.dtype:
                return f"It reads {describe_place(recording, op)}, which matches nothing in before."
        return ""

    def _masks_or_rows(self) -> str:
        if self.pair and self.pair.error.max_abs > -LARGE_MASK:
            if not any(op.nonfinite and op.nonfinite.origins for op in self._ends()):
                values = self.pair.fit.old, self.pair.fit.new
                is_large = not all(0 < value.fingerprint.rms < _MAX_SCORE for value in values)
                return "" if is_large else "One run masks cells that the other does not."
            name = "after" if self.op.nonfinite and self.op.nonfinite.origins else "before"
            return f"It holds NaN or infinity in {name}."
        if self.old and all(op.func in _LOOKUPS for op in self._ends()):
            return "The runs look up different rows or cells: look at the positions."
        return ""

    def _ends(self) -> list[OpRecord]:
        return [self.op, *(self.before.ops[root] for root in self.old[-1:])]

    def _outside_part(self) -> str:
        same_function = len({op.func for op in self._ends()}) == 1
        reads_part = self.before.part and self.after.varies[self.op.index]
        if not (reads_part and self.old and same_function) or self._scale():
            return ""
        return (
            "Its operands agree inside the part, so the runs differ in what else they let it read: "
            f"look at the mask, and at statistics over the batch. {self._arguments()}"
        ).strip()

    def _arguments(self) -> str:
        if not (self.old and self.new) or self.before.ops[self.old[-1]].func != self.op.func:
            return ""
        if self.op.func in ARITHMETIC and len(self.old) != len(self.new):
            return ""
        old, new = _settings(self.before.ops[self.old[-1]]), _settings(self.op)
        # An argument that one side leaves at its default is a weaker lead than different steps.
        names = {**old, **new} if len(self.old) == len(self.new) else [n for n in old if n in new]
        differing = []
        for name in names:
            was, now = old.get(name, _NOT_GIVEN), new.get(name, _NOT_GIVEN)
            # One call may give by position what the other gives by keyword.
            moved = name not in old.keys() & new.keys() and (
                was in new.values() or now in old.values()
            )
            if not (moved or _same_setting(was, now)):
                differing.append(f"{name} is {now} in after and {was} in before")
        return f"Argument {'; '.join(differing)}." if differing else ""

    def _other_steps(self) -> str:
        old, new = _steps(self.before, self.old), _steps(self.after, self.new)
        families = [
            graph.family(at)
            for graph, roots in ((self.before, self.old), (self.after, self.new))
            for at in roots
            if graph.varies[at]
        ]
        if old == new or families == ["weighted"] * 2:
            return ""
        if not (self.old and self.new):
            name, steps = ("after", new) if self.new else ("before", old)
            return f"Only {name} goes on from where they last agreed, with {steps}."
        text = f"Since they last agreed, before computes {old} and after computes {new}."
        if "gelu" in old + new and "tanh" in old + new:
            text += ' GELU has an exact form and an approximate="tanh" one.'
        return text

    def _scale(self) -> str:
        if self.pair is None or not self.pair.fit.in_order:
            return ""
        old, new = self.pair.fit.old.probe, self.pair.fit.new.probe
        factor = float(old @ new) / (float(old @ old) or np.inf)
        rest = np.linalg.norm(new - factor * old) / (np.linalg.norm(new) or np.nan)
        if abs(factor - 1) > 1e-3 and rest < abs(factor - 1) / 100 and rest < 0.02:
            return f"Its value is {factor:.4g} times that in before."
        return ""

    def _fallback(self) -> str:
        parents = (self.pairing.pairs.get(parent) for parent in self.after.parents[self.op.index])
        inherited = max((pair.error.relative for pair in parents if pair), default=0.0)
        if self.pair and inherited > self.pair.error.relative / 100:
            return f"Error built up: its operands are off by up to {inherited:.3g}."
        if len(dtypes := [*dict.fromkeys(op.dtype for op in self._ends())]) > 1:
            return f"Its dtype is {dtypes[0]} in after and {dtypes[1]} in before."
        return "No weight or argument explains it: look for randomness or another kernel."


def _same_rows(old: Shape, new: Shape) -> bool:
    """Whether two shapes of one size are equal, but for leading axes that one has merged."""
    return old == new or (old[-1:] == new[-1:] and len(old) != len(new))


def _keeps_rows(op: OpRecord, operand: OpRecord) -> bool:
    merges = (
        op.func in ("view", "reshape", "flatten")
        and (op.shape or ())[-1:] == (operand.shape or ())[-1:]
    )
    return merges or op.returns_operand or op.kind == "output" or op.func == "contiguous"


def _same_setting(old: str, new: str) -> bool:
    if _NUMBER.fullmatch(old) and _NUMBER.fullmatch(new):
        return math.isclose(float(old), float(new), rel_tol=1e-9)
    # Where an argument is left out, its default is usually one of these.
    return old == new or {old, new} in ({_NOT_GIVEN, "0.0"}, {_NOT_GIVEN, "False"})


def _settings(op: OpRecord) -> dict[str, str]:
    """The arguments that are no tensors, with an axis counted from the end."""
    found = {}
    for arg in op.args:
        if arg.name not in _NO_EFFECT and (text := literal(arg)) not in (None, "None"):
            from_start = arg.name == "dim" and text.isdigit() and int(text) < len(op.shape or ())
            found[arg.name] = str(int(text) - len(op.shape or ())) if from_start else text
    return found


def _steps(graph: ValueGraph, roots: list[int]) -> str:
    """The functions with their numbers, such as `mul(0.5), tanh`."""
    steps = []
    for op in (
        graph.ops[root]
        for root in roots
        if graph.varies[root] or root == roots[-1] or graph.ops[root].func in ("triu", "tril")
    ):
        shown = [
            text if name.isdigit() else f"{name}={text}"
            for name, text in _settings(op).items()
            if _NUMBER.fullmatch(text) or name in ("approximate", "is_causal", "unbiased")
            if name != "dropout_p"
        ]
        numbers = ", ".join(re.sub(r"(\.\d{6})\d+", r"\1", text) for text in shown)
        steps.append(f"{op.func}({numbers})" if numbers else op.func)
    cut = ["…"] * (len(steps) > _STEPS_SHOWN)
    return ", ".join(cut + steps[-_STEPS_SHOWN:]) or "nothing"
