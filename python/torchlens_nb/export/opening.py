"""Opening files: a saved trace, a snapshot or a report, told apart by content and not by name."""

import codecs
from pathlib import Path

from torchlens_nb.errors import FileFormatError
from torchlens_nb.export.files import FileAccessError, PathLike, output_path
from torchlens_nb.export.report.read import read_noted_report
from torchlens_nb.export.saved import HEADER_BYTES, read_saved, saved_kind
from torchlens_nb.export.snapshots import read_snapshot
from torchlens_nb.records.recording import Recording

# How the files begin that people are likely to pass by mistake.
_FOREIGN = {
    b"PK": "a zip archive, such as torch.save writes",
    b"\x80": "a pickle",
    b"\x1f\x8b": "compressed with gzip",
    b"<": "a web page or an image; a report opens only when it has notes",
    b"version https://git-lfs": "a Git LFS pointer",
}
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def head_of(source: Path) -> bytes:
    try:
        with source.open("rb") as file:
            return file.read(HEADER_BYTES)
    except OSError as error:
        raise FileAccessError(f"cannot read {source}: {error.strerror}") from error


def open_recording(path: PathLike) -> Recording:
    source = output_path(path)
    head = head_of(source)
    if (kind := saved_kind(head)) == "trace":
        return read_saved(source)
    if kind:
        raise FileFormatError(f"{source} is a saved {kind}, which holds no trace")
    if head.removeprefix(codecs.BOM_UTF8)[:1] == b"<" and (report := read_noted_report(source)):
        return report
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        found = "another kind of safetensors file, or it is truncated"
    elif head and (head.lstrip()[:1] in b"{" or head.startswith(_BYTE_ORDER_MARKS)):
        return read_snapshot(source)
    else:
        kinds = (kind for start, kind in _FOREIGN.items() if head.startswith(start))
        found = next(kinds, "of another format, or it is truncated" if head else "empty")
    raise FileFormatError(f"{source} is neither a saved trace nor a snapshot: it is {found}")
