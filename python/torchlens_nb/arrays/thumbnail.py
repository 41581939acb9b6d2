"""A whole tensor as one small PNG, for reports and cards.

Every cell takes part: the axes before the last two are pooled, not sliced, and a non-finite cell
wins its pool. So the picture of a bad tensor shows its bad cells wherever they are.
"""

import math
import struct
import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchlens_nb.arrays.cells import Cells
from torchlens_nb.arrays.layouts import cells_of
from torchlens_nb.errors import UsageError

# The explorer's light palette: a ramp from negative through zero to positive, then the rest.
RAMP = ((33, 84, 150), (116, 166, 208), (246, 245, 242), (232, 160, 104), (166, 68, 24))
SHADES = 63
SPECIAL = {
    "masked": ("grey", (176, 180, 188)),
    "-inf": ("green", (0, 140, 110)),
    "+inf": ("black", (24, 24, 28)),
    "NaN": ("magenta", (230, 0, 160)),
}
ABSENT = (255, 255, 255)
# Untrusted notebooks strip `image-rendering`, so the cells are enlarged here to stay sharp.
SIDE = 256


class Thumbnail(NamedTuple):
    """`width` and `height` are in pixels. The caption quotes no value of the tensor."""

    png: bytes
    width: int
    height: int
    caption: str


def thumbnail(tensor: Tensor | Cells, max_cells: int = 4096) -> Thumbnail:
    """Draws at most `max_cells` pooled cells. Raises `ValueUnavailableError` for a meta tensor."""
    if max_cells < 1:
        raise UsageError(f"a thumbnail needs at least one cell, not {max_cells}")
    cells = cells_of(tensor)
    shape = cells.shape
    if 0 in shape:
        return Thumbnail(_png(np.full((1, 1), SHADES + len(SPECIAL), np.uint8)), 1, 1, "no cells")
    drawn = [axis for axis, size in enumerate(shape) if size > 1][-2:]
    height, width = ([1, 1] + [shape[axis] for axis in drawn])[-2:]
    # More cells along a side than the picture has pixels would be lost when it is fitted to a page.
    rows = min(height, SIDE, max(math.isqrt(max_cells), max_cells // min(width, SIDE)))
    columns = min(width, SIDE, max_cells // rows)
    groups = dict(zip(reversed(drawn), (columns, rows), strict=False))
    box = tuple(range(0, size, -(-size // groups.get(axis, 1))) for axis, size in enumerate(shape))
    columns = len(box[drawn[-1]]) if drawn else 1
    low, high = (pools.double().reshape(-1, columns).numpy() for pools in cells.pool(box))
    codes = _colour_codes(low, high, cells)

    notes = [" × ".join(f"axis {axis}" for axis in drawn) or "one cell"]
    if (pooled := math.prod(span.step for span in box)) > 1:
        notes.append(f"pooled: the most extreme of up to {pooled:,} cells each, over all slices")
    notes.append("magnitude" if cells.dtype.is_complex else "blue negative, orange positive")
    if cells.negligible:
        notes.append("full colour is the largest cell, or the tolerance if that is more")
    notes += [
        f"{name} {colour}"
        for code, (name, (colour, _)) in enumerate(SPECIAL.items(), SHADES)
        if (codes == code).any()
    ]
    zoom = min(24, SIDE // max(codes.shape))
    pixels = codes.repeat(max(zoom, 16 // len(codes)), 0).repeat(max(zoom, 16 // columns), 1)
    caption = "; ".join(filter(None, (*notes, cells.note)))
    return Thumbnail(_png(pixels), pixels.shape[1], pixels.shape[0], caption)


def _colour_codes(
    low: NDArray[np.float64], high: NDArray[np.float64], cells: Cells
) -> NDArray[np.uint8]:
    """Positions in the palette. Later kinds overwrite earlier ones, so NaN wins."""
    values = np.where(high >= -low, high, low)
    kinds = (low == cells.lowest, low == -np.inf, high == np.inf, np.isnan(high), low > high)
    values[np.logical_or.reduce(kinds)] = 0
    values /= max(np.abs(values).max(), cells.negligible) or 1
    codes: NDArray[np.uint8] = np.rint((values + 1) * (SHADES // 2)).astype(np.uint8)
    for code, kind in enumerate(kinds, SHADES):
        codes[kind] = code
    return codes


def _png(codes: NDArray[np.uint8]) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        checksum = zlib.crc32(kind + data)
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", checksum)

    steps = np.linspace(0, len(RAMP) - 1, SHADES)
    ramp = np.stack([np.interp(steps, range(len(RAMP)), part) for part in np.array(RAMP).T], 1)
    palette = np.vstack([ramp.round(), *(colour for _, colour in SPECIAL.values()), ABSENT])
    height, width = codes.shape
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (
            chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 3, 0, 0, 0)),
            chunk(b"PLTE", palette.astype(np.uint8).tobytes()),
            # Each row starts with the number of its filter, here none.
            chunk(b"IDAT", zlib.compress(np.pad(codes, ((0, 0), (1, 0))).tobytes())),
            chunk(b"IEND", b""),
        )
    )
