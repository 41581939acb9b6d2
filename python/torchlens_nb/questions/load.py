"""`tl.load`."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torchlens_nb.errors import FileFormatError
from torchlens_nb.export.files import PathLike, output_path
from torchlens_nb.export.opening import head_of, open_recording
from torchlens_nb.export.saved import saved_kind
from torchlens_nb.questions.watch.result import Run
from torchlens_nb.results.trace import Trace


def load(path: PathLike) -> Trace | Any:
    """Open a saved trace, run or sweep, a snapshot, or a report that has notes.

    No code in the file is run. The model's code is not needed, and a value is read only when
    something asks for it.
    """
    source = output_path(path)
    if (kind := saved_kind(head_of(source))) in (None, "trace"):
        recording = open_recording(source)
        return Trace(recording) if recording.run is None else Run.from_recording(recording)
    # A question that saves a record of its own reads it with `load_saved` in its result.py.
    home = f"{__package__}.{kind}"
    is_question = (found := find_spec(home)) and found.submodule_search_locations
    module = is_question and find_spec(f"{home}.result") and import_module(f"{home}.result")
    if read := getattr(module, "load_saved", None):
        return read(source)
    raise FileFormatError(f"{source} is a saved {kind}; upgrade torchlens-nb to open it")
