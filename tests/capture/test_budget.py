"""The save budget and the spill directory."""

import errno
import resource
import signal

import psutil
import pytest
import torch

import torchlens_nb as tl
from tests.capture.helpers import assert_nothing_installed, codes
from torchlens_nb.options import CaptureOptions

X = torch.rand(64, 64) + 1


def chain(x, fault=None):
    for step in range(20):
        x = fault(-x) if fault and step == 15 else x + 1
    return x


def saved(log):
    return [op.label for op in log.ops if op.has_saved_activation]


def test_past_the_budget_capture_goes_on_without_values():
    log = tl.trace(chain, X, options=CaptureOptions(max_saved_bytes=3 * X.nbytes))
    assert saved(log) == ["input_1", "add_1_1:1", "add_1_1:2"]
    assert (len(log.ops), log.health.ok, codes(log)) == (22, True, ["save_budget"])
    with pytest.raises(tl.ValueUnavailableError, match="max_saved_bytes"):
        _ = log["output_1"].out


@pytest.mark.parametrize("fault", [torch.sqrt, torch.sqrt_])
@pytest.mark.parametrize("x", [X, X[:2, :2]], ids=["large", "small"])
def test_the_values_around_a_fault_are_kept_past_the_budget(fault, x):
    log = tl.trace(chain, x, fault, options=CaptureOptions(max_saved_bytes=0))
    assert saved(log) == ["neg_1_2", "sqrt_1_3", "add_1_1:16"]
    assert saved(log) == [op.label for op in log.health.frontier]
    torch.testing.assert_close(log["neg_1"].out, -x - 15)


def test_a_value_that_the_budget_cannot_protect_is_marked():
    log = tl.trace(
        lambda x: (x + 1).neg_() * 2, X, options=CaptureOptions(max_saved_bytes=2 * X.nbytes)
    )
    with pytest.raises(tl.ValueUnavailableError, match="overwritten"):
        _ = log["add_1"].out
    assert torch.equal(log["neg_1"].out, -(X + 1))


def test_a_value_is_paid_for_though_it_lies_where_a_freed_one_did():
    def run(x):
        for _ in range(20):
            (x[:5000] + 1).untyped_storage()
            x + 2

    log = tl.trace(run, torch.ones(100_000), options=CaptureOptions(max_saved_bytes=2_000_000))
    kept = [op.out for op in log.ops if op.has_saved_activation and op.func_name != "getitem"]
    assert 1_600_000 < sum(value.nbytes for value in kept) <= 2_000_000


@pytest.mark.parametrize(("free", "kept"), [(8, 4), (20, 10)])
def test_the_default_budget_is_half_of_the_free_memory(monkeypatch, free, kept):
    memory = psutil.virtual_memory()._replace(available=free * X.nbytes)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    assert len(saved(tl.trace(chain, X))) == kept


def test_spilled_values_read_back_and_go_with_the_trace(tmp_path):
    def run(x):
        return chain(x.bfloat16().t()).add_(1).sum(), x[:0] > 0, x.cfloat().conj()

    options = CaptureOptions(max_saved_bytes=X.nbytes, spill_dir=tmp_path / "spill")
    log = tl.trace(run, X, options=options)
    torch.testing.assert_close([op.out for op in log.ops], [op.out for op in tl.trace(run, X).ops])
    assert log.verify().ok
    assert len(list(options.spill_dir.iterdir())) == 1
    del log
    assert not list(options.spill_dir.iterdir())


def test_a_full_disk_gives_a_clear_error_and_the_trace_so_far(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3 * X.nbytes, limits[1]))
    try:
        with pytest.raises(tl.SpillError, match="spill_dir") as caught:
            tl.trace(chain, X, options=CaptureOptions(max_saved_bytes=0, spill_dir=tmp_path))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert caught.value.__cause__.errno == errno.EFBIG
    assert torch.equal(caught.value.partial_log["add_1:2"].out, X + 1 + 1)
    assert_nothing_installed()
