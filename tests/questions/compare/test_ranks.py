import subprocess
import sys
from pathlib import Path

import torchlens_nb as tl


def test_a_replica_that_drifted_is_found_and_shards_are_skipped(tmp_path):
    script = Path(__file__).with_name("one_rank.py")
    ranks = [subprocess.Popen([sys.executable, script, str(rank)], cwd=tmp_path) for rank in (0, 1)]
    try:
        assert [process.wait(timeout=180) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()

    def between_ranks(name):
        return tl.compare(tmp_path / f"{name}-0.tlens", tmp_path / f"{name}-1.tlens")

    same, drifted, sharded = map(between_ranks, ("same", "drifted", "sharded"))
    assert same.equal is True
    assert [str(change) for change in same.conditions] == ["rank the run: 0 → 1"]
    assert drifted.first_divergence == "linear_2_3"
    assert [change.subject for change in drifted.observations] == ["module.2.bias"]
    assert (sharded.first_divergence, sharded.equal) == (None, None)
    assert "different shards" in sharded.skipped["mul_1_1"]
    assert sharded.errors["output_1"].max_abs == 0
