"""Keys as text that can be pasted into a cell, such as `log['conv2d_1_1']`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torchlens_nb.analysis.keys import meanings_of
from torchlens_nb.cards.blocks import Span, Text, clip, joined
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.wording import shown

# A key cannot be shortened and still evaluate, so one past this length is shown as plain text.
MAX_KEY_LENGTH = 300
# The characters that one list of keys may take, which bounds the size of a card.
LIST_BUDGET = 700


@dataclass(frozen=True)
class Keys:
    """Writes the keys of a recording after `root`; with none, bare, for the reason `why_bare`."""

    recording: Recording
    root: str | None = None
    why_bare: str = "the trace has no name here"

    def of(self, key: str, table: str = "") -> Span:
        text = clip(key, len(key)) if self.root is None else f"{self.root}{table}[{key!r}]"
        if len(text) > MAX_KEY_LENGTH:
            return Span(clip(key, 80), "mono")
        return Span(text, "key")

    def op(self, index: int) -> Span:
        return self.of(self.recording.document.ops[index].label)

    def param(self, index: int) -> Span:
        record = self.recording.document.params[index]
        kinds = [target.kind for target in meanings_of(self.recording, record.address)]
        table = ".params" if record.kind == "parameter" else ".buffers"
        return self.of(record.address, "" if kinds == ["param"] else table)

    def module(self, index: int) -> Span:
        return self.of(self.recording.document.modules[index].address, ".modules")

    def module_output(self, index: int) -> Span:
        """The key of what a module returned, or of the module when no key says just that."""
        address = self.recording.document.modules[index].address
        meanings = list(meanings_of(self.recording, address).values())
        clear = len(meanings) == 1 and meanings[0].startswith("the module")
        return self.of(address) if clear else self.module(index)

    def ops(self, indices: Sequence[int], limit: int = 6) -> Text:
        return listed(indices, self.op, limit)

    @property
    def note(self) -> Text:
        """Why the keys are bare; nothing when they are not."""
        return "" if self.root is not None else Span(f"bare keys: {self.why_bare}", "muted")


def listed(indices: Sequence[int], write: Callable[[int], Span], limit: int) -> Text:
    spans = fitting(indices, write, limit)
    cut = Span(f"({shown(len(spans), len(indices))})", "muted") if len(spans) < len(indices) else ""
    return joined([*spans, cut], " ") or Span("none", "muted")


def fitting(indices: Sequence[int], write: Callable[[int], Span], limit: int) -> list[Span]:
    """The first keys, as many as the limit and the budget allow."""
    spans: list[Span] = []
    room = LIST_BUDGET
    for span in map(write, indices[:limit]):
        if (room := room - len(span.text)) < 0:
            break
        spans.append(span)
    return spans
