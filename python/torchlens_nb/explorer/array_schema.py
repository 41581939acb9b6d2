"""What the array viewer asks, and what it is told.

The kernel knows nothing of rows, columns or zoom. A request names a box, with a start, a stop and
a pooling step for every axis, and the browser arranges the cells that come back.
"""

# Generates TypeScript types.

from typing import Annotated, Literal

from msgspec import Meta, Struct

from torchlens_nb.arrays.stats import Counts, Histogram, Stats

_Index = Annotated[int, Meta(ge=0, lt=1 << 62)]
_Spans = list[tuple[_Index, _Index, _Index]]

# "initial" is a parameter as the run found it, before an optimizer's step or another write.
Aspect = Literal["value", "phase", "initial", "gradient", "gradient_phase", "attention"]
Landmark = Literal["nonfinite", "max", "min", "nan", "posinf", "neginf", "masked"]


class ArrayTarget(Struct):
    kind: Literal["op", "param"]
    index: _Index


class _About(Struct, kw_only=True):
    target: ArrayTarget
    aspect: Aspect = "value"
    # An axis of image patches, which becomes two axes in every box and index.
    patches: _Index | None = None


class PatchesOrigin(Struct):
    """The value for which patches were chosen. They are a guess about that kind of tensor only."""

    attention: bool
    # The sizes of its axes, up to and including that of the patches.
    sizes: tuple[_Index, ...]


class InfoRequest(_About, tag="array_info"):
    """Answered by `ArrayInfo`. An aspect or patches that the target does not have are ignored."""

    patches_origin: PatchesOrigin | None = None
    # Counts the cells that are not finite, however large the tensor is.
    count_anyway: bool = False


class TileRequest(_About, tag="array_tile"):
    """Answered by the float type of the buffers: each group's greatest cell, then its least.

    The second buffer is left out when it would equal the first.
    """

    box: _Spans


class SummaryRequest(_About, tag="array_summary"):
    box: _Spans
    # The axis of the small multiples, when each of them wants a range of its own.
    panels: _Index | None = None


class CellRequest(_About, tag="array_cell"):
    """Answered by the cell's exact value, as text."""

    index: list[_Index]


class FindRequest(_About, tag="array_find"):
    """Answered by the index of the first such cell in the box, or null."""

    box: _Spans
    landmark: Landmark


ArrayRequest = InfoRequest | TileRequest | SummaryRequest | CellRequest | FindRequest


class Preview(Struct, omit_defaults=True):
    """The op whose value stands for a node, with the `shape` and `start` of its `ArrayInfo`."""

    op: int
    shape: tuple[int, ...]
    start: tuple[int, ...] | None = None


class Samples(Struct):
    """Along `axis`, position `at` belongs to sample number `at // step % total`."""

    axis: int
    step: int
    total: int


class ArrayInfo(Struct):
    aspect: Aspect
    aspects: list[Aspect]
    # Why there is nothing to show. When it is set, the fields below mean nothing.
    missing: str = ""
    shape: tuple[int, ...] = ()
    dtype: str = ""
    # What each axis runs over, or "" where that is not known.
    names: list[str] = []
    patches: int | None = None
    # The axes whose size could be that of a square of patches.
    square_axes: list[int] = []
    lowest: float | None = None
    notes: list[str] = []
    accessor: str = ""
    # The most cells that one tile may have.
    tile_cells: int = 0
    # Of the whole tensor. None when it is too large to count without being asked.
    nonfinite: Counts | None = None
    # Whether it is the user's own tensor, which they can still write to.
    live: bool = False
    # A cell whose slice is worth opening on.
    start: tuple[int, ...] | None = None
    # The axis of red, green and blue, when the value looks like a photograph.
    colour_axis: int | None = None
    # Magnitudes up to this mean nothing, and stay pale.
    negligible: float = 0.0
    # A list for each of the first `samples`. Without those, one list holds for the whole value.
    tokens: list[list[str]] = []
    samples: Samples | None = None
    token_axes: list[int] = []


class ArraySummary(Struct):
    stats: Stats
    histogram: Histogram
    # The position of each small multiple, with its least and its greatest ordinary cell.
    panels: list[tuple[int, float, float]]
