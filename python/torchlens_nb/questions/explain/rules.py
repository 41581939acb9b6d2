"""The formulas that `explain` shows, as Python expressions.

The same text is typeset and evaluated, so what is shown is what was checked. The operands are `a`,
`b` and `c`; `y` is the result, `g` its adjoint, `d` the local derivative, and `n` the number of
cells that went into each cell of `y`.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from torchlens_nb.ops.table import canonical

# Rules are checked cell by cell in float64, which is not worth it for a tensor past this size.
MAX_CHECKED_CELLS = 1 << 22


@dataclass(frozen=True)
class DerivativeRule:
    primal: str
    # The local derivative for each operand.
    local: tuple[str, ...]
    # The contribution to each operand, where it is not `g * d`.
    chain: tuple[str, ...] = ()
    # Keywords that name the operands, in order.
    keywords: tuple[str, ...] = ("input", "other")

    def chain_for(self, operand: int) -> str:
        return self.chain[operand] if operand < len(self.chain) else "g * d"


def _unary(name: str, derivative: str) -> tuple[str, DerivativeRule]:
    return name, DerivativeRule(f"{name}(a)", (derivative,))


_LINEAR = ("input", "weight", "bias")
# A key may carry the number of dimensions of the first two operands.
RULES: dict[str, DerivativeRule] = {
    "add": DerivativeRule("a + b", ("1", "1")),
    "sub": DerivativeRule("a - b", ("1", "-1")),
    "rsub": DerivativeRule("b - a", ("-1", "1")),
    "mul": DerivativeRule("a * b", ("b", "a")),
    "div": DerivativeRule("a / b", ("1 / b", "-a / b ** 2")),
    "neg": DerivativeRule("-a", ("-1",)),
    "reciprocal": DerivativeRule("1 / a", ("-1 / a ** 2",)),
    "pow": DerivativeRule(
        "a ** b", ("b * a ** (b - 1)", "y * log(a)"), keywords=("input", "exponent")
    ),
    "square": DerivativeRule("a ** 2", ("2 * a",)),
    "rsqrt": DerivativeRule("1 / sqrt(a)", ("-y ** 3 / 2",)),
    "expm1": DerivativeRule("exp(a) - 1", ("exp(a)",)),
    "log1p": DerivativeRule("log(1 + a)", ("1 / (1 + a)",)),
    "relu": DerivativeRule("relu(a)", ("step(a)",)),
    "leaky_relu": DerivativeRule(
        "relu(a) - b * relu(-a)", ("b + (1 - b) * step(a)",), keywords=("input", "negative_slope")
    ),
    "gelu": DerivativeRule("a * cdf(a)", ("cdf(a) + a * pdf(a)",)),
    "silu": DerivativeRule("a * sigmoid(a)", ("sigmoid(a) * (1 + a * (1 - sigmoid(a)))",)),
    "softplus": DerivativeRule("log(1 + exp(a))", ("sigmoid(a)",)),
    "where": DerivativeRule(
        "where(a, b, c)", ("0", "a", "1 - a"), keywords=("condition", "input", "other")
    ),
    "softmax": DerivativeRule("softmax(a)", ("diag(y) - outer(y, y)",), ("g @ d",)),
    "mse_loss": DerivativeRule(
        "mean((a - b) ** 2)", ("2 * (a - b) / n", "2 * (b - a) / n"), keywords=("input", "target")
    ),
    "matmul": DerivativeRule("a @ b", ("T(b)", "T(a)"), ("g @ d", "d @ g")),
    "matmul 1 1": DerivativeRule("a @ b", ("b", "a")),
    "matmul 2 1": DerivativeRule("a @ b", ("b", "T(a)"), ("outer(g, d)", "d @ g")),
    "matmul 1 2": DerivativeRule("a @ b", ("b", "a"), ("d @ g", "outer(d, g)")),
    "addmm": DerivativeRule("a + b @ c", ("1", "T(c)", "T(b)"), ("g * d", "g @ d", "d @ g")),
    "linear": DerivativeRule("a @ T(b) + c", ("b", "a", "1"), ("g @ d", "T(g) @ d"), _LINEAR),
    "linear 1 2": DerivativeRule(
        "b @ a + c", ("T(b)", "a", "1"), ("d @ g", "outer(g, d)"), _LINEAR
    ),
    **dict(
        [
            _unary("exp", "y"),
            _unary("log", "1 / a"),
            _unary("log2", "1 / (a * log(2))"),
            _unary("log10", "1 / (a * log(10))"),
            _unary("sqrt", "1 / (2 * y)"),
            _unary("abs", "sign(a)"),
            _unary("sin", "cos(a)"),
            _unary("cos", "-sin(a)"),
            _unary("tan", "1 + y ** 2"),
            _unary("asin", "1 / sqrt(1 - a ** 2)"),
            _unary("acos", "-1 / sqrt(1 - a ** 2)"),
            _unary("atan", "1 / (1 + a ** 2)"),
            _unary("sinh", "cosh(a)"),
            _unary("cosh", "sinh(a)"),
            _unary("tanh", "1 - y ** 2"),
            _unary("sigmoid", "y * (1 - y)"),
            _unary("elu", "1 + y * (1 - step(a))"),
            _unary("sum", "1"),
            _unary("mean", "1 / n"),
        ]
    ),
}
# What a reader may not know by name.
GLOSSARY = {
    "step": "1 where its argument is positive, 0 elsewhere",
    "cdf": "the standard normal distribution function",
    "pdf": "the standard normal density",
}


def _diag(row: torch.Tensor) -> torch.Tensor:
    if row.numel() ** 2 > MAX_CHECKED_CELLS:
        raise RuntimeError("the Jacobian is too large to write out")
    return row.flatten().diag()


_FUNCTIONS: dict[str, Any] = {
    "T": lambda a: a.mT,
    "step": lambda a: (a > 0).to(a.dtype),
    "cdf": torch.special.ndtr,
    "pdf": lambda a: torch.exp(-(a**2) / 2) / math.sqrt(2 * math.pi),
    "softmax": lambda a: a.softmax(-1),
    "where": lambda a, b, c: torch.where(a != 0, b, c),
    "diag": _diag,
    "outer": lambda a, b: torch.outer(a.flatten(), b.flatten()),
    "elu": torch.nn.functional.elu,
}


def rule_for(func: str, dims: list[int]) -> DerivativeRule | None:
    name = canonical(func)
    return RULES.get(" ".join([name, *map(str, dims[:2])]), RULES.get(name))


def letters_of(formula: str) -> set[str]:
    return set(re.findall(r"\b[a-z]\b", formula))


def evaluate(formula: str, values: Mapping[str, Any]) -> torch.Tensor:
    """The value of one of the formulas above. No text from a user or a file comes here."""
    code = compile(formula, "<rule>", "eval")

    def function(name: str) -> Any:
        found = _FUNCTIONS.get(name) or getattr(torch, name)
        return lambda *args: found(*map(_wide, args))

    names = {name: values[name] if name in values else function(name) for name in code.co_names}
    return _wide(eval(code, {"__builtins__": {}}, names))


def _wide(value: Any) -> torch.Tensor:
    return torch.as_tensor(value, dtype=torch.float64, device="cpu")
