import functools

import pytest
import torch
from torch import nn

import torchlens_nb as tl
from tests.export.snapshot_models import NOTES, Block, annotated, thread_on, trace_net
from torchlens_nb.records.notes import Notes


@pytest.fixture
def old(tmp_path):
    return tl.export.snapshot(annotated(), tmp_path / "old.lens.json")


def carry(log, old):
    return tl.load(tl.export.snapshot(log, old.with_name("new.lens.json"), notes_from=old)).notes


def fates(notes):
    return [(thread.anchor.label, thread.anchor.status) for thread in notes.threads]


def test_the_same_architecture_leaves_everything_unchanged(old):
    notes = carry(trace_net(), old)
    assert {anchor.status for anchor in notes.anchors()} == {"unchanged"}
    assert notes.views[0].camera == NOTES.views[0].camera
    assert notes.opening == "inside"
    assert [it.messages for it in notes.threads] == [it.messages for it in NOTES.threads]


def test_anchors_follow_their_ops_when_an_inserted_layer_renumbers_them(old):
    notes = carry(trace_net(norm=True), old)
    assert fates(notes) == [
        ("tanh_1_6", "unchanged"),
        ("block", "context changed"),
        ("relu_1_3 → linear_2_4", "unchanged"),
        ("head.weight", "unchanged"),
    ]
    first = notes.steps[0].selection
    assert (first.key, first.status) == ("linear_1_2", "context changed")
    assert first.original.label == "linear_1_1"
    assert notes.views[0].camera.outdated


def test_a_changed_shape_is_a_changed_context_and_the_original_is_kept(old):
    edge = carry(trace_net(width=8), old).threads[2].anchor
    assert edge.status == "context changed"
    assert edge.original.context[0] == "from relu in block: float32[2, 4]"


def test_a_removed_op_is_missing_until_it_is_put_back(old):
    assert fates(carry(trace_net(squash=False), old))[0] == ("tanh_1_5", "target missing")
    without = old.with_name("new.lens.json").rename(old.with_name("without.json"))
    still = carry(trace_net(squash=False, norm=True), without).threads[0].anchor
    assert (still.status, still.original.context[0]) == ("target missing", "tanh: float32[2, 4]")
    back = trace_net(norm=True)
    back.carry_notes(without)
    assert fates(back.notes)[0] == ("tanh_1_6", "unchanged")


@pytest.mark.filterwarnings("ignore:different_models")
@pytest.mark.parametrize("saved", [False, True])
def test_notes_outlast_a_wrong_model(old, saved):
    wrong, right, direct = (
        tl.trace(nn.Conv1d(2, 2, 1), torch.ones(2, 4)),
        *(trace_net(norm=True) for _ in "ab"),
    )
    assert wrong.carry_notes(old) == {"target missing": 7}
    right.carry_notes(tl.export.snapshot(wrong, old.with_name("wrong.json")) if saved else wrong)
    direct.carry_notes(old)
    assert fates(right.notes) == fates(direct.notes)
    assert [it.selection for it in right.notes.steps] == [it.selection for it in direct.notes.steps]


def test_a_deleted_block_is_not_found_again_in_the_one_that_took_its_place(tmp_path):
    old, shorter = stack_with_notes()
    shorter.carry_notes(old)
    longer = tl.trace(nn.Sequential(*(Block() for _ in range(3))), torch.ones(2, 4))
    longer.carry_notes(tl.export.snapshot(shorter, tmp_path / "shorter.json"))
    assert longer.notes.threads[1].anchor.lost


def test_a_changed_context_says_what_changed_and_can_change_back(old):
    wider, again = trace_net(width=8), trace_net()
    wider.carry_notes(old)
    assert wider.notes.threads[2].anchor.original.changes == (
        "was: from relu in block: float32[2, 4]",
        "now: from relu in block: float32[2, 8]",
    )
    assert again.carry_notes(wider) == {"unchanged": 7}


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.act = nn.Linear(4, 4), nn.Linear(4, 4), Block(), nn.ReLU()

    def forward(self, x, first):
        x = self.a(x)
        if first:
            x = self.act(x)
        x = self.b(x)
        x = self.act(x)
        x = self.c(x)
        return self.act(x)


def test_the_calls_of_a_shared_module_are_not_paired_by_number():
    model = Shared()
    old, new = (tl.trace(model, torch.ones(2, 4), first) for first in (True, False))
    old.notes = Notes(threads=tuple(thread_on("call", f"act:{number}") for number in (1, 2, 3)))
    new.carry_notes(old)
    assert fates(new.notes) == [
        ("act:1", "target missing"),
        ("act:1", "unchanged"),
        ("act:2", "unchanged"),
    ]
    assert [str(it) for it in tl.compare(old, new).changes] == ["removed act: ReLU, one call of it"]


def test_notes_stay_on_the_first_passes_of_a_loop_that_runs_longer():
    cell = nn.Linear(4, 4)

    def run(x, passes):
        for _ in range(passes):
            x = cell(x).tanh()
        return x

    old, new = (tl.trace(run, torch.ones(2, 4), passes) for passes in (3, 5))
    old.notes = Notes(threads=(thread_on("op", "tanh_1_2:2"),))
    new.carry_notes(old)
    assert fates(new.notes) == [("tanh_1_2:2", "unchanged")]


def test_notes_follow_branches_that_run_in_another_order(tmp_path):
    def one(x):
        q, k = x.chunk(2)
        q = q.sin().exp()
        return q - k.sin().exp()

    def other(x):
        q, k = x.chunk(2)
        k = k.sin().exp()
        return q.sin().exp() - k

    other.__code__ = other.__code__.replace(co_name="one", co_qualname=one.__qualname__)
    old, new = (tl.trace(run, torch.ones(2, 4)) for run in (one, other))
    old.notes = Notes(threads=(thread_on("op", old.find(tl.func("exp"))[0].label),))
    new.carry_notes(tl.export.snapshot(old, tmp_path / "old.json"))
    assert fates(new.notes) == [(new.find(tl.func("exp"))[1].label, "unchanged")]


def test_a_rename_is_not_guessed(old):
    notes = carry(trace_net(block="body"), old)
    assert [status for _, status in fates(notes)][1:3] == ["target missing"] * 2
    assert notes.views[0].selection.status == "target missing"


def test_an_edge_whose_ends_remain_but_are_no_longer_joined_is_missing(tmp_path):
    log = annotated(Notes(threads=(thread_on("edge", "add_1_4", "input_1"),)))
    old = tl.export.snapshot(log, tmp_path / "old.json")
    assert fates(carry(trace_net(norm=True), old)) == [("input_1 → add_1_4", "target missing")]


def test_an_op_with_several_candidates_is_ambiguous(tmp_path):
    class Scale(nn.Module):
        def forward(self, x, twice):
            return x * 3 * 4 if twice else x * 2

    log = tl.trace(Scale(), torch.ones(2), twice=False)
    log.recording.notes = Notes(threads=(thread_on("op", "mul_1_1"),))
    old = tl.export.snapshot(log, tmp_path / "old.json")
    new = tl.trace(Scale(), torch.ones(2), twice=True)
    assert fates(carry(new, old)) == [("mul_1_1", "target ambiguous")]


def stack_with_notes():
    """Three like blocks, with a discussion on the ReLU of each."""
    model = nn.Sequential(*(Block() for _ in range(3)))
    log = tl.trace(model, torch.ones(2, 4))
    log.notes = Notes(threads=tuple(thread_on("op", op.label) for op in log.find(tl.func("relu"))))
    del model[1]
    return log, tl.trace(model, torch.ones(2, 4))


@pytest.mark.parametrize("source", ["trace", "saved trace", "trace that is gone"])
def test_weights_tell_which_block_was_deleted(source, tmp_path):
    old, new = stack_with_notes()
    if source == "trace that is gone":
        del old
        new.carry_notes()
    else:
        new.carry_notes(old if source == "trace" else old.save(tmp_path / "old.tl"))
    assert fates(new.notes) == [
        ("relu_1_2", "unchanged"),
        ("relu_2_6", "target missing"),
        ("relu_2_6", "context changed"),
    ]


def test_notes_from_uses_the_weights_too(tmp_path):
    old, new = stack_with_notes()
    notes = tl.load(tl.export.snapshot(new, tmp_path / "new.json", notes_from=old)).notes
    assert fates(notes)[1] == ("relu_2_6", "target missing")


def test_without_weights_a_guess_is_ambiguous(tmp_path):
    old, new = stack_with_notes()
    marks = new.carry_notes(tl.export.snapshot(old, tmp_path / "old.json"))
    assert marks == {"target ambiguous": 3}


def test_the_passes_of_a_loop_over_guessed_blocks_are_ambiguous_too(tmp_path):
    def traced(count):
        model = nn.ModuleList(Block() for _ in range(count))
        model.forward = lambda x: functools.reduce(lambda x, block: block(x).tanh(), model, x)
        return tl.trace(model, torch.ones(2, 4))

    old = traced(3)
    old.notes = Notes(threads=(thread_on("op", "tanh_1_5:2"),))
    assert traced(2).carry_notes(tl.export.snapshot(old, tmp_path / "a")) == {"target ambiguous": 1}


def test_assigned_notes_follow_their_targets_and_not_their_labels(old):
    same, shifted = trace_net(), trace_net(norm=True)
    same.notes = shifted.notes = tl.load(old).notes
    assert same.notes == NOTES
    assert fates(shifted.notes)[0] == ("tanh_1_6", "unchanged")
    same.notes = None
    assert not same.notes


@pytest.mark.parametrize(
    ("bad", "cause"),
    [("old.json", "carry_notes takes"), (Notes(threads=(thread_on("op", "gone"),)), "not exist")],
)
def test_a_bad_assignment_leaves_the_notes(bad, cause):
    log = annotated()
    with pytest.raises(tl.TorchLensError, match=cause):
        log.notes = bad
    assert log.notes == NOTES


def test_carrying_never_replaces_notes(old):
    log = annotated(Notes(threads=NOTES.threads[:1]))
    with pytest.raises(tl.TorchLensError, match="has notes of its own"):
        log.carry_notes(old)
    assert log.notes.threads == NOTES.threads[:1]


def test_a_carried_anchor_quotes_no_value(tmp_path):
    old, new = (tl.trace(lambda x: x / x.item(), torch.tensor(73519.25)) for _ in range(2))
    old.notes = Notes(threads=(thread_on("op", "div_1_1"),))
    assert new.carry_notes(old) == {"unchanged": 1}
    assert "73519" not in tl.export.snapshot(new, tmp_path / "new.json").read_text()


def test_it_refuses_when_both_sides_have_notes(old):
    with pytest.raises(tl.TorchLensError, match="both this trace and notes_from have notes"):
        carry(annotated(), old)
    assert not old.with_name("new.lens.json").exists()


def test_own_notes_stay_when_the_old_file_has_none(tmp_path):
    assert carry(annotated(), tl.export.snapshot(trace_net(), tmp_path / "old.json")) == NOTES
