"""Runs the viewer's matcher in Node."""

import json
import subprocess
from functools import cache
from pathlib import Path

import msgspec
import pytest

from torchlens_nb.questions.compare.view.graphs import ComparisonView
from torchlens_nb.records.notes import Notes

JS = Path(__file__).parents[3] / "js"
ESBUILD = JS / "node_modules/.bin/esbuild"
needs_node = pytest.mark.skipif(not ESBUILD.exists(), reason="needs the packages of js/")
SCRIPT = """
    import { Carrier } from "./src/viewer/carry";
    import { compareSnapshots } from "./src/viewer/changes";
    import { Graph } from "./src/viewer/graph";
    import { Pairs } from "./src/viewer/pairs";
    console.log(JSON.stringify(CHAINS.map(([first, ...later]) => {
        let [notes, pairs] = [first.notes];
        for (const next of later) {
            pairs = new Pairs([pairs?.graphs[1] ?? new Graph(first), new Graph(next)]);
            notes = new Carrier(pairs).notes(REOPEN ? structuredClone(notes) : notes);
        }
        return { view: compareSnapshots(pairs), notes };
    })));
"""


class Answer(msgspec.Struct):
    view: ComparisonView
    notes: Notes


def _run(command, given):
    options = {"cwd": JS, "capture_output": True, "encoding": "utf-8"}
    done = subprocess.run(command, input=given, check=False, **options)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


@cache
def _bundle():
    return _run([ESBUILD, "--bundle", "--platform=node"], SCRIPT)


def in_the_viewer(chains, *, reopen=False):
    """For each chain of snapshot files: the first one's notes in the last, and the last change.

    With `reopen`, the notes are downloaded and opened again after each update.
    """
    texts = json.dumps([[Path(path).read_text("utf-8") for path in chain] for chain in chains])
    given = f"const CHAINS = {texts}.map((chain) => chain.map((it) => JSON.parse(it)));\n"
    given += f"const REOPEN = {json.dumps(reopen)};\n"
    return msgspec.json.decode(_run(["node", "-"], given + _bundle()), type=list[Answer])
