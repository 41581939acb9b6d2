"""Fits a rule to a recorded op, and checks it against the numbers that torch computed.

A formula is shown only where it gives those numbers. So an option that a rule does not know of,
such as `alpha=` or `approximate=`, costs the formula and never the truth.
"""

import ast
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchlens_nb.analysis.replay import operand_value
from torchlens_nb.errors import ValueUnavailableError
from torchlens_nb.ops.table import canonical
from torchlens_nb.questions.explain.rules import (
    MAX_CHECKED_CELLS,
    DerivativeRule,
    evaluate,
    letters_of,
    rule_for,
)
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Arg, OpRecord

# What torch's modules pass for the options that the rules take at their defaults.
_NEUTRAL = frozenset({"1", "1.0", "20", "20.0", "True", "False", "'none'", "'mean'"})
_DEFAULTS = {"leaky_relu": Arg("negative_slope", text="0.01")}


@dataclass(frozen=True)
class Working:
    """The formulas of a local derivative and of its contribution, with their values."""

    local: str
    local_value: torch.Tensor
    chain: str
    value: torch.Tensor
    note: str


@dataclass(frozen=True)
class Match:
    rule: DerivativeRule
    # The arguments and the values behind the rule's letters.
    args: dict[str, Arg]
    values: dict[str, torch.Tensor]
    # For a reduction over some axes, the result's shape with those axes as ones.
    over_axes: torch.Size | None

    def work_out(self, arg: Arg, grad: torch.Tensor, known: torch.Tensor | None) -> Working | None:
        """The contribution to `arg`, unless it differs from the `known` one of autograd."""
        operand = next((at for at, each in enumerate(self.args.values()) if each is arg), None)
        if operand is None or operand >= len(self.rule.local) or arg.writes:
            return None
        local, chain = self.rule.local[operand], self.rule.chain_for(operand)
        shape = self.values["abc"[operand]].shape
        try:
            slope = evaluate(local, self.values)
            flow = evaluate(
                chain, {"g": _wide(grad).reshape(self.over_axes or grad.shape), "d": slope}
            )
            value = flow.expand(torch.broadcast_shapes(flow.shape, shape)).sum_to_size(shape)
        except RuntimeError:  # The rule does not cover these shapes.
            return None
        if known is not None and not _agree(value, known):
            return None
        note = "spread over the operand's cells" if flow.numel() < value.numel() else ""
        if flow.numel() > value.numel():
            chain, note = f"sum({chain})", "summed where the operand was broadcast"
        return Working(local, slope, chain, value if known is None else known, note)


def match_rule(recording: Recording, op: OpRecord) -> Match | None:
    # Shapes that a rule does not cover, and arguments that are no numbers, make these errors.
    with suppress(ValueUnavailableError, RuntimeError, ValueError, TypeError, SyntaxError):
        return _match(recording, op)
    return None


def _agree(formula: torch.Tensor, recorded: torch.Tensor) -> bool:
    """Whether they differ by no more than the rounding of the recorded dtype."""
    slack = torch.finfo(recorded.dtype).eps ** 0.5 if recorded.is_floating_point() else 0.0
    wide = _wide(recorded)
    scale = float(wide.nan_to_num(0, 0, 0).abs().max()) if wide.numel() else 0.0
    close = torch.isclose(formula, wide, slack, slack * scale + slack**2, equal_nan=True)
    return formula.shape == wide.shape and bool(close.all())


def _match(recording: Recording, op: OpRecord) -> Match | None:
    rule = rule_for(op.func, [])
    if rule is None or op.intervention or op.shape is None:
        return None
    given = {arg.name: arg for arg in op.args if arg.text != "None"}
    positional = [arg for name, arg in given.items() if name.isdigit()]
    named = [given[name] for name in rule.keywords if name in given]
    operands = [*positional, *named, *([_DEFAULTS[op.func]] if op.func in _DEFAULTS else [])]
    count = len(set("abc") & letters_of(rule.primal))
    args = dict(zip("abc", operands[:count], strict=False))
    options = (arg for arg in given.values() if arg not in args.values())
    # The axis of a softmax is settled by the check of its result.
    if canonical(op.func) not in ("sum", "mean", "softmax") and any(
        arg.text not in _NEUTRAL for arg in options
    ):
        return None
    values = {letter: _wide(_value(recording, arg)) for letter, arg in args.items()}
    rule = rule_for(op.func, [value.dim() for value in values.values()]) or rule
    if op.func == "linear" and "c" not in args:
        rule = replace(rule, primal=rule.primal.removesuffix(" + c"))
    elif len(args) < count:
        return None
    result = recording.slot("op", op.index).get()
    cells = max(math.prod(op.shape), 1)
    values |= {"y": _wide(result), "n": _scalar(values["a"].numel() / cells)}
    over_axes = None
    if op.func in ("sum", "mean") and (axes := _axes(op)):
        reduced = getattr(values["a"], op.func)(axes, keepdim=True)
        over_axes, expected = reduced.shape, reduced.reshape(op.shape)
    else:
        expected = evaluate(rule.primal, values)
    return Match(rule, args, values, over_axes) if _agree(expected, result) else None


def _axes(op: OpRecord) -> list[int]:
    found = (arg.text for arg in op.args if arg.name.partition("[")[0] in ("1", "dim", "axis"))
    parsed: list[Any] = [ast.literal_eval(text or "") for text in found if text != "None"]
    return [
        axis for each in parsed for axis in (each if isinstance(each, tuple | list) else [each])
    ]


def _value(recording: Recording, arg: Arg) -> torch.Tensor:
    if arg.is_tensor:
        return operand_value(recording, arg)
    return _scalar(float(arg.text or ""))


def _scalar(number: float) -> torch.Tensor:
    return torch.tensor(number, dtype=torch.float64, device="cpu")


def _wide(value: torch.Tensor) -> torch.Tensor:
    if value.numel() > MAX_CHECKED_CELLS or value.is_complex():
        raise ValueError("no rule is checked for this tensor")
    return value.detach().cpu().double()
