"""`tl.load`."""

from typing import Any

from torchlens_nb.export.files import PathLike
from torchlens_nb.export.opening import open_recording
from torchlens_nb.questions.watch.result import Run
from torchlens_nb.results.trace import Trace


def load(path: PathLike) -> Trace | Any:
    """Open what `log.save`, `run.save` or `tl.export.snapshot` wrote, or a report that has notes.

    No code in the file is run. The model's code is not needed, and a value is read only when
    something asks for it. The result is a `Trace`, or for the file of a run a `Run`.
    """
    recording = open_recording(path)
    return Trace(recording) if recording.run is None else Run.from_recording(recording)
