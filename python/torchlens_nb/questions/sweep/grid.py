"""What a sweep found, which is also what its file holds."""

from functools import cached_property
from typing import Literal

import torch
from msgspec import Struct

from torchlens_nb.cards.blocks import clip
from torchlens_nb.records.wording import counted, plural


class Grid(Struct, dict=True):
    action: str
    sites: list[str]
    over: int | None
    tokens: list[str] | None
    dtype: Literal["float32", "float64"]
    # By site and index, with one column when there is no `over`. JSON has no NaN or infinity, so a
    # number is written as Python writes it. None stands for a try that was not made.
    cells: list[list[str | None]]
    baseline_text: str
    planned: int
    # How many tries ran one at a time, and why if they were meant to be stacked.
    alone: int
    obstacle: str
    # Why no try could be made after the baseline.
    unrepeatable: str = ""

    def __post_init__(self) -> None:
        widths = {len(row) for row in self.cells}
        if len(self.cells) != len(self.sites) or len(widths) != 1:
            raise ValueError("its values do not fit its sites")
        if self.tokens is not None and {len(self.tokens)} != widths:
            raise ValueError("its values do not fit its tokens")
        self.baseline = float(self.baseline_text)
        numbers = [[float(cell or "nan") for cell in row] for row in self.cells]
        self.values = torch.tensor(numbers, dtype=getattr(torch, self.dtype), device="cpu")

    @cached_property
    def done(self) -> torch.Tensor:
        made = [[cell is not None for cell in row] for row in self.cells]
        return torch.tensor(made, dtype=torch.bool, device="cpu")

    @property
    def complete(self) -> bool:
        return int(self.done.sum()) == self.planned

    @property
    def not_finite(self) -> int:
        return int((self.done & ~(self.values - self.baseline).isfinite()).sum())

    @property
    def warnings(self) -> dict[str, str]:
        """By their codes."""
        found = {}
        if self.unrepeatable:
            found["sweep_not_repeatable"] = f"Only the baseline was measured: {self.unrepeatable}"
        elif not self.complete:
            planned = f"{self.planned:,} {plural(self.planned, 'try', 'tries')}"
            found["sweep_interrupted"] = f"Interrupted after {int(self.done.sum()):,} of {planned}"
        if self.obstacle:
            alone = counted(self.alone, "try", "tries")
            found["sweep_not_stacked"] = f"{alone} ran one at a time, because {self.obstacle}"
        return found

    @property
    def notices(self) -> tuple[str, ...]:
        tries = counted(self.not_finite, "try", "tries")
        bad = [f"The effect is not finite in {tries}"] if self.not_finite else []
        return tuple(f"{text}." for text in (*self.warnings.values(), *bad))

    def column(self, index: int, width: int = 40) -> str:
        return f"{index} {clip(self.tokens[index], width)!r}" if self.tokens else f"{index}"
