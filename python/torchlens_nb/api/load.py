"""`tl.load`."""

from torchlens_nb.export.files import PathLike
from torchlens_nb.export.opening import open_recording
from torchlens_nb.handles.trace import Trace


def load(path: PathLike) -> Trace:
    """Open what `log.save` or `tl.export.snapshot` wrote, or a report that has notes.

    No code in the file is run. The model's code is not needed, and a value is read only when
    something asks for it.
    """
    return Trace(open_recording(path))
