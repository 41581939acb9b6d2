"""Compiled and exported models, which a capture runs as plain Python."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchlens_nb as tl
from tests.capture.helpers import codes


def test_a_compiled_model_whose_ops_are_all_in_modules_gets_the_notice():
    model = torch.compile(nn.Sequential(nn.Linear(2, 2)), backend="eager")
    assert codes(tl.trace(model, torch.ones(2))) == ["compiled"]


def test_a_checkpoint_does_not_compile_the_block_that_it_recomputes():
    graphs = []
    block = torch.compile(lambda x: x.sin().cos(), backend=lambda g, _: graphs.append(g) or g)
    log = tl.trace(
        lambda x: checkpoint(block, x, use_reentrant=False).sum(), torch.ones(2), backward=True
    )
    assert (log.health.ok, graphs) == (True, [])
