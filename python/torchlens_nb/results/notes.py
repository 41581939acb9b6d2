"""What `Trace.notes` and `Trace.carry_notes` do."""

from collections import Counter
from os import PathLike

from msgspec.structs import replace

from torchlens_nb.analysis.matching.notes_carry import carry_notes, same_picture
from torchlens_nb.errors import UsageError
from torchlens_nb.explorer.notes_sync import shared_notes
from torchlens_nb.records.notes import Notes
from torchlens_nb.records.recording import Recording


def notes_of(recording: Recording) -> Notes:
    """A copy that remembers its graph, because the same labels name other ops in another one."""
    notes = replace(recording.notes)
    vars(notes)["written_on"] = recording.document
    return notes


def assign_notes(recording: Recording, notes: Notes | None) -> None:
    if not isinstance(notes, Notes | None):
        raise UsageError(
            f"notes takes another trace's notes or None, not a {type(notes).__name__}; "
            "carry_notes takes a trace or a file"
        )
    notes = notes or Notes()
    origin = vars(notes).get("written_on")
    if origin and not same_picture(origin, recording.document):
        notes = carry_notes(Recording(origin, has_values=False, notes=notes), recording)
    shared_notes(recording).assign(replace(notes))


def carry_onto(recording: Recording, source: object) -> dict[str, int]:
    if source is None:
        if (earlier := shared_notes(recording).earlier()) is None:
            raise UsageError(
                "no earlier trace of this model has notes to carry; name a file or a trace"
            )
        source = earlier.recording
    elif isinstance(source, str | PathLike):
        from torchlens_nb.export.opening import open_recording

        source = open_recording(source)
    if not isinstance(source, Recording):
        raise UsageError(f"carry_notes takes a trace or a file, not a {type(source).__name__}")
    shared_notes(recording).carry_from(source)
    notes = recording.notes if source.notes else Notes()
    targets = [view.selection for view in (*notes.views, *notes.steps)]
    targets += [thread.anchor for thread in notes.threads]
    return dict(Counter(anchor.status for anchor in targets if anchor and anchor.status))
