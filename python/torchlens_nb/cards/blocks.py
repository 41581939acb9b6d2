"""The few shapes that cards are made of, each written once as HTML and once as text.

A card is described as a `Sheet` and never as markup, so its HTML and its text cannot disagree,
and every string is escaped in one place. The HTML keeps its meaning with all styles removed.
"""

import re
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from html import escape
from pathlib import Path
from typing import Literal, NamedTuple, Self

Tone = Literal["plain", "good", "warn", "bad"]
TEXT_WIDTH = 80


class Span(NamedTuple):
    """Styled text. A "key" is copied by a click, so it must evaluate to a record."""

    text: str
    style: Tone | Literal["muted", "note", "mono", "key"]


# A list is its parts one after another.
Text = str | Span | list["Text"]


@dataclass(frozen=True)
class Line:
    text: Text


@dataclass(frozen=True)
class Rows:
    """Named values. As text each takes one line, unless they `wrap`."""

    rows: Sequence[tuple[str, Text]]
    wrap: bool = False


@dataclass(frozen=True)
class Table:
    """The columns from `numbers_from` on are aligned to the right."""

    header: Sequence[str]
    rows: Sequence[Sequence[Text]]
    numbers_from: int = 99


@dataclass(frozen=True)
class Fold:
    """A section that can be closed. What it leaves out belongs in its title, which stays."""

    title: Text
    blocks: Sequence["Block"]
    open: bool = False


@dataclass(frozen=True)
class Picture:
    """An image as a `data:` URI. Text has neither it nor its caption."""

    uri: str
    caption: str


class Figure(ABC):
    """A block of another shape, which writes both of its forms and escapes its own text."""

    @abstractmethod
    def html(self) -> str: ...

    @abstractmethod
    def lines(self) -> list[str]: ...


Block = Line | Rows | Table | Fold | Picture | Figure


@dataclass(frozen=True)
class Sheet:
    heading: str
    blocks: Sequence[Block]
    tone: Tone = "plain"


class Card(str):
    """A card's HTML. A notebook draws it, and a terminal prints its `text`."""

    text: str

    def __new__(cls, html: str, text: str = "") -> Self:
        card = super().__new__(cls, html)
        card.text = text
        return card

    def _repr_html_(self) -> str:
        return str(self)

    def __repr__(self) -> str:
        return self.text


def render(describe: Callable[[], Sheet], *, runs_scripts: bool = True) -> Card:
    """The card of `describe()`. It never raises: an error becomes a card of one line."""
    try:
        sheet = describe()
        heading = clip(sheet.heading, 500)
        body = _tag("div", f"heading {sheet.tone}", f"<b>{escape(heading, quote=False)}</b>")
        body += "".join(map(_html, sheet.blocks))
        # The classes keep MathJax away from dollar signs in names and messages.
        attributes = ' class="torchlens-card tex2jax_ignore mathjax_ignore"'
        if runs_scripts and "<code" in body:
            attributes += f' onclick="{_onclick()}"'
        lines = [f"  {line}".rstrip() for block in sheet.blocks for line in _lines(block)]
        html = _tag("div", f"card edge-{sheet.tone}", body, attributes)
        return Card(html, "\n".join([heading, *lines]))
    except Exception as error:
        line = f"card unavailable: {clip(str(error) or type(error).__name__, 300)}"
        return Card(f"<div>{escape(line, quote=False)}</div>", line)


def clip(text: str, width: int) -> str:
    """Someone else's text as one printable line of at most `width` characters."""
    line = text if len(text) <= width else text[: width - 1] + "…"
    if line.isprintable():
        return line
    return "".join(c if c.isprintable() else " " if c.isspace() else "\ufffd" for c in line)


def joined(parts: Iterable[Text], separator: str = " · ") -> list[Text]:
    """The parts that are not empty, with the separator between them."""
    return [piece for part in parts if part for piece in (separator, part)][1:]


def plain(text: Text) -> str:
    if isinstance(text, list):
        return "".join(map(plain, text))
    return text.text if isinstance(text, Span) else text


def _lines(block: Block) -> list[str]:
    match block:
        case Line(text):
            return [plain(text)]
        case Figure():
            return block.lines()
        case Picture():
            return []
        case Fold(title, blocks):
            return [plain(title), *(f"  {line}" for inner in blocks for line in _lines(inner))]
        case Rows(rows, wrap):
            width = max((len(name) for name, _ in rows), default=0)
            return [
                f"{'' if number else name:{width}}  {line}"
                for name, value in rows
                for number, line in enumerate(_wrapped(plain(value)) if wrap else [plain(value)])
            ]
        case Table(header, body, numbers_from):
            grid = [[plain(cell).replace("\xa0", " ") for cell in row] for row in (header, *body)]
            widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
            forms = [f"{'<' if i < numbers_from else '>'}{size}" for i, size in enumerate(widths)]
            return ["  ".join(map(format, row, forms)) for row in grid]


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, TEXT_WIDTH, break_long_words=False, break_on_hyphens=False)


def _html(block: Block) -> str:
    match block:
        case Line(text):
            return _tag("div", "", inline(text))
        case Figure():
            return block.html()
        case Picture(uri, caption):
            image = f'<img src="{escape(uri)}" alt="{escape(caption)}"{_style("picture")}>'
            return _tag("div", "", image) + _html(Line(Span(caption, "muted")))
        case Fold(title, blocks, is_open):
            inside = _tag("summary", "fold", inline(title)) + "".join(map(_html, blocks))
            return _tag("details", "", inside, " open" * is_open)
        case Rows(rows):
            pairs = (
                _tag("th", "name", inline(n)) + _tag("td", "value", inline(v)) for n, v in rows
            )
            return _table("table", "".join(_tag("tr", "row", pair) for pair in pairs))
        case Table(header, body, numbers_from):
            sides = ["left" if i < numbers_from else "right" for i in range(len(header))]

            def cells(tag: str, styles: list[str], row: Sequence[Text]) -> str:
                return "".join(_tag(tag, s, inline(c)) for s, c in zip(styles, row, strict=True))

            lines = [_tag("tr", "row muted", cells("th", [f"{s} over-{s}" for s in sides], header))]
            sides[1:numbers_from] = ["left gives-way" for _ in sides[1:numbers_from]]
            lines += [_tag("tr", "row ruled", cells("td", sides, row)) for row in body]
            return _table("table wide", "".join(lines))


def _table(classes: str, rows: str) -> str:
    """In a narrow window the table scrolls within the card."""
    return _tag("div", "scrolls", _tag("table", classes, rows))


def inline(text: Text) -> str:
    if isinstance(text, list):
        return "".join(map(inline, text))
    safe = escape(plain(text), quote=False)
    if not isinstance(text, Span) or text.style == "plain":
        return safe
    tag = {"key": "code", "mono": "samp"}.get(text.style, "span")
    return f"<{tag}{_style(text.style)}>{safe}</{tag}>"


def _tag(name: str, classes: str, inside: str, attributes: str = "") -> str:
    # The newline keeps neighbouring cells apart for readers that only drop the tags.
    return f"<{name}{attributes}{_style(classes)}>{inside}</{name}>\n"


@cache
def _style(classes: str) -> str:
    rules = dict(re.findall(r"^\.([\w-]+) \{([^}]*)\}", _asset("card.css"), re.MULTILINE))
    declarations = ";".join(
        rules[name].strip("; \n") for name in classes.split() if name != "plain"
    )
    compact = re.sub(r"([:;,])\s+", r"\1", declarations)
    return f' style="{compact}"' if compact else ""


@cache
def _onclick() -> str:
    return escape(" ".join(re.sub(r"//.*", "", _asset("copy.js")).split()))


@cache
def _asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")
