"""Two real gloo processes on loopback, started by `torchrun`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.capture import two_ranks


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        # The ranks meet in files, because torch's TCP store listens on every interface.
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-endpoint=agent"),
        "--local-addr=127.0.0.1",
        two_ranks.__file__,
    ]
    subprocess.run(command, cwd=folder, env=environment, check=True, timeout=300)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("check", two_ranks.CHECKS)
def test_on_both_ranks(outcomes, check):
    for outcome in outcomes:
        assert outcome[check] == "passed", outcome[check]
