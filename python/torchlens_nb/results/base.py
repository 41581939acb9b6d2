"""What all results and handles share: how they are shown, and when two are the same.

A handle points at its trace and the trace never points back, so there are no reference cycles
and dropping the last of them frees the tensors at once.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchlens_nb.cards.blocks import Card, Sheet, render
from torchlens_nb.cards.expressions import Keys
from torchlens_nb.errors import UsageError
from torchlens_nb.export.facts import FACTS_SCHEMA, as_json
from torchlens_nb.export.options import ReportRequest
from torchlens_nb.records.recording import Recording

if TYPE_CHECKING:
    from torchlens_nb.results.trace import Trace

# Gives the user's own name for a trace. The extension sets it while it is loaded.
root_resolver: Callable[[object], str | None] | None = None
# Gives the explorer's keywords from `%config TorchLens`, likewise.
explorer_settings: Callable[[], dict[str, Any]] = dict


def is_interactive() -> bool:
    """Whether a notebook or the extension is running, where keys are of use."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return root_resolver is not None or hasattr(shell, "kernel")


def root_name(trace: object) -> str | None:
    """The variable that holds this trace, when the extension is loaded and there is one."""
    return None if root_resolver is None else root_resolver(trace)


def keys_of(trace: "Trace", root: str | None = None) -> Keys:
    if root_resolver is None:
        why = "%load_ext torchlens_nb or card(root=...) makes them expressions"
    elif trace.outcome == "failed":
        why = "no variable holds this trace; it is the error's .partial_log"
    else:
        why = "no variable holds this trace"
    return Keys(trace.recording, root or root_name(trace), why)


class Shown(ABC):
    """Something with a card. `str()` is the same card as text."""

    def __init_subclass__(cls) -> None:
        # IPython prefers a class's own __repr__ to an inherited _repr_pretty_.
        setattr(cls, "_repr_pretty_", cls._repr_pretty_)  # noqa: B010

    @abstractmethod
    def _sheet(self, root: str | None) -> Sheet: ...

    def card(self, root: str | None = None) -> Card:
        """The card, with keys written after `root`, such as `runs[0]`. It never raises."""
        return render(lambda: self._sheet(root))

    def __str__(self) -> str:
        return self.card().text

    def _repr_html_(self) -> str:
        return str(self.card())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        # Inside a list or a dict, one line each is enough.
        printer.text(repr(self) if len(printer.stack) > 1 else str(self))


class Result(Shown):
    """What a question answers with.

    `tl.export.html`, `tl.testing` and the command line know a result only by these names, so a
    new question needs no change in them. A subclass writes the abstract ones and `_sheet`.
    """

    @property
    @abstractmethod
    def notices(self) -> tuple[str, ...]:
        """What the reader must know to trust it, as sentences that quote no value or message."""

    @property
    @abstractmethod
    def ok(self) -> bool | None:
        """Whether nothing went wrong. None when that could not be checked."""

    @property
    def passed(self) -> bool:
        """What `--check` and `tl.testing` ask: it is `ok`, and has no finding."""
        return self.ok is True

    @property
    def crashed(self) -> bool:
        """Whether an exception ended the user's code."""
        return False

    @abstractmethod
    def _facts(self) -> dict[str, Any]:
        """Its own keys of `to_dict`. Records, arrays and floats that are not finite may be used."""

    @abstractmethod
    def to_pandas(self) -> Any: ...

    def to_dict(self) -> dict[str, Any]:
        """The result in types that JSON can hold. A float that is not finite becomes its name."""
        common = {"schema": FACTS_SCHEMA, "kind": type(self).__name__.lower()}
        verdict = {"ok": self.ok, "passed": self.passed, "notices": self.notices}
        facts: dict[str, Any] = as_json(common | verdict | self._facts())
        return facts

    def as_text(self, *, gaps: bool = True) -> str:
        """For a terminal or a failed assertion. `gaps` adds what was not checked."""
        return str(self)

    def for_sharing(self, share_safe: bool = False) -> "Result":
        """The copy that text for other people is made from. With `share_safe`, it has no values."""
        if share_safe:
            kind = type(self).__name__.lower()
            raise UsageError(f"share_safe would leave nothing of a {kind}, which is made of values")
        return self

    def write_html(self, path: str | PathLike[str], request: ReportRequest) -> Path:
        """Use `tl.export.html`. Unless a subclass has more to show, the page is the card."""
        from torchlens_nb.export.page import write_card_page

        return write_card_page(self.for_sharing(request.options.share_safe).card(), path)


class Handle(Shown):
    """One record of a trace."""

    def __init__(self, trace: "Trace", identity: Hashable) -> None:
        self.trace = trace
        self._identity = (type(self), trace.recording, identity)

    @property
    def recording(self) -> Recording:
        return self.trace.recording

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)
