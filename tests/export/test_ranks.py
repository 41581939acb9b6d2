import os
import subprocess
import sys

import pytest
import torch

import torchlens_nb as tl
from torchlens_nb.cli.main import main
from torchlens_nb.export.report.ranks import order_ranks

# Rank 1 does more work before its fault, so that by position alone rank 0 would seem first.
WORKER = """
import sys, torch, torch.distributed as dist, torchlens_nb as tl
rank = int(sys.argv[1])
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)

def step(x):
    for _ in range(5 * rank):
        x = x * 1
    y = (x - 2 * rank).log()
    dist.all_reduce(y)
    return y.exp()

tl.trace(step, torch.ones(3)).save("run.{rank}.tl")
assert tl.load("run.{rank}.tl").recording.document.conditions.rank == rank
dist.destroy_process_group()
"""


def test_the_command_blames_the_rank_that_fed_the_collective(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, r], env=loopback) for r in "01"]
    try:
        assert [worker.wait(120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    assert main(["report", "run.0.tl", "run.1.tl"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "Rank 1 went bad first"
    assert lines[1].startswith("  rank 1: NaN began at log_1")
    assert lines[2].startswith("  rank 0: NaN began at all_reduce_1")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "Rank 1 went bad first.</b> This report is about rank 1" in page

    assert main(["report", "run.{rank}.tl", "-o", "rank{rank}.html"]) == 0
    for rank in "01":
        assert f"is about rank {rank}" in (tmp_path / f"rank{rank}.html").read_text("utf-8")

    (tmp_path / "run.1.tl").unlink()
    assert main(["report", "run.{rank}.tl"]) == 0
    assert "Rank 0 went bad first; there is no trace of rank 1" in capsys.readouterr().out


def test_a_process_outside_any_group_takes_its_rank_from_torchrun(tmp_path, monkeypatch):
    log, pattern = tl.trace(torch.neg, torch.ones(1)), tmp_path / "run.{rank}.tl"
    monkeypatch.delenv("RANK", raising=False)
    assert log.save(pattern).name == "run.0.tl"
    monkeypatch.setenv("RANK", "3")
    assert log.save(pattern).name == "run.3.tl"
    assert tl.export.html(tl.load(pattern), tmp_path / "{rank}.html").name == "3.html"


def as_rank(rank, x, world_size=3):
    """A run that is healthy for 4, bad at `log` for -1, at `sqrt` for 0.5, and backward for 1."""
    x = torch.tensor([x], requires_grad=True)
    recording = tl.trace(lambda x: x.log().sqrt(), x, backward=True).recording
    recording.document.conditions.rank = rank
    recording.document.conditions.world_size = world_size
    return recording


@pytest.mark.parametrize(
    ("inputs", "order", "headline"),
    [
        ([4.0, 4.0, 4.0], [0, 1, 2], "No rank went bad"),
        ([1.0, 0.5, -1.0], [2, 1, 0], "Rank 2 went bad first"),
        ([4.0, 1.0, 4.0], [1, 0, 2], "Rank 1 went bad first"),
        ([0.5, 4.0, 0.5], [0, 2, 1], "Ranks 0, 2 went bad first, at the same point"),
        ([4.0, 0.5], [1, 0], "Rank 1 went bad first; there is no trace of rank 2"),
    ],
)
def test_order(inputs, order, headline):
    ranks = order_ranks([as_rank(rank, x) for rank, x in enumerate(inputs)])
    assert [recording.document.conditions.rank for recording in ranks.recordings] == order
    assert ranks.headline == headline


def test_traces_of_different_runs_are_refused():
    with pytest.raises(tl.UsageError, match="several traces of rank 1"):
        order_ranks([as_rank(1, 4.0), as_rank(1, 4.0)])
    with pytest.raises(tl.UsageError, match=r"world sizes \[2, 3\]"):
        order_ranks([as_rank(0, 4.0), as_rank(1, 4.0, world_size=2)])
