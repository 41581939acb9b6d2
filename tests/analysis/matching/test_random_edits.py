"""Both matchers on one set of edits whose true pairing is known. RANDOM_EDITS sets how many."""

import os
from collections import Counter

import pytest
import torch
from torch import nn

import torchlens_nb as tl
from tests.analysis.matching.edits import edited_at_random, identities, trace_steps
from tests.analysis.matching.viewer import in_the_viewer, needs_node
from tests.export.snapshot_models import thread_on
from torchlens_nb.analysis.matching.notes_carry import carry_notes
from torchlens_nb.records.notes import Notes

COUNT = int(os.environ.get("RANDOM_EDITS", "24"))


class Case:
    def __init__(self, seed, folder):
        self.seed, self.edit = seed, edited_at_random(seed)
        sides = {"old": self.edit.before, "new": self.edit.after}
        self.logs = [
            trace_steps(self.edit.style, steps, folder / f"{name}{seed}.py")
            for name, steps in sides.items()
        ]
        self.was, self.now = map(identities, sides.values(), self.logs)
        self.logs[0].recording.notes = Notes(threads=tuple(thread_on(*key) for key in self.was))
        self.files = [
            tl.export.snapshot(log, folder / f"{name}{seed}.json")
            for name, log in zip(sides, self.logs, strict=True)
        ]

    def fates(self, notes):
        for identity, thread in zip(self.was.values(), notes.threads, strict=True):
            anchor, remains = thread.anchor, identity in self.now.values()
            if not anchor.lost:
                yield "followed" if self.now[anchor.kind, anchor.key] == identity else "misplaced"
            elif remains:
                yield "ambiguous" if anchor.status == "target ambiguous" else "overlooked"
            else:
                yield "gone"


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("edits")
    return [Case(seed, folder) for seed in range(COUNT)]


@pytest.fixture(scope="module")
def wrong_file(tmp_path_factory):
    log = tl.trace(nn.Conv1d(2, 2, 1), input=torch.ones(2, 4))
    return tl.export.snapshot(log, tmp_path_factory.mktemp("wrong") / "wrong.json")


def in_python(first, *later, reopen=False):
    source = tl.load(first)
    for path in later:
        log = tl.load(path)
        log.carry_notes(source)
        source = tl.load(path) if reopen else log
        source.recording.notes = log.recording.notes
    return source.notes


def check(cases, answers, *, weights, followed, faults=("misplaced", "overlooked")):
    """No note is on another op, none says that a remaining op is gone, and most have followed."""
    total, wrong = Counter(), {}
    for case, notes in zip(cases, answers, strict=True):
        if case.edit.is_visible(weights):
            total += (fates := Counter(case.fates(notes)))
            total["edits"] += 1
            if any(fates[fault] for fault in faults):
                wrong[case.seed] = fates, case.edit
    print(total)
    assert not wrong, "\n".join(map(str, wrong.items()))
    assert total["followed"] >= followed * (total.total() - total["gone"] - total["edits"])


def check_agreement(cases, python, viewer):
    """The two may differ on whether a lost target is missing or ambiguous, and on nothing else."""
    for case, *answers in zip(cases, python, viewer, strict=True):
        mine, theirs = ([it.lost or it for it in notes.anchors()] for notes in answers)
        assert mine == theirs, (case.seed, case.edit)


def test_between_traces(cases):
    answers = [carry_notes(*(log.recording for log in case.logs)) for case in cases]
    check(cases, answers, weights=True, followed=0.9)


@needs_node
def test_between_snapshots_both_matchers_are_right_and_agree(cases):
    python = [in_python(*case.files) for case in cases]
    viewer = [answer.notes for answer in in_the_viewer(case.files for case in cases)]
    for answers in (python, viewer):
        check(cases, answers, weights=False, followed=0.5)
    check_agreement(cases, python, viewer)


@needs_node
@pytest.mark.parametrize(("reopen", "followed"), [(False, 0.5), (True, 0.2)])
def test_by_way_of_a_wrong_file(cases, wrong_file, reopen, followed):
    chains = [(case.files[0], wrong_file, case.files[1]) for case in cases]
    python = [in_python(*chain, reopen=reopen) for chain in chains]
    viewer = [answer.notes for answer in in_the_viewer(chains, reopen=reopen)]
    for answers in (python, viewer):
        check(cases, answers, weights=False, followed=followed, faults=["misplaced"])
    check_agreement(cases, python, viewer)
