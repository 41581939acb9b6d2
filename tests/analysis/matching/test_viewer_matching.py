"""The same model pairs go through Python's matcher and the viewer's, which may know less."""

from pathlib import Path

import pytest
import torch
from torch import nn

import torchlens_nb as tl
from tests.analysis.matching.viewer import Answer, in_the_viewer, needs_node
from tests.export.snapshot_models import NOTES, Block, Net, thread_on, trace_net
from torchlens_nb.questions.compare.view.graphs import view_of
from torchlens_nb.records.notes import Notes
from torchlens_nb.records.validate import targets_of

pytestmark = [needs_node, pytest.mark.filterwarnings("ignore:different_models")]
LAYERS = {
    "linear": lambda: nn.Linear(4, 4),
    "unbiased": lambda: nn.Linear(4, 4, bias=False),
    "norm": lambda: nn.LayerNorm(4),
    "block": Block,
    "wide": lambda: Block(8),
    "act": nn.ReLU,
    "gelu": nn.GELU,
    "drop": nn.Dropout,
    "same": nn.Identity,
}
OPS = {
    "tanh": lambda x, first: x.tanh(),
    "relu": lambda x, first: x.relu(),
    "double": lambda x, first: x * 2,
    "triple": lambda x, first: x * 3,
    "skip": lambda x, first: x + first,
    "twice": lambda x, first: x + x,
    "inplace": lambda x, first: x.clone().mul_(2),
}


class Chain(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        self.layers = nn.ModuleList(LAYERS[step]() for step in steps if step in LAYERS)

    def forward(self, x):
        first, layers = x, iter(self.layers)
        for step in self.steps:
            x = OPS[step](x, first) if step in OPS else next(layers)(x)
        return x


def chains(before, after):
    return Chain(before.split()), Chain(after.split())


def tied():
    model = Chain(["linear", "act", "linear"])
    model.layers[2].weight = model.layers[0].weight
    return model


# With the kinds of record that the viewer must find.
KNOWN = {
    "the same": (Net(), Net(), set()),
    "a layer more": (Net(), Net(norm=True), {"added"}),
    "an op less": (Net(), Net(squash=False), {"removed"}),
    "wider": (Net(), Net(width=8), {"resized", "shape"}),
    "renamed": (Net(), Net(block="body"), {"in before", "in after", "operand"}),
    "shifted": (*chains("linear act linear", "norm linear act linear"), {"added"}),
    "a second call": (*chains("relu linear", "relu double relu linear"), {"added"}),
    "an argument": (*chains("linear double", "linear triple"), {"arguments"}),
    "another op": (*chains("linear tanh norm", "linear relu norm"), {"replaced"}),
    "another class": (*chains("linear act norm", "linear gelu norm"), {"class"}),
    "a row with one block changed, beside a new layer": (
        *(
            nn.Sequential(Block(), Block(width), Block(), *more)
            for width, more in ((4, []), (8, [nn.ReLU()]))
        ),
        {"resized", "shape", "added"},
    ),
    "rewired": (*chains("tanh skip", "tanh twice"), {"rewired"}),
    "tied": (Chain(["linear", "act", "linear"]), tied(), {"tied"}),
    "eval": (*(Chain(["drop"]).train(mode) for mode in (True, False)), {"mode"}),
    "a block less": (*chains("block block", "block"), {"removed"}),
    "a block more in a loop": (*chains("block skip block skip", "block skip " * 3), {"added"}),
}


def with_a_note_on_everything(log):
    recording = log.recording
    targets = targets_of(recording)
    threads = [thread_on(kind, key) for kind in ("op", "call", "param") for key in targets[kind]]
    ops = recording.document.ops
    threads += [thread_on("edge", op.label, ops[at].label) for op in ops for at in op.parents]
    log.notes = Notes(threads=tuple(threads))
    return log


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """For each pair, Python's answer, and the viewer's."""
    folder = tmp_path_factory.mktemp("pairs")
    python, cases = [], []
    for number, (*models, _) in enumerate(KNOWN.values()):
        old, new = (tl.trace(model, torch.ones(2, 4), save="none") for model in models)
        paths = [folder / f"{number}{side}" for side in "ab"]
        tl.export.snapshot(with_a_note_on_everything(old), paths[0])
        old, new = tl.load(paths[0]), tl.load(tl.export.snapshot(new, paths[1]))
        new.carry_notes(old)
        python.append(Answer(view_of(tl.compare(old, new).diff), new.notes))
        cases.append(paths)
    return dict(zip(KNOWN, zip(python, in_the_viewer(cases), strict=True), strict=True))


def ops_in(view, side, *, kinds=(), sections=()):
    entries = [it for it in view.entries if it.kind in kinds or it.section in sections]
    return {op for entry in entries for op in getattr(entry, side)}


def contradictions(python, viewer):
    theirs, mine = python.view, viewer.view
    paired = {after for after, before in enumerate(mine.partners) if before >= 0}
    for op in paired:
        if mine.partners[op] != theirs.partners[op]:
            yield f"op {op} has another partner"
    for side, kind in (("before", "removed"), ("after", "added")):
        for op in ops_in(mine, side, kinds=[kind]) - ops_in(theirs, side, kinds=[kind]):
            yield f"op {op} was not {kind}"
    changed = ("computation", "wiring", "observation")
    was, found = (ops_in(view, "after", sections=changed) & paired for view in (theirs, mine))
    for op in (was ^ found) - ops_in(mine, "after", sections=["unmatched"]):
        yield f"op {op} is changed on one side only"
    for a, b in zip(python.notes.anchors(), viewer.notes.anchors(), strict=True):
        if (a.lost or a) != (b.lost or b):
            yield f"{a} is not {b}"


@pytest.mark.parametrize("name", KNOWN)
def test_the_viewer_finds_plain_changes_as_python_does(name, results):
    python, viewer = results[name]
    assert {entry.kind for entry in viewer.view.entries} == KNOWN[name][2]
    assert [*contradictions(python, viewer)] == []


def test_a_shorter_row_is_one_block_less_though_not_which(results):
    (entry,) = results["a block less"][1].view.entries
    assert entry.subject == "one Block among layers.0 to layers.1"
    assert entry.detail.startswith("2 became 1.")
    assert "guess" in entry.detail


def test_notes_that_the_first_release_carried_open_whole_and_are_carried_on(tmp_path):
    kept = Path(__file__).with_name("carried-1.lens.json")
    stored = tl.load(kept).notes
    assert stored.writings() == NOTES.writings()
    same = trace_net(norm=True, squash=False)
    (viewer,) = in_the_viewer([(kept, tl.export.snapshot(same, tmp_path / "same.json"))])
    assert same.carry_notes(kept) == {"unchanged": 3, "context changed": 3, "target missing": 1}
    assert [*same.notes.anchors()] == [*viewer.notes.anchors()] == [*stored.anchors()]
