"""Two real gloo processes on loopback, started by `torchrun`."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def outcomes_on_two_ranks(script, folder):
    """Runs the script in the folder, and gives what each rank has written to `<rank>.json`."""
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        # The ranks meet in files, because torch's TCP store listens on every interface.
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "python"))),
    }
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-endpoint=agent"),
        "--local-addr=127.0.0.1",
        script,
    ]
    subprocess.run(command, cwd=folder, env=environment, check=True, timeout=300)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]
