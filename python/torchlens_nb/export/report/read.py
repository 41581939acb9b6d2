"""Reads the notes of a report back, with the records that they point at."""

from pathlib import Path

import msgspec

from torchlens_nb.errors import FileFormatError
from torchlens_nb.export.noted_files import MAX_TEXT_BYTES, page_data
from torchlens_nb.records.notes import Notes
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Document, Source
from torchlens_nb.records.validate import check_document, check_limit, check_notes, require


class _Embedded(msgspec.Struct):
    document: Document


class _Data(msgspec.Struct):
    """What `_compact` in write.py makes."""

    embedded: _Embedded
    sources: list[Source | None]
    source_of: list[int]


def read_noted_report(path: Path) -> Recording | None:
    """None for a page that is not a report, or has no notes."""
    try:
        check_limit(path.stat().st_size, MAX_TEXT_BYTES, "bytes")
        page = path.read_text("utf-8-sig", "replace")
        if not (notes := msgspec.json.decode(page_data(page, "tl-notes") or "{}", type=Notes)):
            return None
        data = msgspec.json.decode(page_data(page, "tl-data") or "", type=_Data)
        document, sources = data.embedded.document, dict(enumerate(data.sources))
        check_document(document)
        check_notes(notes, document)
        require(len(data.source_of) == len(document.ops), "its ops and their lines do not agree")
    except (msgspec.DecodeError, FileFormatError) as error:
        raise FileFormatError(f"cannot read the notes of the report {path}: {error}") from None
    for op, position in zip(document.ops, data.source_of, strict=True):
        op.source = sources.get(position)
    return Recording(document, has_values=False, notes=notes)
