"""The explorer as a widget: a little synced state, and replies to the browser's requests.

A message is `{id, request: {type, ...}}`, and its reply `{id, result}` with binary buffers, or
`{id, error}`. The first word of the type picks the handler. Several may travel as a batch.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import anywidget
import msgspec
import traitlets
from IPython.display import display

from torchlens_nb.analysis.keys import resolve
from torchlens_nb.cards.reminder import new_reminder, reminder_html
from torchlens_nb.errors import TorchLensError, UsageError, ValueUnavailableError
from torchlens_nb.explorer import gradient_requests, graph_requests, notes_sync
from torchlens_nb.explorer.array_requests import ArrayRequests
from torchlens_nb.explorer.batches import HEADER_BYTES, Reply, packed, size_of
from torchlens_nb.explorer.following import Follower
from torchlens_nb.explorer.names import expression_for, name_of, unused_name, user_namespace
from torchlens_nb.explorer.previews import overview_with_previews
from torchlens_nb.graph import places
from torchlens_nb.graph.overview import overview_of
from torchlens_nb.graph.schema import Place
from torchlens_nb.records.recording import Recording

Handler = Callable[[Recording, dict[str, Any]], tuple[object, Sequence[bytes]]]

MAX_MESSAGE_BYTES = 1 << 20
# Adding up more ops than this would keep the first picture waiting, so their totals follow it.
TOTALS_AT_ONCE = 20_000


class Explorer(anywidget.AnyWidget):
    """The graph and the tensors of one trace.

    `selected` is the label, module key or parameter address of the selection, or "". Set it to
    reveal something, and `observe` it to follow the user's clicks.

    `subject` is the trace, comparison or array that copied expressions start from.
    """

    _esm = Path(__file__).parent / "static" / "widget.js"

    selected = traitlets.Unicode("").tag(sync=True)
    height = traitlets.Int(620, min=120).tag(sync=True)
    # The variable that holds the subject now.
    root = traitlets.Unicode(None, allow_none=True).tag(sync=True)
    # Whether the trace, which was held weakly, is gone.
    freed = traitlets.Bool(False).tag(sync=True)
    # The name of a bare tensor, which is shown without a graph.
    tensor = traitlets.Unicode("").tag(sync=True)
    # The first picture, sent along so that it needs no answer from a kernel that may be busy.
    opening = traitlets.Dict().tag(sync=True)
    notes = traitlets.Dict().tag(sync=True)
    # Counts the cells after which a tensor on screen had changed.
    writes = traitlets.Int(0).tag(sync=True)
    # The CSS class of the line that stands in for this widget in a saved notebook.
    reminder = traitlets.Unicode().tag(sync=True)
    # How many notes an earlier trace could give this one, and the last file that they went to.
    notes_offered = traitlets.Int(0).tag(sync=True)
    notes_saved = traitlets.Dict().tag(sync=True)

    def __init__(
        self,
        recording: Recording,
        *,
        subject: object = None,
        weak: bool = False,
        max_message_bytes: int = MAX_MESSAGE_BYTES,
        tokens: Iterable[object] | None = None,
        selected: str | None = None,
        **traits: Any,
    ) -> None:
        self._recording: Callable[[], Recording | None] = (
            weakref.ref(recording) if weak else lambda: recording
        )
        self._subject: Callable[[], object] | None = None
        if subject is not None:
            self._subject = weakref.ref(subject) if weak else lambda: subject
        self.max_message_bytes = min(max_message_bytes, MAX_MESSAGE_BYTES)
        self._arrays = ArrayRequests(tokens, self.max_message_bytes)
        self.handlers: dict[str, Handler] = {
            "graph": graph_requests.handle,
            "gradient": gradient_requests.handle,
            "array": self._arrays.handle,
            "variable": self._bind_variable,
        }
        # With subshells, requests arrive on other threads.
        self._answering = threading.Lock()
        place = _place(recording, selected) if selected else None
        overview = overview_of(recording, place, len(recording.document.ops) <= TOTALS_AT_ONCE)
        key = overview.selected.key if overview.selected else ""
        opening = _plain(overview_with_previews(recording, overview))
        if subject is not None and (namespace := user_namespace()) is not None:
            traits["root"] = expression_for(namespace, subject)
        self._owns_layout = "layout" not in traits
        super().__init__(selected=key, opening=opening, **{"reminder": new_reminder(), **traits})
        self.follower = Follower(self, self._refresh)
        self.on_msg(self._reply)
        self._notes = notes_sync.shared_notes(recording)
        self._notes.attach(self)
        self.handlers["notes"] = self._notes.handle

    @property
    def recording(self) -> Recording:
        if (recording := self._recording()) is None:
            self.freed = True
            raise ValueUnavailableError(
                "This trace is no longer in memory. Keep it in a variable, or use tl.explore."
            )
        return recording

    def recording_for(self, request: dict[str, Any]) -> Recording:
        """The recording that a request is about. Notes can be edited once the trace is gone."""
        about_notes = request["type"].startswith("notes_")
        return self._notes.recording if about_notes else self.recording

    def answer(self, request: object) -> tuple[dict[str, Any], Sequence[bytes]]:
        """The reply to one request, without its id. It never raises, and is never too large."""
        try:
            kind = request.get("type") if isinstance(request, dict) else None
            handler = self.handlers.get(str(kind).partition("_")[0])
            if handler is None or not isinstance(request, dict):
                raise UsageError(f"unknown request {kind!r}")
            with self._answering:
                result, buffers = handler(self.recording_for(request), request)
            reply = {"result": _plain(result)}
            size = HEADER_BYTES + size_of((reply, buffers))
            if size > self.max_message_bytes:
                raise UsageError(
                    f"the answer takes {size:,} bytes, over the transfer budget of "
                    f"{self.max_message_bytes:,}"
                )
        except Exception as error:
            cause = "" if isinstance(error, TorchLensError) else f"{type(error).__name__}: "
            return {"error": f"{cause}{error}"[:500]}, []
        return reply, buffers

    def close(self) -> None:
        """Removes the views and lets go of the trace."""
        self._recording, self._subject = lambda: None, None
        # A widget whose construction failed is closed too.
        if follower := vars(self).get("follower"):
            follower.stop()
            if self._owns_layout:
                self.layout.close()
        super().close()

    def show(self) -> None:
        """Displays the widget alone, with no reminder for a saved notebook."""
        self.follower.note_run()
        data, metadata = self._repr_mimebundle_() or ({}, {})
        display(data, metadata=metadata, raw=True)

    def _ipython_display_(self, **_: object) -> None:
        if self.comm is None:
            display({"text/plain": "<Explorer, closed>"}, raw=True)
            return
        self.show()
        display({"text/html": reminder_html(self.reminder)}, raw=True)

    def __repr__(self) -> str:
        name = self.tensor or self.opening["name"]
        return f"<Explorer of {name}; run its cell in a notebook to see it>"

    @traitlets.validate("selected")
    def _known_key(self, proposal: dict[str, Any]) -> str:
        key: str = proposal["value"]
        # Clicks still arrive after a weakly held trace is gone.
        recording = self._recording()
        return _place(recording, key).key if key and recording else key

    def _refresh(self) -> None:
        """Brings the name and the values on screen up to date, after a cell has run."""
        if self._subject and (namespace := user_namespace()) is not None:
            subject = self._subject()
            if subject is None or namespace.get(self.root or "") is not subject:
                self.root = None if subject is None else expression_for(namespace, subject)
        self.freed = self._recording() is None
        with self._answering:
            if self._arrays.writes.happened():
                self.writes += 1

    def _bind_variable(self, *_: object) -> tuple[str, Sequence[bytes]]:
        """Puts the subject into a new variable, for a user who has none that holds it."""
        subject, namespace = self._subject and self._subject(), user_namespace()
        if subject is None or namespace is None:
            raise UsageError("Only IPython lets us make one. Write your own name for it instead.")
        name = name_of(namespace, subject) or unused_name(namespace, type(subject).__name__.lower())
        namespace[name], self.root = subject, name
        return name, []

    def _reply(self, _: object, message: object, buffers: object) -> None:
        if isinstance(message, dict) and isinstance(batch := message.get("batch"), list):
            replies = packed(self._replies(batch), self.max_message_bytes)
        else:
            replies = self._replies([message])
        for reply in replies:
            self.send(*reply)

    def _replies(self, messages: list[object]) -> Iterator[Reply]:
        for message in messages:
            if isinstance(message, dict) and isinstance(identity := message.get("id"), str | int):
                reply, buffers = self.answer(message.get("request"))
                identity = identity[:64] if isinstance(identity, str) else identity
                yield {"id": identity, **reply}, buffers


def _place(recording: Recording, key: str) -> Place:
    """What a key selects. Any key that `log[key]` takes will do, and a miss reads the same."""
    return places.find(recording, key) or places.op_place(
        recording, resolve(recording, key).indices[0]
    )


def _plain(value: object) -> Any:
    """As JSON would carry it. NaN, which Jupyter refuses to send, becomes None."""
    return msgspec.json.decode(msgspec.json.encode(value))
