"""What people write about a graph: saved views, a walkthrough and discussions.

Notes lie beside the document and point into it through anchors; they never change it. The limits
are part of the types, so that Python and the browser refuse the same things.
"""

from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct

MAX_VIEWS = 50
MAX_STEPS = 50
MAX_THREADS = 200
MAX_MESSAGES = 1_000
MAX_TEXT = 4_000
MAX_TITLE = 200

Id = Annotated[str, Meta(min_length=1, max_length=64)]
Title = Annotated[str, Meta(max_length=MAX_TITLE)]
Text = Annotated[str, Meta(max_length=MAX_TEXT)]
Coordinate = Annotated[float, Meta(ge=-1e9, le=1e9)]
Zoom = Annotated[float, Meta(ge=1e-6, le=1e3)]
AnchorStatus = Literal["unchanged", "context changed", "target missing", "target ambiguous"]


class Original(Struct, frozen=True):
    """An anchor's target as it was in the architecture that the note was written about."""

    label: str
    context: tuple[str, ...]


class Anchor(Struct, frozen=True, omit_defaults=True):
    """An op, a module call, or the edge from the op `source` into the op `index`.

    `index` is None when the target is missing or ambiguous. Only notes that were carried over from
    another architecture have `status` and `original`.
    """

    kind: Literal["op", "call", "edge"]
    index: int | None
    label: str
    source: int | None = None
    status: AnchorStatus | None = None
    original: Original | None = None


class Camera(Struct, frozen=True, omit_defaults=True):
    """The point of the graph at the centre of the screen, which holds on any screen size."""

    x: Coordinate
    y: Coordinate
    zoom: Zoom
    # The graph has changed since, so the point may no longer show what it did.
    outdated: bool = False


class View(Struct, frozen=True, omit_defaults=True):
    """A saved view, or one step of the walkthrough."""

    id: Id
    title: Title
    note: Text
    camera: Camera
    selection: Anchor | None
    open: tuple[Anchor, ...]


class Message(Struct, frozen=True):
    """One message of a discussion. `author` is free text and `time` is ISO 8601."""

    author: Title
    text: Text
    time: Title


class Thread(Struct, frozen=True):
    """A discussion about one node or edge."""

    id: Id
    anchor: Anchor
    resolved: bool
    messages: Annotated[tuple[Message, ...], Meta(min_length=1)]


class Notes(Struct, frozen=True):
    """All notes on one graph; false when there are none. `opening` is the id of a view."""

    views: Annotated[tuple[View, ...], Meta(max_length=MAX_VIEWS)] = ()
    steps: Annotated[tuple[View, ...], Meta(max_length=MAX_STEPS)] = ()
    threads: Annotated[tuple[Thread, ...], Meta(max_length=MAX_THREADS)] = ()
    opening: Id | None = None

    def __bool__(self) -> bool:
        return bool(self.views or self.steps or self.threads)

    def anchors(self) -> Iterator[Anchor]:
        for view in (*self.views, *self.steps):
            if view.selection:
                yield view.selection
            yield from view.open
        for thread in self.threads:
            yield thread.anchor
