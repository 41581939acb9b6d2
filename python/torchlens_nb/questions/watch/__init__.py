"""Watching a training loop: cheap checks at every step, and a replay of the step that fails.

`watcher.py` follows the steps. `interception.py` sees the model's calls and the loss code, and
`tape.py` keeps what `replay.py` needs to make them again. `check.py` measures each step,
and `peers.py` has the ranks of a distributed job agree on a fault.
"""
