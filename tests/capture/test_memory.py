"""What a capture does when memory or files are short."""

import os
import shutil
import subprocess
import sys

import psutil
import pytest
import torch

import torchlens_nb as tl
from torchlens_nb.capture.values import free_memory
from torchlens_nb.options import CaptureOptions
from torchlens_nb.records import file_ranges

SLURM_2 = {
    "job/memory.max": "5000",
    "job/memory.current": "4200",
    "job/memory.stat": "anon 4000\ninactive_file 200\n",
    "job/step/memory.max": "max",
    "job/step/memory.current": "100",
}
SLURM_1 = {
    "memory/job/memory.limit_in_bytes": "5000",
    "memory/job/memory.usage_in_bytes": "4200",
    "memory/job/memory.stat": "inactive_file 7\ntotal_inactive_file 200\n",
}
CONTAINER = {"memory.max": "1500", "memory.current": "500"}


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/job/step", SLURM_2),
        ("7:cpu,cpuacct:/\n4:memory:/job/step\n0::/", SLURM_1),
        ("0::/", CONTAINER),
    ],
)
def test_free_memory_is_what_the_whole_job_has_left(groups, files, tmp_path, monkeypatch):
    for name, text in {"own": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(free_memory, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(free_memory, "GROUPS", tmp_path)
    assert free_memory.free_memory(torch.device("cpu")) == 1000


UNDER_ULIMIT = """
import psutil, torch, torchlens_nb as tl
from torchlens_nb.options import CaptureOptions

def chain(x):
    for _ in range(12):
        x = torch.dropout(x + 1, 0.5, True)
    return x

def overwrite(x):
    return torch.cat([x] * 6).add_(1).sum()

x = torch.ones(2_500_000)
torch.manual_seed(0)
expected = chain(x)
tl.trace(chain, torch.ones(1))
process = psutil.Process()
process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + (100 << 20), psutil.RLIM_INFINITY))
for run, budget in [(chain, None), (chain, 1 << 40), (overwrite, 1 << 40)]:
    torch.manual_seed(0)
    log = tl.trace(run, x, options=CaptureOptions(max_saved_bytes=budget))
    right = log.output.equal(expected) if run is chain else log.output.item() == 3e7
    print(log.outcome, right, log.health.ok, log.recording.document.notices[-1].code)
    del log
"""


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces this limit")
def test_saved_values_and_copies_give_way_to_the_run():
    # With this setting, freed tensors go back to the system at once.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}
    # The arena of another thread would be address space that is reserved and still free.
    env["MALLOC_ARENA_MAX"] = "1"
    lines = subprocess.check_output(
        [sys.executable, "-c", UNDER_ULIMIT], text=True, env=env
    ).splitlines()
    assert [line.rpartition(" ")[0] for line in lines] == ["complete True True"] * 3
    assert [line.rpartition(" ")[2] for line in lines[1:]] == ["out_of_memory"] * 2


@pytest.fixture
def spilled(tmp_path):
    options = CaptureOptions(max_saved_bytes=0, spill_dir=tmp_path / "spill")
    return tl.trace(lambda x: [x + step for step in range(200)], torch.zeros(4), options=options)


@pytest.mark.parametrize("map_from", [1, 1 << 22])
def test_spilled_values_hold_few_files(spilled, map_from, monkeypatch):
    monkeypatch.setattr(file_ranges, "MAP_FROM_BYTES", map_from)
    before = psutil.Process().num_fds()
    values = [op.out for op in spilled.find(tl.func("add"))]
    assert psutil.Process().num_fds() - before <= file_ranges.MAX_MAPPINGS
    assert [value[0] for value in values] == list(range(200))


def test_spilled_values_outlive_their_folder(spilled, tmp_path):
    shutil.rmtree(tmp_path / "spill")
    assert spilled.verify().ok


def test_a_spill_file_that_was_cut_short_is_named(spilled, tmp_path):
    os.truncate(next((tmp_path / "spill").iterdir()), 1)
    with pytest.raises(tl.SpillError, match="spill_dir"):
        _ = spilled["output_1"].out
