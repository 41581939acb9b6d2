"""The same model pairs go through Python's matcher and the viewer's, which may know less."""

import json
import random
import subprocess
from pathlib import Path

import msgspec
import pytest
import torch
from torch import nn

import torchlens_nb as tl
from tests.export.snapshot_models import Block, Net, thread_on
from torchlens_nb.questions.compare.view.graphs import View, view_of
from torchlens_nb.records.notes import Notes
from torchlens_nb.records.validate import targets_of

JS = Path(__file__).parents[2] / "js"
ESBUILD = JS / "node_modules/.bin/esbuild"
pytestmark = [
    pytest.mark.skipif(not ESBUILD.exists(), reason="needs the packages of js/"),
    pytest.mark.filterwarnings("ignore:different_models"),
]
SCRIPT = """
    import { Carrier } from "./src/viewer/carry";
    import { compareSnapshots } from "./src/viewer/changes";
    import { Graph, Pairs } from "./src/viewer/pairs";
    const cases = JSON.parse(require("fs").readFileSync(0, "utf8"));
    console.log(JSON.stringify(cases.map(([before, after]) => {
        const pairs = new Pairs([new Graph(before), new Graph(after)]);
        return { view: compareSnapshots(pairs), notes: new Carrier(pairs).notes(before.notes) };
    })));
"""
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


def edited_at_random(seed):
    draw, kinds = random.Random(seed), [*LAYERS, *OPS]
    before = draw.choices(draw.sample(kinds, draw.randint(2, 8)), k=draw.randint(2, 7))
    after = before[:]
    for _ in range(draw.randint(1, 2)):
        at = draw.randrange(len(after) + 1)
        moved = after[at : at + draw.randint(0, 1)]
        del after[at : at + len(moved)]
        at = draw.choice([at, draw.randrange(len(after) + 1)])
        after[at:at] = draw.choice([[], moved, [draw.choice(kinds)], [draw.choice(before)]])
    return Chain(before), Chain(after)


# With the kinds of record that the viewer must find when both files have fingerprints.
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
    "a block less": (*chains("block block", "block"), {"in before", "in after", "operand"}),
}
# The last few are pairs on which a bolder viewer would contradict Python.
SEEDS = (*range(50), 123, 130, 152, 254, 264, 333)
PAIRS = KNOWN | {f"seed {seed}": (*edited_at_random(seed), None) for seed in SEEDS}


def with_a_note_on_everything(log):
    recording = log.recording
    targets = targets_of(recording)
    threads = [thread_on(kind, key) for kind in ("op", "call", "param") for key in targets[kind]]
    ops = recording.document.ops
    threads += [thread_on("edge", op.label, ops[at].label) for op in ops for at in op.parents]
    log.notes = Notes(threads=tuple(threads))
    return log


class Answer(msgspec.Struct):
    view: View
    notes: Notes


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """For each pair, Python's answer, and the viewer's with and without fingerprints."""
    folder = tmp_path_factory.mktemp("pairs")
    python, cases = [], []
    for number, (*models, _) in enumerate(PAIRS.values()):
        old, new = (tl.trace(model, torch.ones(2, 4), save="none") for model in models)
        paths = [folder / f"{number}{side}" for side in "ab"]
        tl.export.snapshot(with_a_note_on_everything(old), paths[0])
        old, new = tl.load(paths[0]), tl.load(tl.export.snapshot(new, paths[1]))
        new.carry_notes(old)
        python.append(Answer(view_of(tl.compare(old, new).diff), new.notes))
        before, after = (json.loads(path.read_text("utf-8")) for path in paths)
        cases += [(before, after), (before | {"fingerprints": None}, after)]

    def run(command, given):
        options = {"cwd": JS, "capture_output": True, "encoding": "utf-8"}
        done = subprocess.run(command, input=given, check=False, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    (folder / "match.js").write_text(run([ESBUILD, "--bundle", "--platform=node"], SCRIPT), "utf-8")
    answers = run(["node", folder / "match.js"], json.dumps(cases))
    viewer = msgspec.json.decode(answers, type=list[Answer])
    return dict(zip(PAIRS, zip(python, viewer[::2], viewer[1::2], strict=True), strict=True))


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
        if b.status != "target ambiguous" and (a.label, a.status) != (b.label, b.status):
            yield f"{a.original.label} is {a.label} ({a.status}), not {b.label} ({b.status})"


def test_the_viewer_never_contradicts_python(results):
    found = {
        f"{name}, {files}": wrong
        for name, (python, *answers) in results.items()
        for files, viewer in zip(("with fingerprints", "without"), answers, strict=True)
        if (wrong := [*contradictions(python, viewer)])
    }
    assert found == {}


@pytest.mark.parametrize("name", KNOWN)
def test_the_viewer_finds_plain_changes(name, results):
    _, viewer, _ = results[name]
    assert {entry.kind for entry in viewer.view.entries} == KNOWN[name][2]


def test_a_file_without_fingerprints_is_matched_too(results):
    for name in ("the same", "a layer more", "an op less", "wider", "shifted", "an argument"):
        assert results[name][2] == results[name][1]
