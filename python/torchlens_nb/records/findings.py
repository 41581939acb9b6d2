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
    numbers: dict[str, int | float | list[int]] = {}
    op: int | None = None
    # Addresses, of the innermost module that holds the whole finding and of its parameters.
    module: str = ""
    params: tuple[str, ...] = ()
    # Further ops at which the same thing happens.
    also: tuple[int, ...] = ()
    # The step of a training run at which it was found.
    step: int | None = None

    @property
    def headline(self) -> str:
        return f"{self.what}, at {self.place}" if self.place else self.what

    def __str__(self) -> str:
        evidence = f" {self.evidence}." if self.evidence else ""
        step = "" if self.step is None else f" (step {self.step:,})"
        advice = f" Try: {self.advice}." if self.advice else ""
        return f"{self.code}{step}: {self.headline}.{evidence}{advice}"


class RuleResult(Struct, frozen=True, omit_defaults=True):
    """What one rule found, and what kept it from looking everywhere. That quotes no value."""

    findings: tuple[FindingRecord, ...] = ()
    not_checked: str = ""


class Update(Struct, omit_defaults=True):
    """What the optimizer steps of a capture did to one trainable parameter."""

    # The class of the optimizer that holds it and stepped, or "" if none did.
    optimizer: str = ""
    # It belongs to a separate optimizer, which did not step in the capture.
    awaits_step: bool = False
    rate: float | None = None
    # A scheduler had the learning rate far below its base, as at the start of a warm-up.
    scheduled_low: bool = False
    # Whether `.grad` was set when an optimizer stepped.
    had_gradient: bool = False
    # Of a sample of its cells: how many had a gradient, how many of those changed, and the mean
    # magnitude of that gradient, which is None when it is not finite.
    pushed: int = 0
    moved: int = 0
    gradient: float | None = 0.0
    # Whether any sampled cell changed, by an optimizer or by other code.
    changed: bool = False


class Usage(Struct, omit_defaults=True):
    """How the model was put together and driven, which its ops do not show."""

    # Parameters that a module's `forward` used although no model in the capture lists them.
    unregistered: tuple[int, ...] = ()
    # The ranges of ops that ran inside a module that was in eval mode at the time.
    eval_spans: tuple[tuple[int, int], ...] = ()
    # For each optimizer step, the number of ops that had run when it ended.
    steps: tuple[int, ...] = ()
    updates: dict[int, Update] = {}
