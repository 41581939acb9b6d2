"""Runs of loose ops that are long enough to be grouped by position."""

import torch

import torchlens_nb as tl
from torchlens_nb.graph.embed import embed
from torchlens_nb.graph.outline import LONG_RUN, MAX_WIDTH


def test_a_long_run_holds_every_op_once_and_keeps_its_ends_in_sight():
    def flat(x):
        for _ in range(LONG_RUN + 161):
            x = x.sin()
        return x

    log = tl.trace(flat, torch.ones(1))
    embedded = embed(log.recording, max_ops=None)
    scopes = embedded.overview.scopes + embedded.scopes
    ops = [node.start for scope in scopes for node in scope.nodes if not node.scope]
    assert sorted(ops) == list(range(len(log)))
    assert max(len(scope.nodes) for scope in scopes) <= MAX_WIDTH
    assert [node.kind for node in scopes[0].nodes] == ["input", *["group"] * 6, "op", "output"]
