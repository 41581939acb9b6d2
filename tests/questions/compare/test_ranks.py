from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torchlens_nb as tl
from tests.scripts import run_script


def test_a_replica_that_drifted_is_found_and_shards_are_skipped(tmp_path):
    script = Path(__file__).with_name("one_rank.py")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rank: run_script(script, tmp_path, RANK=rank), "01"))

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
