"""Chooses which cells of which inputs to change, and which results must then stay as they are."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch

from torchlens_nb.errors import UsageError
from torchlens_nb.rules.leaks.masks import FOR_DECODER, Named, padded_by, padding_in, padding_masks
from torchlens_nb.tensors.facts import is_dense

Code = Literal["batch_leak", "future_leak", "padding_leak"]

# Inputs that say how to read the data. Other values in them would mean another question.
_DESCRIBES = re.compile(
    r"mask|(?<![a-z])(?:pad|padding|keep|len|lens|lengths?|pos|positions?|cache|past|labels?"
    r"|targets?|type_ids|segments?|offsets?|index|bias)(?![a-z])"
)
# All probes together, so that a check costs less than 10 traces.
MOST_PROBES = 5


def describes_data(name: str) -> bool:
    return bool(_DESCRIBES.search(name))


@dataclass(frozen=True)
class Probe:
    """Both masks are by row and position. An axis that plays no part has length 1."""

    code: Code
    inputs: list[torch.Tensor]
    batch_dim: int | None
    position_dim: int | None
    changed: torch.Tensor
    protected: torch.Tensor
    # The ops that pair rows with rows. If an output does, further inputs may be another batch.
    paired: frozenset[int] = frozenset()

    @property
    def rows(self) -> int:
        return 1 if self.batch_dim is None else self.inputs[0].shape[self.batch_dim]

    @property
    def doubtful(self) -> dict[int, int | None]:
        """By id, the inputs that may match the first by chance, and another axis for their rows.

        The state of a two-layer RNN seems to have two rows, and so does a table of positions when
        there are as many rows as positions.
        """
        first = self.inputs[0].shape
        sizes = {first[dim] for dim in (self.batch_dim, self.position_dim) if dim is not None}
        found: dict[int, int | None] = dict.fromkeys(map(id, self.inputs[1:] * bool(self.paired)))
        for tensor in self.inputs:
            for axis, size in enumerate(tensor.shape):
                if size in sizes and first[axis:][:1] != (size,):
                    found[id(tensor)] = axis if self.position_dim is None else None
                elif size in sizes and tensor.dim() < len(first) and first.count(size) > 1:
                    found.setdefault(id(tensor), None)
        return found

    def replacements(self, other_reading: bool) -> dict[int, torch.Tensor]:
        """By the id of each input, a copy with other values in the changed cells.

        The other reading changes a doubtful input along its other axis, or else not at all.
        """
        generator = torch.Generator().manual_seed(0)
        axes = self.doubtful if other_reading else {}
        copies = {}
        for tensor in self.inputs:
            if axes.get(id(tensor), 0) is not None:
                cells = self._cells(tensor, axes.get(id(tensor), self.batch_dim))
                copy = torch.where(cells, _other(tensor.detach(), generator), tensor.detach())
                copies[id(tensor)] = copy.requires_grad_(tensor.requires_grad)
        return copies

    def rolled(self, masks: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        """By the id of each mask, a copy in which each changed row has that of the row before."""
        rows = torch.arange(self.rows, device="cpu")
        source = (rows - self.changed[:, 0].long()) % self.rows
        return {
            id(mask): mask.detach().index_select(
                mask.shape.index(self.rows), source.to(mask.device)
            )
            for mask in masks
        }

    def _cells(self, tensor: torch.Tensor, batch_dim: int | None) -> torch.Tensor:
        shape = [1] * tensor.dim()
        for dim, size in zip((batch_dim, self.position_dim), self.changed.shape, strict=True):
            if dim is not None:
                shape[dim] = size
        batch_first = (self.batch_dim or 0) <= (self.position_dim or 0)
        return (self.changed if batch_first else self.changed.T).reshape(shape).to(tensor.device)


def _other(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Other values that the model can take: floats in the same range, and ids that are in use."""
    if tensor.dtype == torch.bool:
        return ~tensor
    if tensor.is_complex():
        return torch.complex(_other(tensor.real, generator), _other(tensor.imag, generator))
    if tensor.is_floating_point():
        low, high = (float(it) for it in tensor.nan_to_num(0, 0, 0).aminmax())
        shares = torch.rand(tensor.shape, generator=generator, device="cpu")
        return (low + shares * (high - low or abs(low) or 1)).to(tensor)
    # A negative id, such as a label of -100, is a marker and stays.
    known = tensor[tensor >= 0].unique()
    if len(known) < 2:
        return tensor.where(tensor < 0, (tensor - 1).where(tensor > 0, 1))
    steps = torch.randint(1, len(known), tensor.shape, generator=generator, device="cpu")
    places = torch.searchsorted(known, tensor.contiguous()) + steps.to(tensor.device)
    return tensor.where(tensor < 0, known[places % len(known)])


class Plan:
    """The probes for one call. It refuses axes and padding that do not fit the inputs."""

    def __init__(
        self,
        inputs: Sequence[Named],
        batch_dim: int | None,
        causal_dim: int | None,
        padding: Any,
        decodes_labels: bool = False,
    ) -> None:
        self.inputs = [(name, t) for name, t in inputs if is_dense(t) and t.dim() and t.numel()]
        if not self.inputs:
            raise UsageError("tl.check needs an input that is a dense tensor with rows to change")
        if any(tensor.is_meta for _, tensor in self.inputs):
            raise UsageError("tl.check needs values, and an input is on the meta device")
        data = [(name, tensor) for name, tensor in self.inputs if not describes_data(name)]
        first, *others = [it for it in data if it[1].dtype != torch.bool] or data or self.inputs[:1]
        self.data = [first, *(it for it in others if _looks_like_data(it[1]))]
        self._batch_dim = _axis("batch_dim", batch_dim, first)
        self.rows = 1 if self._batch_dim is None else first[1].shape[self._batch_dim]

        # Only the decoder of an encoder-decoder is causal, and `padding` is about its encoder.
        decoder = [it for it in self.data if FOR_DECODER.search(it[0])]
        if decodes_labels and not decoder:
            decoder = [it for it in self.inputs if it[0] == "labels"]
        self._causal = decoder or self.data
        self._causal_dim = _axis("causal_dim", causal_dim, self._causal[0])
        if self._causal_dim is not None and self._causal_dim == self._batch_dim:
            raise UsageError(
                f"causal_dim and batch_dim are both axis {self._batch_dim}; "
                "pass batch_dim=None for an input without a batch"
            )
        self._padded = [it for it in self.data if not FOR_DECODER.search(it[0])] or self.data[:]
        self.has_decoder = bool(decoder)
        self.padding = None if padding is None else self._read_padding(padding, decoder)
        if padding is None:
            # A mask of another shape also covers a cache, or belongs to another input.
            with suppress(UsageError):
                self.padding = self._padding_from_mask(decoder)
        self.most_probes = MOST_PROBES
        self._full_rows: torch.Tensor | None = None
        wanted: dict[Code, object] = {
            "batch_leak": batch_dim,
            "future_leak": causal_dim,
            "padding_leak": self.padding,
        }
        self.asked = [code for code, given in wanted.items() if given is not None]

    def _padding_from_mask(self, decoder: Sequence[Named]) -> tuple[int, torch.Tensor] | None:
        if (padded := padding_in(self.inputs)) is None:
            return None
        # Of a picture and a text, the mask is about the text.
        shapes = (tuple(padded.shape), tuple(padded.shape)[::-1])
        self._padded.sort(key=lambda it: tuple(it[1].shape[: padded.dim()]) not in shapes)
        return self._read_padding(padded, decoder)

    @property
    def padded_inputs(self) -> list[torch.Tensor]:
        return self._matching(self._padded, self.padding[0]) if self.padding else []

    @property
    def by_row_and_position(self) -> list[torch.Tensor]:
        """The matrices that are known not to be by position and position."""
        whole = (tensor for _, tensor in self.inputs if not tensor.is_floating_point())
        masks = [tensor for _, tensor in padding_masks(self.inputs)]
        return [*masks, *(it for it in whole if it.dtype != torch.bool or self._is_padding(it))]

    def _is_padding(self, mask: torch.Tensor) -> bool:
        padded = self.padding[1] if self.padding else None
        return padded is not None and any(mask.cpu().equal(it) for it in (padded, ~padded))

    def protect_only_full_rows(self, masks: Sequence[torch.Tensor]) -> None:
        """For masks of unknown meaning: a row in which none of them varies has no padding."""
        self._full_rows = torch.ones(self.rows, 1, dtype=torch.bool, device="cpu")
        for mask in masks:
            mask = mask.squeeze() if mask.dim() > 2 else mask
            mask = mask.T if mask.shape[::-1] == (self.rows, self._length()) != mask.shape else mask
            if mask.shape == (self.rows, self._length()) and not _looks_like_data(mask):
                self._full_rows &= (mask == mask[:, :1]).all(1, keepdim=True).cpu()

    @cached_property
    def row_masks(self) -> list[torch.Tensor]:
        """The masks, lengths and labels that surely have an entry for each row."""
        if self.data[0][1].shape.count(self.rows) != 1:
            return []
        data = {id(tensor) for _, tensor in self.data}
        return [
            tensor
            for name, tensor in self.inputs
            if id(tensor) not in data and tensor.shape.count(self.rows) == 1
            if self.rows in (tensor.shape[0], *tensor.shape[self._batch_dim or 0 :][:1])
            if "mask" in name or not tensor.is_floating_point()
        ]

    @property
    def doubt(self) -> str:
        """What to try first, if `padding` seems to be true at the real positions."""
        for name, tensor in self.inputs:
            is_mask = name == "attention_mask"
            if is_mask and self.padding and torch.equal(tensor.cpu() == 1, self.padding[1]):
                return "pass padding=attention_mask == 0, since padding is true where padded"
        return ""

    def why_not(self, code: Code) -> str:
        """Why these inputs cannot show this leak, or "" if they can."""
        if code == "batch_leak":
            return "the batch has one row" if self.rows < 2 else ""
        if code == "future_leak":
            if self._full_rows is not None and not self._full_rows.any():
                return "it is not known which positions are padded"
            return "there is one position" if self._length() < 2 else ""
        assert self.padding is not None
        return "" if self.padding[1].any() else "nothing is padded"

    def probes(self, code: Code, rows_are_independent: bool) -> Iterator[Probe]:
        if code == "batch_leak":
            inputs = self._matching(self.data, None)
            rows = torch.arange(self.rows, device="cpu")[:, None]
            # These show what leaks into the first row, out of it, and among the others.
            for changed in (rows > 0, rows == 0, rows % 2 == 1)[: self._batch_probes()]:
                yield Probe(code, inputs, self._batch_dim, None, changed, ~changed)
        elif code == "future_leak":
            yield from self._future_probes(rows_are_independent)
        elif self.padding is not None:
            dim, padded = self.padding
            yield Probe(code, self.padded_inputs, self._batch_dim, dim, padded, ~padded)

    def _batch_probes(self) -> int:
        return min(self.rows, 2 if "future_leak" in self.asked else 3) if self.rows > 1 else 0

    def _future_probes(self, rows_are_independent: bool) -> Iterator[Probe]:
        """Each row is cut after some position. Independent rows can each try another cut."""
        length, dim = self._length(), self._causal_dim
        inputs = self._matching(self._causal, dim)
        # An even cut lies inside a pooled pair or a chunk, where a leak may hide.
        favourites = [min(length // 2 & ~1, length - 2), 0, length - 2]
        rest = torch.randperm(length - 1, generator=torch.Generator().manual_seed(0), device="cpu")
        order = list(dict.fromkeys([*favourites, *rest.tolist()]))
        width = self.rows if rows_are_independent else 1
        real = self._real_positions(length)
        positions = torch.arange(length, device="cpu")
        count = (
            self.most_probes
            - self._batch_probes() * ("batch_leak" in self.asked)
            - (self.padding is not None)
        )
        for start in range(0, len(order), width)[:count]:
            cuts = torch.tensor([order[(start + row) % len(order)] for row in range(width)])
            earliest = real.int().argmax(1) if rows_are_independent else real.int().argmax(1).max()
            changed = positions > torch.maximum(cuts.cpu(), earliest)[:, None]
            yield Probe("future_leak", inputs, self._batch_dim, dim, changed, ~changed & real)

    def _real_positions(self, length: int) -> torch.Tensor:
        """A padded position that sees nothing is often made to see everything, which is no leak."""
        for_decoder = self._causal is not self.data
        if self.padding is not None and not for_decoder and self.padding[0] == self._causal_dim:
            return ~self.padding[1]
        if self._full_rows is not None:
            return self._full_rows.expand(-1, length)
        for name, mask in padding_masks(self.inputs, for_decoder):
            if mask.shape == (self.rows, length) and (padded := padded_by(name, mask)) is not None:
                return ~padded.cpu()
        return torch.ones(1, length, dtype=torch.bool, device="cpu")

    def _length(self) -> int:
        return self._causal[0][1].shape[self._causal_dim or 0]

    def _matching(self, inputs: Sequence[Named], position_dim: int | None) -> list[torch.Tensor]:
        """The inputs that have the first one's rows and positions."""
        first = inputs[0][1]
        dims = [dim for dim in (self._batch_dim, position_dim) if dim is not None]
        return [
            tensor
            for _, tensor in inputs
            if all(dim < tensor.dim() and tensor.shape[dim] == first.shape[dim] for dim in dims)
        ]

    def _read_padding(self, padding: Any, decoder: Sequence[Named]) -> tuple[int, torch.Tensor]:
        """The axis of the positions, and the padding by row and position."""
        try:
            mask = torch.as_tensor(padding).cpu()
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(f"padding is a tensor that is true where padded: {error}") from error
        if not ((mask == 0) | (mask == 1)).all():
            raise UsageError(
                "padding is true where padded, and false elsewhere; it has other values"
            )
        name, first = self._padded[0]
        mask = mask.bool()[None] if mask.dim() == 1 else mask.bool()
        dims = range(first.dim()) if self._causal_dim is None or decoder else [self._causal_dim]
        for dim in dims if mask.dim() == 2 else ():
            in_order = (mask, mask.T) if (self._batch_dim or 0) <= dim else (mask.T, mask)
            for padded in in_order if dim != self._batch_dim else ():
                if len(padded) in (1, self.rows) and padded.shape[1] == first.shape[dim]:
                    if padded.all():
                        raise UsageError("padding is true where padded, and it is true everywhere")
                    return dim, padded
        raise UsageError(
            f"padding has shape {list(torch.as_tensor(padding).shape)}, which is not the rows and "
            f"positions of {name}, of shape {list(first.shape)}"
        )


def _axis(keyword: str, dim: object, given: Named) -> int | None:
    name, tensor = given
    if dim is None:
        return None
    if isinstance(dim, bool) or not isinstance(dim, int):
        raise UsageError(f"{keyword} is an axis of the input or None, not {dim!r}")
    if not -tensor.dim() <= dim < tensor.dim():
        raise UsageError(f"{keyword}={dim} is no axis of {name}, of shape {list(tensor.shape)}")
    return dim % tensor.dim()


def _looks_like_data(tensor: torch.Tensor) -> bool:
    """A further input with two values is a mask, and a vector of integers holds lengths."""
    if tensor.is_complex():
        return True
    if tensor.dtype == torch.bool or not (tensor.is_floating_point() or tensor.dim() > 1):
        return False
    low, high = tensor.aminmax()
    return not bool(((tensor == low) | (tensor == high)).all())
