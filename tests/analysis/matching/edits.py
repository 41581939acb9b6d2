"""Seeded random models and one random edit of each, in which every op's identity is known."""

import dataclasses
import itertools
import random
import runpy
from collections import Counter

import torch
from torch import nn

import torchlens_nb as tl
from tests.export.snapshot_models import Block

# How each is made, and how many ops it runs.
MODULES = {
    "linear": (lambda: nn.Linear(4, 4), 1),
    "block": (Block, 4),
    "stack": (lambda: nn.Sequential(nn.Linear(4, 4), nn.GELU()), 2),
    "norm": (lambda: nn.LayerNorm(4), 1),
    "relu": (nn.ReLU, 1),
    "tanh": (nn.Tanh, 1),
}
WEIGHTED = ["linear", "block", "stack"]
# Statements, and how many ops each runs beside its module's. `act` is one module for all of them.
AROUND_A_MODULE = {"M(x)": 0, "x + M(x)": 1, "self.act(M(x))": 1, "M(x * 2).tanh()": 2}
BARE = {"self.act(x)": 1, "x.relu()": 1, "x * 2": 1, "x * 3": 1, "x + first": 1, "x.sin().exp()": 2}
STYLES = ("lines", "sequential", "loop")
EDITS = ("insert", "delete", "delete and append", "swap", "move", "replace")


@dataclasses.dataclass(eq=False)
class Step:
    name: str
    statement: str
    kind: str | None

    def __post_init__(self):
        make, inside = MODULES.get(self.kind, (lambda: None, 0))
        self.module, self.ops = make(), inside + (AROUND_A_MODULE | BARE)[self.statement]

    def __repr__(self):
        return self.statement.replace("M", f"{self.kind}_{self.name}")


@dataclasses.dataclass
class Edit:
    style: str
    what: str
    before: list[Step]
    after: list[Step]

    def is_visible(self, weights):
        """Whether the traces can show it. An edit that only exchanges like parts leaves no sign."""

        def looks(steps, others):
            known = set(others) if weights else ()
            named = self.style == "lines"
            # The only module of its kind is the same one, also when it has been initialised again.
            likes = {step.kind for step in steps if step in known}
            return [
                (
                    step.statement,
                    step.kind,
                    step.kind and (named or step.kind in likes & {*WEIGHTED}) and step.name,
                )
                for step in steps
            ]

        return looks(self.before, self.after) != looks(self.after, self.before)


def edited_at_random(seed):
    draw, names = random.Random(seed), (f"m{number}" for number in itertools.count())
    torch.manual_seed(seed)
    style, what = STYLES[seed % len(STYLES)], draw.choice(EDITS)
    kinds = draw.sample(WEIGHTED, draw.randint(1, 2))
    if style == "lines":
        shapes = [*itertools.product(AROUND_A_MODULE, kinds)] + [(it, None) for it in BARE]
        shapes = draw.sample(shapes, draw.randint(2, 5))
    elif style == "sequential":
        shapes = [("M(x)", it) for it in kinds + draw.sample([*MODULES], draw.randint(0, 3))]
    else:
        shapes = [*itertools.product([draw.choice([*AROUND_A_MODULE])], kinds)]

    def step(shape=None):
        return Step(next(names), *(shape or draw.choice(shapes)))

    before = [step() for _ in range(draw.randint(3, 8))]
    after, (i, j) = before[:], draw.sample(range(len(before)), 2)
    if what == "insert":
        after.insert(draw.randint(0, len(after)), step())
    elif what == "swap":
        after[i], after[j] = after[j], after[i]
    elif what == "move":
        after.insert(j, after.pop(i))
    elif what == "replace":
        after[i] = step(("M(x)", "norm") if style != "loop" else None)
    else:
        del after[i]
        after += [step()] * (what == "delete and append")
    return Edit(style, what, before, after)


def trace_steps(style, steps, file):
    """Writes the model's code to `file`, so that each statement has a line and a text."""
    if style == "sequential":
        return tl.trace(nn.Sequential(*(step.module for step in steps)), torch.ones(2, 4))
    if style == "loop":
        body = [f"for layer in self.layers: x = {steps[0].statement.replace('M', 'layer')}"]
        children = {"layers": nn.ModuleList(step.module for step in steps)}
    else:
        body = [f"x = {step.statement.replace('M', f'self.{step.name}')}" for step in steps]
        children = {step.name: step.module for step in steps if step.module}
    file.write_text("\n    ".join(["def forward(self, x):", "first = x", *body, "return x"]))
    model = type("Net", (nn.Module,), {"forward": runpy.run_path(file)["forward"]})()
    for name, child in (children | {"act": nn.ReLU()}).items():
        model.add_module(name, child)
    return tl.trace(model, torch.ones(2, 4))


def identities(steps, log):
    """By kind and key, what each op and each module call of the trace is."""
    recording = log.recording
    ops = ["input", *((step, nth) for step in steps for nth in range(step.ops)), "output"]
    found = {("op", op.label): it for op, it in zip(recording.document.ops, ops, strict=True)}
    nested = Counter()
    for index, call in enumerate(recording.document.calls[1:], 1):
        nested[call.start] += 1
        found["call", recording.call_key(index)] = ops[call.start], nested[call.start]
    return found
