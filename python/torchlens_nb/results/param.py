"""A parameter, or another tensor that the run found already there."""

from typing import TYPE_CHECKING

import torch

from torchlens_nb.analysis.contributions import Contribution, Quantity, contributions_to
from torchlens_nb.analysis.replay import has_changed, weight_as_read
from torchlens_nb.arrays.stats import Stats, stats_of
from torchlens_nb.cards.blocks import Card, Sheet, render
from torchlens_nb.cards.records import param_sheet, with_picture
from torchlens_nb.records.schema import ParamKind, Shape
from torchlens_nb.results.base import Handle, keys_of

if TYPE_CHECKING:
    from torchlens_nb.results.trace import Trace


class Param(Handle):
    """A parameter, buffer or constant. Its value is live: it follows the model."""

    def __init__(self, trace: "Trace", index: int) -> None:
        super().__init__(trace, index)
        self.index = index
        self.record = trace.recording.document.params[index]

    @property
    def address(self) -> str:
        return self.record.address

    @property
    def kind(self) -> ParamKind:
        return self.record.kind

    @property
    def shape(self) -> Shape:
        return tuple(self.record.shape)

    @property
    def dtype(self) -> torch.dtype | None:
        return getattr(torch, self.record.dtype, None)

    @property
    def value(self) -> torch.Tensor:
        return self.recording.slot("param", self.index).get(self.address)

    @property
    def initial_value(self) -> torch.Tensor:
        """The value that the run found, even if the run went on to change it, as a step does."""
        return weight_as_read(self.recording, self.index)

    @property
    def grad(self) -> torch.Tensor:
        return self.recording.slot("param_grad", self.index).get(f"the gradient of {self.address}")

    @property
    def contributions(self) -> list[Contribution]:
        """The part of `grad` that came back from each use, as of a tied weight."""
        return contributions_to(self.recording, Quantity("param", self.index))

    @property
    def changed(self) -> bool:
        """Whether it has been written since the capture."""
        live = self.recording.slot("param", self.index)
        return live.changed or has_changed(self.recording, self.index)

    @property
    def used_by(self) -> tuple[str, ...]:
        """The labels of the ops that read it."""
        ops = self.recording.document.ops
        return tuple(ops[index].label for index in self.recording.users_of[self.index])

    def stats(self) -> Stats:
        """Statistics of the value as it is now. Its card shows them until it changes."""
        return stats_of(self.recording.slot("param", self.index), self.address)

    def card(self, root: str | None = None, *, picture: bool = False) -> Card:
        """The card. With `picture` it also draws the whole value, wherever that is kept."""
        if not picture:
            return super().card(root)
        slot = self.recording.slot("param", self.index)
        return render(lambda: with_picture(self._sheet(root), slot))

    def _sheet(self, root: str | None) -> Sheet:
        return param_sheet(keys_of(self.trace, root), self.index)

    def __repr__(self) -> str:
        return f"<Param {self.address} {self.record.dtype}{list(self.shape)}>"
