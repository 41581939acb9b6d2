"""What a profile says is saved and held, against sizes that are worked out by hand."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchlens_nb as tl
from tests.rerun.tally import Tally

NARROW, WIDE = 1024 * 64 * 4, 1024 * 256 * 4
KB = 1024


class Blocks(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.reentrant = reentrant
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(4)
        )

    def forward(self, x):
        for block in self.blocks:
            plain = self.reentrant is None
            x = block(x) if plain else checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def kilobytes(count=1, **options):
    return torch.ones(count * 256, **options)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("reentrant", "saved"), [(None, 9_437_184), (False, 4 * NARROW), (True, 4 * NARROW)]
)
def test_checkpointing_saves_only_the_input_of_each_block(device, reentrant, saved):
    with torch.device(device):
        model, x = Blocks(reentrant), torch.randn(1024, 64, requires_grad=True)
    log = tl.profile(model, x)
    assert log.saved_for_backward_bytes == log.modules[""].saved_for_backward_bytes == saved
    assert sum(op.saved_for_backward_bytes for op in log.ops) == saved
    assert [log.modules[f"blocks.{i}"].saved_for_backward_bytes for i in range(4)] == [
        saved / 4
    ] * 4
    assert (log.seconds is None) == (device == "meta")


def test_nothing_is_saved_without_gradients_and_freed_memory_leaves_the_peak():
    with torch.no_grad():
        log = tl.profile(Blocks(), torch.randn(1024, 64))
    assert (log.saved_for_backward_bytes, log.backward_seconds) == (0, None)
    assert (log.peak_bytes, log.peak.op.module) == (NARROW + 2 * WIDE, "blocks.1.1")


def test_shared_memory_counts_once_and_a_dropped_branch_not_at_all():
    def run(x):
        (x * 2).exp()
        y = (x + 1).exp()
        return y[:8].sin(), y.view(2, -1).cos()

    log = tl.profile(run, kilobytes(requires_grad=True))
    saved = {op.label: op.saved_for_backward_bytes for op in log.ops if op.saved_for_backward_bytes}
    assert saved == {"exp_2_4": KB}


def test_a_batch_that_is_a_slice_of_a_data_set_counts_as_itself():
    assert tl.profile(nn.Linear(256, 2), kilobytes(50)[:256]).saved_for_backward_bytes == KB


def test_the_peak_names_its_op_and_the_lines_that_made_what_is_alive():
    def run(x):
        kept = x.repeat(2)
        big = x.repeat(8)
        big.mul_(2).view(2, -1)
        del big
        return kept + 1, torch.tensor([1.0] * 256)

    log = tl.profile(run, kilobytes())
    assert (log.peak_bytes, log.peak.op.label, log.peak.in_backward) == (
        10 * KB,
        "repeat_2_2",
        False,
    )
    lines = [(line.source.text, line.nbytes) for line in log.peak.lines]
    assert lines == [("big = x.repeat(8)", 8 * KB), ("kept = x.repeat(2)", 2 * KB)]
    assert [level.nbytes for level in log.recording.document.profile.memory.levels][-1] == 5 * KB


def test_the_scratch_memory_of_a_kernel_counts():
    x = torch.ones(1024, 256)
    log = tl.profile(lambda x: x.logsumexp(1), x)
    assert log.peak_bytes == pytest.approx(x.nbytes, rel=0.02)
    assert (log.peak.op.func_name, log.peak.lines[0].held_as) == ("logsumexp", "scratch")
    with torch.profiler.profile():
        assert "scratch memory is not counted" in str(tl.profile(torch.neg, x))


def test_a_result_that_is_resized_counts_at_its_new_size():
    assert tl.profile(lambda x: torch.neg(x, out=torch.empty(0)), kilobytes()).peak_bytes == KB
    assert tl.profile(lambda x: x.view(-1), kilobytes()).peak.op is None


def test_weights_and_gradients_are_apart():
    model = nn.Linear(256, 256, bias=False)
    log = tl.profile(model, torch.ones(1, 256), backward=torch.sum)
    peak = log.peak
    assert peak.weight_bytes == peak.gradient_bytes == 256 * KB
    assert str(peak).splitlines()[2].split()[0] == "gradients"
    assert (peak.in_backward, peak.op.func_name) == (True, "linear")
    assert peak.nbytes == peak.gradient_bytes + sum(line.nbytes for line in peak.lines) < 260 * KB


@pytest.mark.parametrize("masked", [False, True])
def test_attention_on_meta_takes_what_it_takes_on_the_cpu(masked, monkeypatch):
    monkeypatch.setattr("torchlens_nb.questions.profile.scratch.LEAST_BYTES", torch.inf)

    def measure(device):
        q = torch.randn(1, 2, 256, 8, device=device, requires_grad=True)
        mask = torch.ones(256, 256, dtype=torch.bool, device=device) if masked else None
        log = tl.profile(F.scaled_dot_product_attention, q, q, q, mask, backward=torch.sum)
        return log.peak_bytes, log.saved_for_backward_bytes

    assert measure("meta") == pytest.approx(measure("cpu"), abs=64)


def test_a_profile_keeps_no_activation_alive():
    made = Tally()

    def run(x):
        hidden = x.exp()
        made.append(weakref.ref(hidden.untyped_storage()))
        assert not any(earlier() for earlier in made[:-1])
        return {"sum": hidden.sum()}

    gc.disable()
    try:
        log = tl.profile(run, kilobytes(requires_grad=True))
    finally:
        gc.enable()
    assert (log.notices, len(made) > 3, made[-1]()) == ((), True, None)
    assert log.output["sum"].item() == pytest.approx(256 * torch.e)
    assert not any(op.has_saved_activation for op in log.ops)


class Greedy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return torch.empty(1 << 60, dtype=torch.uint8)


@pytest.mark.parametrize("in_backward", [False, True])
def test_running_out_of_memory_gives_the_profile_so_far(in_backward):
    def run(x):
        held = x.repeat(4).exp()
        return Greedy.apply(held.sum()) if in_backward else torch.empty(1 << 60, dtype=torch.uint8)

    with pytest.raises(RuntimeError, match="memory") as raised:
        tl.profile(run, kilobytes(requires_grad=True), backward=True)
    log = raised.value.partial_log
    assert (log.outcome, log.peak_bytes, log.saved_for_backward_bytes) == ("failed", 8 * KB, 4 * KB)
    assert log["exp_1_2"].seconds > 0
    assert "Up to the failure" in str(log)


def test_what_is_saved_under_torch_func_is_unknown():
    log = tl.profile(torch.func.grad(lambda x: x.sin().sum()), kilobytes())
    assert (log.saved_for_backward_bytes, log.peak_bytes >= KB) == (None, True)
    assert any("torch.func" in notice for notice in log.notices)
