"""What people write about a graph: saved views, a walkthrough and discussions.

Notes lie beside the document and point into it through anchors; they never change it.
"""

# Generates TypeScript types.

from collections.abc import Callable, Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

Coordinate = Annotated[float, Meta(ge=-1e9, le=1e9)]
Zoom = Annotated[float, Meta(ge=1e-6, le=1e3)]
AnchorStatus = Literal["unchanged", "context changed", "target missing", "target ambiguous"]


class Original(Struct, frozen=True):
    """An anchor's target as it was in the architecture that the note was written about."""

    label: str
    context: tuple[str, ...]


class Anchor(Struct, frozen=True, omit_defaults=True):
    """An op, a module call, a parameter, or the edge from the op `source` into the op `key`.

    Only notes that were carried over from another architecture have `status` and `original`.
    """

    kind: Literal["op", "call", "param", "edge"]
    key: str
    source: str = ""
    status: AnchorStatus | None = None
    original: Original | None = None

    @property
    def label(self) -> str:
        return f"{self.source} → {self.key}" if self.kind == "edge" else self.key

    @property
    def lost(self) -> bool:
        """Whether its keys are those of an older graph, and must not be looked up in this one."""
        return self.status in ("target missing", "target ambiguous")


class Camera(Struct, frozen=True, omit_defaults=True):
    """The point of the graph at the centre of the screen, which holds on any screen size."""

    x: Coordinate
    y: Coordinate
    zoom: Zoom
    # The graph has changed since, so the point may no longer show what it did.
    outdated: bool = False


class View(Struct, frozen=True, omit_defaults=True):
    """A saved view, or one step of the walkthrough."""

    id: str
    title: str
    note: str
    camera: Camera
    selection: Anchor | None
    open: tuple[Anchor, ...]
    # Open folds and groups. They are ours and not the model's, so this is a hint and no anchor.
    unfolded: tuple[str, ...] = ()
    hide_plumbing: bool = False


class Message(Struct, frozen=True):
    """One message of a discussion. `author` is free text and `time` is ISO 8601."""

    author: str
    text: str
    time: str


class Thread(Struct, frozen=True):
    """A discussion about one node or edge."""

    id: str
    anchor: Anchor
    resolved: bool
    messages: Annotated[tuple[Message, ...], Meta(min_length=1)]


class Notes(Struct, frozen=True):
    """All notes on one graph; false when there are none. `opening` is the id of a view."""

    views: tuple[View, ...] = ()
    steps: tuple[View, ...] = ()
    threads: tuple[Thread, ...] = ()
    opening: str | None = None

    def __bool__(self) -> bool:
        return bool(self.views or self.steps or self.threads)

    def anchors(self) -> Iterator[Anchor]:
        for view in (*self.views, *self.steps):
            if view.selection:
                yield view.selection
            yield from view.open
        for thread in self.threads:
            yield thread.anchor

    def with_anchors(self, change: Callable[[Anchor], Anchor]) -> "Notes":
        def changed(view: View) -> View:
            selection = view.selection and change(view.selection)
            return replace(view, selection=selection, open=tuple(map(change, view.open)))

        return replace(
            self,
            views=tuple(map(changed, self.views)),
            steps=tuple(map(changed, self.steps)),
            threads=tuple(replace(it, anchor=change(it.anchor)) for it in self.threads),
        )
