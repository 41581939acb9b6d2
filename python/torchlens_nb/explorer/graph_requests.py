"""Answers the browser's questions about the graph. None of the answers holds a tensor's cells."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from torchlens_nb.errors import KeyLookupError
from torchlens_nb.explorer.previews import overview_with_previews, scope_with_previews
from torchlens_nb.graph import places, search
from torchlens_nb.graph.overview import overview_of
from torchlens_nb.graph.scopes import scope_of
from torchlens_nb.records.recording import Recording

Index = Annotated[int, msgspec.Meta(ge=0)]
Text = Annotated[str, msgspec.Meta(max_length=2000)]


class OverviewRequest(msgspec.Struct, tag="graph_overview"):
    pass


class ScopeRequest(msgspec.Struct, tag="graph_scope"):
    scope: Text


class PlaceRequest(msgspec.Struct, tag="graph_find"):
    key: Text | Index


class DetailsRequest(msgspec.Struct, tag="graph_details"):
    kind: Literal["op", "call", "param"]
    index: Index


class SearchRequest(msgspec.Struct, tag="graph_search"):
    query: Text
    position: int


class ConeRequest(msgspec.Struct, tag="graph_cone"):
    start: Index
    stop: Index
    upstream: bool


Request = (
    OverviewRequest | ScopeRequest | PlaceRequest | DetailsRequest | SearchRequest | ConeRequest
)


def handle(recording: Recording, message: dict[str, Any]) -> tuple[object, Sequence[bytes]]:
    request: Request = msgspec.convert(message, Request)
    match request:
        case OverviewRequest():
            return overview_with_previews(recording, overview_of(recording)), []
        case ScopeRequest(scope):
            return scope_with_previews(recording, scope_of(recording, scope)), []
        case PlaceRequest(key):
            if isinstance(key, str):
                return places.find(recording, key), []
            return places.op_place(recording, _known(recording, "op", key)), []
        case DetailsRequest(kind, index):
            return places.details_of(recording, kind, _known(recording, kind, index)), []
        case SearchRequest(query, position):
            return search.search(recording, query, position), []
        case ConeRequest(start, stop, upstream):
            inside = search.cone(recording, start, stop, upstream)
            return None, [np.packbits(inside, bitorder="little").tobytes()]


def _known(recording: Recording, kind: str, index: int) -> int:
    if index >= len(getattr(recording.document, f"{kind}s")):
        raise KeyLookupError(f"there is no {kind} {index}")
    return index
