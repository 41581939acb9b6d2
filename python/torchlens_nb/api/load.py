"""Opening files: a saved trace or a snapshot, told apart by content and not by name."""

import codecs

from torchlens_nb.export.files import FileAccessError, PathLike, output_path
from torchlens_nb.export.saved import HEADER_BYTES, is_saved_trace, read_saved
from torchlens_nb.export.snapshots import read_snapshot
from torchlens_nb.handles.trace import Trace
from torchlens_nb.records.errors import FileFormatError

# How the files begin that people are likely to pass by mistake.
_FOREIGN = {
    b"PK": "a zip archive, such as torch.save writes",
    b"\x80": "a pickle",
    b"\x1f\x8b": "compressed with gzip",
    b"<": "a web page or an image",
    b"version https://git-lfs": "a Git LFS pointer",
}
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def load(path: PathLike) -> Trace:
    """Open what `log.save` or `tl.export.snapshot` wrote. No code in the file is run.

    The model's code is not needed, and a value is read only when something asks for it.
    """
    source = output_path(path)
    try:
        with source.open("rb") as file:
            head = file.read(HEADER_BYTES)
    except OSError as error:
        raise FileAccessError(f"cannot read {source}: {error.strerror}") from error
    if is_saved_trace(head):
        return Trace(read_saved(source))
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        found = "another kind of safetensors file, or it is truncated"
    elif head and (head.lstrip()[:1] in b"{" or head.startswith(_BYTE_ORDER_MARKS)):
        return Trace(read_snapshot(source))
    else:
        kinds = (kind for start, kind in _FOREIGN.items() if head.startswith(start))
        found = next(kinds, "of another format, or it is truncated" if head else "empty")
    raise FileFormatError(f"{source} is neither a saved trace nor a snapshot: it is {found}")
