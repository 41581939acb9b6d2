"""One tensor result of one call, and the passes of one place in the model."""

from typing import TYPE_CHECKING, NoReturn

import torch

from torchlens_nb.analysis.attention import attention_pattern
from torchlens_nb.analysis.contributions import Contribution, contributions
from torchlens_nb.arrays.stats import Stats, stats_of
from torchlens_nb.cards.blocks import Card, Sheet, render
from torchlens_nb.cards.records import layer_sheet, op_sheet, with_picture
from torchlens_nb.records.schema import Shape, Source
from torchlens_nb.records.wording import counted
from torchlens_nb.results.base import Handle, keys_of
from torchlens_nb.results.param import Param

if TYPE_CHECKING:
    from torchlens_nb.results.trace import Trace


class Op(Handle):
    """An op, an input, an output or the call that failed."""

    def __init__(self, trace: "Trace", index: int) -> None:
        super().__init__(trace, index)
        self.index = index
        self.record = trace.recording.document.ops[index]

    @property
    def label(self) -> str:
        return self.record.label

    @property
    def func_name(self) -> str:
        return self.record.func

    @property
    def parents(self) -> tuple[str, ...]:
        ops = self.recording.document.ops
        return tuple(ops[index].label for index in self.record.parents)

    @property
    def children(self) -> tuple[str, ...]:
        ops = self.recording.document.ops
        return tuple(ops[index].label for index in self.recording.children[self.index])

    @property
    def module(self) -> str:
        """The address of the innermost module that was running; "" at the root."""
        return self.recording.module_of(self.record).address

    @property
    def shape(self) -> Shape | None:
        """None for the failed call and for ragged tensors."""
        return None if self.record.shape is None else tuple(self.record.shape)

    @property
    def dtype(self) -> torch.dtype | None:
        return getattr(torch, self.record.dtype, None)

    @property
    def device(self) -> str:
        return self.record.device

    @property
    def source(self) -> Source | None:
        """The line that made the call: `file`, `line`, `function` and `text`."""
        return self.record.source

    @property
    def is_input(self) -> bool:
        return self.record.kind == "input"

    @property
    def is_output(self) -> bool:
        return self.record.kind == "output"

    @property
    def is_inplace(self) -> bool:
        return self.record.mutates is not None

    @property
    def intervention(self) -> str:
        """What an intervention did to the value, or ""."""
        return self.record.intervention

    @property
    def params(self) -> tuple[Param, ...]:
        return tuple(found for found in self._stored() if found.kind == "parameter")

    @property
    def buffers(self) -> tuple[Param, ...]:
        """The buffers and other constants that it read."""
        return tuple(found for found in self._stored() if found.kind != "parameter")

    @property
    def seconds(self) -> float | None:
        """From `tl.profile`, like the next two. They are None in any other trace."""
        return self.record.seconds

    @property
    def backward_seconds(self) -> float | None:
        return self.record.backward_seconds

    @property
    def saved_for_backward_bytes(self) -> int | None:
        """Memory that several ops save counts at the first."""
        return self.record.saved_for_backward_bytes

    @property
    def has_saved_activation(self) -> bool:
        return self.recording.slot("op", self.index).missing is None

    @property
    def out(self) -> torch.Tensor:
        """The saved value itself, detached. Clone it before writing to it."""
        return self.recording.slot("op", self.index).get(self.label)

    @property
    def grad(self) -> torch.Tensor:
        return self.recording.slot("op_grad", self.index).get(f"the gradient of {self.label}")

    @property
    def contributions(self) -> list[Contribution]:
        """The part of `grad` that came back from each consumer."""
        return contributions(self.recording, self.index)

    def stats(self) -> Stats:
        """Statistics of the value, whatever its size and wherever it is kept."""
        return stats_of(self.recording.slot("op", self.index), self.label)

    def attention_pattern(self) -> torch.Tensor:
        """The weights of a fused attention op, reconstructed from its saved operands."""
        return attention_pattern(self.recording, self.index)

    def card(self, root: str | None = None, *, picture: bool = False) -> Card:
        """The card. With `picture` it also draws the whole value, wherever that is kept."""
        if not picture:
            return super().card(root)
        slot = self.recording.slot("op", self.index)
        return render(lambda: with_picture(self._sheet(root), slot))

    def _sheet(self, root: str | None) -> Sheet:
        return op_sheet(keys_of(self.trace, root), self.index)

    def _stored(self) -> list[Param]:
        read = dict.fromkeys(arg.param for arg in self.record.args)
        return [Param(self.trace, index) for index in read if index is not None]

    def __repr__(self) -> str:
        tensor = "" if self.shape is None else f" {self.record.dtype}{list(self.shape)}"
        return f"<Op {self.label}{tensor}{f' in {self.module}' if self.module else ''}>"


class Layer(Handle):
    """One place in a module, with an op for each time it ran."""

    def __init__(self, trace: "Trace", label: str, indices: tuple[int, ...]) -> None:
        super().__init__(trace, indices)
        layers = {trace.recording.document.ops[index].layer for index in indices}
        # A module's calls may end in different places; then its address is their only name.
        self.label = layers.pop() if len(layers) == 1 else label
        self.indices = indices
        # The key that gives these very passes, which a layer's label may not.
        self._key = label

    @property
    def ops(self) -> tuple[Op, ...]:
        return tuple(Op(self.trace, index) for index in self.indices)

    @property
    def num_passes(self) -> int:
        return len(self.indices)

    def stats(self) -> tuple[Stats, ...]:
        """The statistics of each pass."""
        return tuple(op.stats() for op in self.ops)

    def _sheet(self, root: str | None) -> Sheet:
        keys = keys_of(self.trace, root)
        key = keys.of(self._key, ".layers" if self.num_passes == 1 else "")
        return layer_sheet(keys, self.label, key, self.indices)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            if name.startswith("_") or not hasattr(Op, name):
                raise AttributeError(f"'Layer' object has no attribute {name!r}")
            raise AttributeError(
                f"{self!r} has a separate {name} for each pass; "
                f"use .ops[0].{name}, or a key with a pass, such as {self.ops[0].label!r}"
            )

    def __repr__(self) -> str:
        return f"<Layer {self.label}, {counted(self.num_passes, 'pass', 'passes')}>"
