"""Every view adds a metric up the way its row in the table says."""

import math
import sys

import pytest
import torch
from torch import nn

import torchlens_nb as tl
from torchlens_nb.capture.nonfinite.masks import magnitude_without_masks
from torchlens_nb.errors import TorchLensError
from torchlens_nb.graph.scopes import root_node, scope_of
from torchlens_nb.records.metrics import METRICS, Totals
from torchlens_nb.records.schema import OpRecord


@pytest.fixture(scope="module")
def log():
    model = nn.Sequential(nn.Linear(4, 2, bias=False), nn.ReLU())
    nn.init.constant_(model[0].weight, 0.5)
    return tl.trace(model, torch.ones(3, 4), backward=lambda out: out.sum())


def test_every_metric_has_its_fields():
    assert [metric.name for metric in METRICS if metric.name not in Totals.__struct_fields__] == []
    assert {metric.field for metric in METRICS} <= set(OpRecord.__struct_fields__)


def test_the_op_table_has_a_row_for_each_op_and_every_metric(log):
    frame = log.to_pandas()
    assert list(frame.label) == [op.label for op in log.ops]
    assert {metric.name for metric in METRICS} <= set(frame.columns)
    linear, relu = (frame[frame.func == name].iloc[0] for name in ("linear", "relu"))
    assert (linear.module, linear["shape"], linear.flops) == ("0", (3, 2), 48)
    assert (linear.output_bytes, linear.absmax) == (24, 2)
    assert linear.grad_norm == pytest.approx(math.sqrt(6))
    assert math.isnan(relu.flops)
    assert frame.seconds.isna().all()


def test_the_summary_table_and_the_graph_agree(log):
    frame = log.summary().to_pandas().set_index("address")
    assert list(frame.index) == ["", "0", "1"]
    assert list(frame.params) == [8, 8, 0]
    root = root_node(log.recording)
    for name in ("flops", "output_bytes", "absmax"):
        assert frame.loc["", name] == getattr(root, name)
    assert (frame.loc["0", "absmax"], frame.loc["0", "output_bytes"]) == (2, 24)


def test_a_gradient_that_is_not_finite_is_not_shown_as_a_small_one():
    x = torch.zeros(2, requires_grad=True)
    log = tl.trace(lambda x: (x * 2).sqrt(), x, backward=lambda out: out.sum())
    nodes = {node.key.partition("_")[0]: node for node in scope_of(log.recording, "0").nodes}
    assert nodes["mul"].grad_norm is None
    assert nodes["sqrt"].grad_norm == pytest.approx(math.sqrt(2))
    assert log.to_pandas().set_index("func").grad_norm["mul"] == math.inf


def test_masked_attention_scores_have_the_size_of_their_other_cells():
    def attend(scores):
        hidden = torch.ones_like(scores, dtype=torch.bool).triu(1)
        return scores.masked_fill(hidden, torch.finfo(scores.dtype).min).t().softmax(0)

    for side in (4, 128):
        assert root_node(tl.trace(attend, torch.full((side, side), 3.0)).recording).absmax == 3


def test_a_missing_pandas_is_named(log, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(TorchLensError, match="pip install pandas") as raised:
        log.to_pandas()
    assert isinstance(raised.value, ImportError)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_a_mask_value_is_not_a_magnitude(dtype):
    lowest, highest = torch.finfo(dtype).min, torch.finfo(dtype).max
    for cells, size in [([lowest, -3, 2], 3), ([lowest], 0), ([lowest, highest], highest)]:
        assert magnitude_without_masks(torch.tensor(cells, dtype=dtype).expand(2, -1)) == size
    assert magnitude_without_masks(torch.tensor(lowest, dtype=dtype)) == 0
