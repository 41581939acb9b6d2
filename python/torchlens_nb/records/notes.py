"""What people write about a graph: saved views, a walkthrough and discussions.

Notes lie beside the document and point into it through anchors; they never change it.
"""

# Generates TypeScript types.

from collections.abc import Callable, Iterator
from typing import Annotated, Literal, NamedTuple, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

Coordinate = Annotated[float, Meta(ge=-1e9, le=1e9)]
Zoom = Annotated[float, Meta(ge=1e-6, le=1e3)]
AnchorStatus = Literal["unchanged", "context changed", "target missing", "target ambiguous"]


class Original(Struct, frozen=True, omit_defaults=True):
    """An anchor's target as it was in the architecture that the note was written about."""

    label: str
    # The first lines about it, and a checksum of them all.
    context: tuple[str, ...]
    checksum: int | None = None
    # The lines that have gone or come since.
    changes: tuple[str, ...] = ()
    # While the anchor is lost: descriptions of its last target, by which it is found again.
    last_seen: tuple[str, ...] = ()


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


class Writing(NamedTuple):
    """One piece of text in the note whose id is `note`."""

    note: str
    heading: str
    text: str


class Notes(Struct, frozen=True, dict=True):
    """All notes on one graph; false when there are none. `opening` is the id of a view."""

    views: tuple[View, ...] = ()
    steps: tuple[View, ...] = ()
    threads: tuple[Thread, ...] = ()
    opening: str | None = None

    def __bool__(self) -> bool:
        return bool(self.views or self.steps or self.threads)

    @property
    def count(self) -> int:
        return len(self.views) + len(self.steps) + len(self.threads)

    def writings(self) -> set[Writing]:
        """Everything that people typed, whatever it is anchored to."""
        views = (*self.views, *self.steps)
        return {Writing(view.id, view.title, view.note) for view in views} | {
            Writing(thread.id, f"{message.author} {message.time}", message.text)
            for thread in self.threads
            for message in thread.messages
        }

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


N = TypeVar("N", bound=View | Thread)


def merged(current: Notes, base: Notes, edited: Notes) -> Notes:
    """`current` with the edit from `base` to `edited`. What others wrote since `base` stays."""
    views = _merged_list(current.views, base.views, edited.views)
    opening = current.opening if edited.opening == base.opening else edited.opening
    return Notes(
        views,
        _merged_list(current.steps, base.steps, edited.steps),
        _merged_list(current.threads, base.threads, edited.threads),
        opening if any(view.id == opening for view in views) else None,
    )


def _merged_list(
    current: tuple[N, ...], base: tuple[N, ...], edited: tuple[N, ...]
) -> tuple[N, ...]:
    if edited == base:
        return current
    now, was, mine = ({note.id: note for note in notes} for notes in (current, base, edited))
    kept: list[N] = []
    for key in {**mine, **now}:
        if mine.get(key) == was.get(key):
            note = now.get(key)
        elif key not in mine:
            # A deletion gives way to what was written in the note meanwhile.
            note = None if now[key] == was[key] else now[key]
        else:
            note = _with_replies(mine[key], now.get(key))
        if note:
            kept.append(note)
    return tuple(kept)


def _with_replies(note: N, other: View | Thread | None) -> N:
    if not (isinstance(note, Thread) and isinstance(other, Thread)):
        return note
    added = [message for message in note.messages if message not in other.messages]
    return replace(note, messages=(*other.messages, *added))
