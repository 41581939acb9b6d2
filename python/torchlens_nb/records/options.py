"""The settings of a capture."""

import os
from dataclasses import dataclass
from typing import Literal

from torchlens_nb.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class CaptureOptions:
    """Settings for `trace` and `record`.

    on_error: "raise" the model's exception, with `partial_log`, or "return" the failed trace.
    restore_state: put buffers and random state back afterwards.
    max_saved_bytes: the memory that saved values may take on each device. By default, half of
        what is free there.
    spill_dir: a directory for the values that are past that budget.
    track_inputs: with `backward=`, also give gradients to float inputs that do not require one.
    """

    on_error: Literal["raise", "return"] = "raise"
    restore_state: bool = False
    max_saved_bytes: int | None = None
    spill_dir: str | os.PathLike[str] | None = None
    track_inputs: bool = True

    def __post_init__(self) -> None:
        if self.on_error not in ("raise", "return"):
            raise UsageError(f'on_error is "raise" or "return", not {self.on_error!r}')
        budget = self.max_saved_bytes
        if budget is not None and not (isinstance(budget, int | float) and budget >= 0):
            raise UsageError(f"max_saved_bytes is a number of bytes, 0 or more, not {budget!r}")
