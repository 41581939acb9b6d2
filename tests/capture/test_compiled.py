"""Compiled and exported models, which a capture runs as plain Python."""

import pytest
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


class Exported(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, x):
        hidden = self.layer(x)
        return hidden.exp() + 1


@pytest.mark.filterwarnings("ignore")
def test_the_ops_of_an_exported_program_have_the_lines_that_they_came_from(tmp_path):
    program = torch.export.export(Exported(), (torch.ones(2),))
    torch.export.save(program, tmp_path / "model.pt2")
    first = Exported.forward.__code__.co_firstlineno
    for each in (program, torch.export.load(tmp_path / "model.pt2")):
        ops = tl.trace(each.module(), torch.ones(2)).recording.document.ops
        assert [(op.source.brief, op.source.text) for op in ops if op.kind == "op"] == [
            (f"test_compiled.py:{first + 1}", "hidden = self.layer(x)"),
            *[(f"test_compiled.py:{first + 2}", "return hidden.exp() + 1")] * 2,
        ]
