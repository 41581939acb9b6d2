"""Typesets formulas and numbers as runs of text, each tagged with what it means."""

import ast
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal, NamedTuple

import torch

from torchlens_nb.tensors.facts import stored_numbers

Notation = Literal["mathbook", "code"]
Role = Literal["primal", "adjoint", "contribution", "local", "constant"]

# How tightly an expression binds; a looser one gets brackets.
COMPARISON, SUM, PRODUCT, SIGN, POWER, ATOM = range(6)
# A tensor with more cells, or with a longer axis, is shown by shape and norm.
MAX_CELLS, MAX_SIZE = 32, 8

_OPERATORS: dict[type[ast.operator], tuple[int, str, str]] = {
    ast.Add: (SUM, " + ", " + "),
    ast.Sub: (SUM, " − ", " - "),
    ast.Mult: (PRODUCT, " · ", " * "),
    ast.Div: (PRODUCT, " / ", " / "),
    ast.MatMult: (PRODUCT, " × ", " @ "),
    ast.Pow: (POWER, "^", " ** "),
}
_MATHBOOK_NAMES = {"log": "ln", "sqrt": "√", "sum": "Σ", "sigmoid": "σ", "cdf": "Φ", "pdf": "φ"}  # noqa: RUF001
_SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")
_SUBSCRIPTS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")


class TextRun(NamedTuple):
    text: str
    role: Role | None = None
    raised: bool = False
    # The cells of a matrix, which HTML lays out as a grid in place of the text.
    rows: tuple[tuple[str, ...], ...] = ()


class Phrase(NamedTuple):
    runs: tuple[TextRun, ...]
    binding: int = ATOM

    def __str__(self) -> str:
        text = ""
        for raised, runs in groupby(self.runs, key=lambda run: run.raised):
            part = "".join(run.text for run in runs)
            text += part if not raised else f"^({part})" if " " in part else f"^{part}"
        return text


def atom(text: str, role: Role | None = None) -> Phrase:
    return Phrase((TextRun(text, role),), SUM if text.startswith(("-", "−")) else ATOM)


def join(*parts: Phrase | str, binding: int = ATOM) -> Phrase:
    runs = (part.runs if isinstance(part, Phrase) else (TextRun(part),) for part in parts)
    return Phrase(tuple(run for some in runs for run in some), binding)


def call(name: str, arguments: list[Phrase]) -> Phrase:
    return join(f"{name}(", _listed(arguments), ")")


def subscript(tensor: Phrase, indices: list[Phrase]) -> Phrase:
    return join(_bracket(tensor, ATOM), "[", _listed(indices), "]")


def _listed(phrases: list[Phrase]) -> Phrase:
    return join(*[part for each in phrases for part in (", ", each)][1:])


def _bracket(phrase: Phrase, least: int) -> Phrase:
    return phrase if phrase.binding >= least else join("(", phrase, ")")


def _norm(value: torch.Tensor) -> float:
    """The cells are scaled to at most 1 first, so that their squares stay in range."""
    cells = stored_numbers(value)
    cells = cells.abs() if cells.is_complex() else cells
    cells = cells if cells.dtype == torch.float64 else cells.float()
    largest = float(cells.abs().max()) if cells.numel() else 0.0
    if not 0 < largest < math.inf:
        return largest
    # The reciprocal of a tiny number overflows, so a kernel must not be handed a Python divisor.
    return largest * math.sqrt((cells / cells.new_tensor([largest])).square_().sum())


@dataclass(frozen=True)
class Writer:
    notation: Notation
    number_format: str

    @property
    def book(self) -> bool:
        return self.notation == "mathbook"

    def numbered(self, letter: str, number: int) -> str:
        return letter + (str(number).translate(_SUBSCRIPTS) if self.book else str(number))

    def operand(self, position: int) -> str:
        """Tells apart two uses of a value by one op."""
        return f"⁽{str(position).translate(_SUPERSCRIPTS)}⁾" if self.book else f"_{position}"

    def adjoint(self, name: str) -> str:
        if not self.book:
            return f"grad_{name}"
        stem = name.rstrip("₀₁₂₃₄₅₆₇₈₉")
        return f"{stem}\N{COMBINING MACRON}{name[len(stem) :]}" if len(stem) == 1 else f"∇{name}"

    def local(self, result: str, operand: str) -> str:
        return f"∂{result}/∂{operand}" if self.book else f"d{result}_d{operand}"

    def contribution(self, operand: str, result: str) -> str:
        return self.adjoint(operand) + (f"←{result}" if self.book else f"_from_{result}")

    def function(self, name: str) -> str:
        return _MATHBOOK_NAMES.get(name, name) if self.book else name

    def value(self, value: torch.Tensor | None, role: Role) -> Phrase:
        if value is None or value.is_meta:
            return atom("⟨not saved⟩", role)
        if value.numel() <= MAX_CELLS and max(value.shape, default=0) <= MAX_SIZE:
            cells = value.to_dense().tolist()
            if value.dim() != 2 or value.numel() < 2:
                return atom(self._cells(cells), role)
            rows = tuple(tuple(map(self._cells, row)) for row in cells)
            return Phrase((TextRun(self._cells(cells), role, rows=rows),))
        shape = "×".join(map(str, value.shape))
        return atom(f"⟨{shape}, norm {self._cells(_norm(value))}⟩", role)

    def constant(self, value: float) -> Phrase:
        return atom(replace(self, number_format="g")._cells(value), "constant")

    def comparison(self, left: Phrase, sign: str, right: Phrase) -> Phrase:
        return join(_bracket(left, SUM), f" {sign} ", _bracket(right, SUM), binding=COMPARISON)

    def formula(self, text: str, names: Mapping[str, Phrase]) -> Phrase:
        return self._node(ast.parse(text, mode="eval").body, names)

    def _cells(self, cells: Any) -> str:
        if isinstance(cells, list):
            return f"[{', '.join(map(self._cells, cells))}]"
        if not isinstance(cells, float):
            text = str(cells)
        elif math.isfinite(cells):
            text = format(cells + 0.0, self.number_format)  # Adding 0 turns -0 into 0.
        else:
            text = str(cells).replace("nan", "NaN").replace("inf", "∞" if self.book else "inf")
        return "−" + text[1:] if self.book and text.startswith("-") else text

    def _node(self, node: ast.expr, names: Mapping[str, Phrase]) -> Phrase:
        match node:
            case ast.Name(name):
                return names[name]
            case ast.UnaryOp(ast.USub(), operand):
                inner = _bracket(self._node(operand, names), POWER)
                return join("−" if self.book else "-", inner, binding=SIGN)
            case ast.BinOp(left, operator, right):
                return self._binary(self._node(left, names), operator, self._node(right, names))
            case ast.Call(ast.Name("T"), [operand]):
                inner = _bracket(self._node(operand, names), ATOM)
                mark = TextRun("T", raised=True) if self.book else TextRun(".mT")
                return Phrase((*inner.runs, mark), POWER if self.book else ATOM)
            case ast.Call(ast.Name(name), arguments):
                return call(self.function(name), [self._node(each, names) for each in arguments])
        return atom(ast.unparse(node))

    def _binary(self, left: Phrase, operator: ast.operator, right: Phrase) -> Phrase:
        binding, book, code = _OPERATORS[type(operator)]
        left = _bracket(left, ATOM if binding == POWER else binding)
        if binding == POWER and self.book and not any(run.raised for run in right.runs):
            return Phrase((*left.runs, *(r._replace(raised=True) for r in right.runs)), POWER)
        signed = right.runs[0].text.startswith(("-", "−"))
        right = _bracket(right, ATOM if signed or binding == POWER else binding + 1)
        return join(left, book if self.book else code, right, binding=binding)
