"""The explorer of a comparison: one widget that answers for either run, or for their difference."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Annotated, Any, Literal

import msgspec
import traitlets

from torchlens_nb.explorer.widget import Explorer
from torchlens_nb.questions.compare.outcome import Diff
from torchlens_nb.questions.compare.view.graphs import view_of
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.values import Slot


class _Addressed(msgspec.Struct):
    side: Literal["before", "after", "difference"] = "after"


class _ViewRequest(msgspec.Struct, tag="compare_view"):
    offset: Annotated[int, msgspec.Meta(ge=0)]


class CompareExplorer(Explorer):
    """`side` is the run on show, and `selected` a key of that run."""

    comparison = traitlets.Bool(True, read_only=True).tag(sync=True)
    side = traitlets.Enum(["before", "after"], "after").tag(sync=True)

    def __init__(self, diff: Diff, **options: Any) -> None:
        self._diff = diff
        if diff.named is not None and not options.get("selected"):
            options["selected"] = diff.after.document.ops[diff.named].label
        super().__init__(diff.after, **options)
        self.handlers["compare"] = self._send_view

    def recording_for(self, request: dict[str, Any]) -> Recording:
        side = msgspec.convert(request, _Addressed).side
        if side == "difference":
            return self._differences
        return self._diff.before if side == "before" else self._diff.after

    def close(self) -> None:
        for name in ("_diff", "_view", "_differences"):
            self.__dict__.pop(name, None)
        super().close()

    @traitlets.observe("side")
    def _follow_side(self, _: object) -> None:
        shown = self.recording_for({"side": self.side})
        self._recording = lambda: shown

    def _send_view(self, _: Recording, request: dict[str, Any]) -> tuple[int, Sequence[bytes]]:
        """The length of the view and one piece of it, since it may not fit in a message."""
        offset = msgspec.convert(request, _ViewRequest).offset
        return len(self._view), [self._view[offset : offset + self.max_message_bytes // 2]]

    @cached_property
    def _view(self) -> bytes:
        return msgspec.json.encode(view_of(self._diff))

    @cached_property
    def _differences(self) -> Recording:
        # The array viewer reads through `cells_of`, which takes lazy cells for a tensor.
        load: Any = self._diff.difference
        slots = {index: Slot(loader=partial(load, index)) for index in self._diff.errors}
        return Recording(self._diff.after.document, {"op": slots})
