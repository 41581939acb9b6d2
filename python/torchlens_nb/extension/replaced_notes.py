"""Says so when a cell replaces a trace that had notes, and how to bring them over."""

from collections.abc import Iterable

from torchlens_nb.explorer.notes_sync import SharedNotes, shared_notes
from torchlens_nb.records.wording import counted
from torchlens_nb.results.trace import Trace


class ReplacedNotes:
    def __init__(self) -> None:
        # As of the end of the last cell. Notes that are written later arrive in these too.
        self._by_name: dict[str, SharedNotes] = {}

    def after_cell(self, variables: Iterable[tuple[str, object]]) -> None:
        now = {
            name: shared_notes(value.recording)
            for name, value in variables
            if type(value) is Trace and value.is_filled
        }
        for name, old in self._by_name.items():
            if name in now and old.is_uncarried and old not in now.values():
                count = old.recording.notes.count
                now[name].replaced = old
                print(
                    f"The trace that `{name}` held had {counted(count, 'note')}. "
                    f"To bring them to the new one, run {name}.carry_notes()"
                )
        self._by_name = now
