"""What a worked example consists of, before it becomes HTML or text."""

from dataclasses import dataclass, field

from torchlens_nb.questions.explain.notation import Phrase

# The sides of a chain of equalities.
Equation = tuple[Phrase, ...]


@dataclass
class Term:
    """One use of a quantity, with its local derivative (if known) and its contribution."""

    caption: str
    local: Equation
    contribution: Equation
    note: str = ""


@dataclass
class StepCard:
    key: str
    caption: str
    equation: Equation
    tags: list[str] = field(default_factory=list)
    note: str = ""
    terms: list[Term] = field(default_factory=list)
    # The keys of the cards whose numbers go straight into this adjoint.
    needs: set[str] = field(default_factory=set)


@dataclass
class WorkedExample:
    name: str
    formulas: list[Equation]
    given: list[StepCard]
    forward: list[StepCard]
    backward: list[StepCard]
    notes: list[str]
