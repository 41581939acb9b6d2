"""Saved values in treescope's array visualiser.

Treescope chooses how many items to keep at the ends of each axis, and `_Edges` reads only those,
on the tensor's own device or from its file. What it hands over is NumPy, which every version draws.
"""

import itertools
import math
from contextlib import suppress
from functools import cache
from typing import Any, Literal

import numpy as np
import torch
import treescope
from treescope import rendering_parts as parts
from treescope.ndarray_adapters import NDArrayAdapter, PositionalAxisInfo

from torchlens_nb.arrays.cells import Cells, magnitude, slices
from torchlens_nb.arrays.layouts import cells_of
from torchlens_nb.bridge.treescope_nodes import card_part
from torchlens_nb.errors import TorchLensError, ValueUnavailableError, warn
from torchlens_nb.results.op import Layer, Op
from torchlens_nb.results.param import Param

Capability = Literal["native", "numpy", "none"]
MAX_CELLS = 10_000
MAX_PASSES = 3


class _OverBudgetError(TorchLensError):
    pass


class _Edges(NDArrayAdapter[Any]):  # type: ignore[misc]  # treescope ships no types
    """A tensor as treescope sees it. It is its own adapter, so it needs no slot in a registry."""

    def __init__(self, cells: Cells, max_cells: int) -> None:
        self.cells, self.max_cells, self.shown = cells, max_cells, 0

    def __treescope_ndarray_adapter__(self) -> "_Edges":
        return self

    def get_axis_info_for_array_data(self, array: Any) -> tuple[Any, ...]:
        return tuple(itertools.starmap(PositionalAxisInfo, enumerate(self.cells.shape)))

    def get_array_summary(self, array: Any, fast: bool) -> str:
        return f"{self.cells.dtype}{list(self.cells.shape)}"

    def get_array_data_with_truncation(
        self, array: Any, mask: Any, edge_items_per_axis: tuple[int | None, ...]
    ) -> tuple[np.ndarray, np.ndarray]:
        axes = list(zip(self.cells.shape, edge_items_per_axis, strict=True))
        # Treescope wants one masked cell between the two ends of a cut axis.
        shape = [size if edge is None else 2 * edge + 1 for size, edge in axes]
        if math.prod(shape) > self.max_cells:
            raise _OverBudgetError
        data, valid = None, np.zeros(shape, dtype=bool)
        for source, target in zip(
            _corners(self.cells.shape, axes), _corners(shape, axes), strict=True
        ):
            block = self.cells.read(source)
            values = (block if block.dtype == torch.bool else magnitude(block)).numpy(force=True)
            data = np.zeros(shape, values.dtype) if data is None else data
            data[slices(target)], valid[slices(target)] = values, True
        assert data is not None
        self.shown = int(valid.sum())
        return data, valid


def _corners(
    shape: Any, axes: list[tuple[int, int | None]]
) -> "itertools.product[tuple[range, ...]]":
    return itertools.product(
        *(
            [range(size)] if edge is None else [range(edge), range(size - edge, size)]
            for size, (_, edge) in zip(shape, axes, strict=True)
        )
    )


@cache
def probe() -> Capability:
    """What this treescope can draw, found by trying."""
    with suppress(Exception):
        treescope.render_array(torch.ones(2, device="cpu"))._repr_html_()
        return "native"
    with suppress(Exception):
        treescope.render_array(np.ones(2))._repr_html_()
        return "numpy"
    return "none"


@cache
def _warn_once() -> None:
    message = f"treescope {treescope.__version__} cannot draw arrays, so cards are shown instead"
    warn("treescope_bridge_degraded", message)


def figure_of(obj: Op | Layer | Param | torch.Tensor, max_cells: int) -> Any:
    if isinstance(obj, Layer):
        passes = obj.ops[:MAX_PASSES]
        lines = [parts.text(f"{obj.label}, shown {len(passes)} of {obj.num_passes:,} passes")]
        lines += [line for op in passes for line in _lines(op, max_cells // len(passes))]
    else:
        lines = _lines(obj, max_cells)
    return treescope.figures.figure_from_treescope_rendering_part(parts.on_separate_lines(lines))


def _lines(obj: Op | Param | torch.Tensor, max_cells: int) -> list[Any]:
    try:
        if isinstance(obj, Op):
            return _drawn(obj.label, obj.out, max_cells)
        if isinstance(obj, Param):
            name = f"{obj.address} (changed since the capture)" if obj.changed else obj.address
            return _drawn(name, obj.value, max_cells)
        return _drawn("tensor", obj, max_cells)
    except Exception as error:
        if not isinstance(error, TorchLensError) and probe() == "none":
            _warn_once()
        cause = parts.error_color(parts.text(f"not drawn: {error}"))
        return [cause] if isinstance(obj, torch.Tensor) else [cause, card_part(obj)]


def _drawn(name: str, value: torch.Tensor, max_cells: int) -> list[Any]:
    array = _Edges(cells_of(value), max_cells)
    total = math.prod(array.cells.shape)
    if not total:
        raise ValueUnavailableError(f"{name} has no cells")
    axes = list(range(len(array.cells.shape)))
    # Treescope's size is a soft limit, which each cut axis and its fewest edge items may exceed.
    for size, edge_items in ((0.9, 5), (0.5, 2), (0.1, 1)):
        with suppress(_OverBudgetError):
            figure = treescope.render_array(
                array,
                # Left alone, treescope would not keep the last two axes together as a matrix.
                rows=axes[-2:-1],
                columns=axes[-1:],
                truncate=total > max_cells,
                maximum_size=math.ceil(size * max_cells),
                minimum_edge_items=edge_items,
            )
            break
    else:
        raise _OverBudgetError(f"even the edges of {name} are more than {max_cells:,} cells")
    notes = [
        f"{name} {array.get_array_summary(array, True).removeprefix('torch.')}",
        f"shown {array.shown:,} of {total:,} cells, at the edges" if array.shown < total else "",
        "magnitudes" if value.is_complex() else array.cells.note,
    ]
    return [parts.text(", ".join(filter(None, notes))), figure.treescope_part]
