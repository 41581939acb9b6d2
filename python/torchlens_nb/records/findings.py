"""A finding: something that looks wrong in a run whose numbers are finite.

The record reads on its own, without a document, because a training run has findings but no trace.
Only `evidence` and `numbers` come from the values of tensors, so only they are private.
"""

from msgspec import Struct

# Generates TypeScript types.


class FindingRecord(Struct, frozen=True, omit_defaults=True):
    """`what` and `advice` are sentences without a full stop, and quote no tensor value."""

    code: str
    what: str
    advice: str
    # As `linear_2_3 in head (model.py:12)`, or a module's address, or "" for the whole model.
    place: str = ""
    # The measurements in words, and the same ones by name for programs.
    evidence: str = ""
    numbers: dict[str, float] = {}
    op: int | None = None
    # Addresses, of the innermost module that holds the whole finding and of its parameters.
    module: str = ""
    params: tuple[str, ...] = ()
    # Further ops at which the same thing happens.
    also: tuple[int, ...] = ()

    @property
    def headline(self) -> str:
        return f"{self.what}, at {self.place}" if self.place else self.what

    def __str__(self) -> str:
        evidence = f" {self.evidence}." if self.evidence else ""
        return f"{self.code}: {self.headline}.{evidence} Try: {self.advice}."
