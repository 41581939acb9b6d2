import torch
from torch import nn

import torchlens_nb as tl
from tests.cards.samples import loop


def rows_of(model, *inputs):
    return {row.address: row for row in tl.trace(model, *inputs).summary()}


def test_totals_count_a_tied_weight_once_and_disclose_ops_without_a_formula():
    log = loop()
    summary = log.summary()
    assert summary is log.summary()
    assert summary.num_params == log.num_params == 16 + 4 + 6 + 2
    assert summary.flops == log.flops == 3 * (2 * 3 * 4 * 4)
    assert summary.output_bytes == 6 * (3 * 4 * 4)
    assert summary.without_formula == {"relu": 2, "add": 1}
    rows = {row.address: (row.calls, row.params, row.shape) for row in summary}
    assert rows["fc"] == (2, 20, (3, 4))
    assert rows["head"] == (1, 16, (3, 4))
    assert rows["spare"] == (0, 8, None)


def test_only_alike_neighbours_fold_and_their_counts_add_up():
    def block(width=4):
        return nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 4))

    rows = rows_of(nn.Sequential(block(), block(), block(), block(8), block()), torch.ones(1, 4))
    assert [row.members for row in rows.values() if row.depth == 1] == [
        ("0", "1", "2"),
        ("3",),
        ("4",),
    ]
    assert (rows["0"].params, rows["0"].flops, rows["0"].ops) == (3 * 40, 3 * 64, 9)
    assert rows["0.0"].params == 20
    assert rows[""].params == sum(row.params for row in rows.values() if row.depth == 1)


def test_alike_modules_with_different_jobs_stay_apart():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.key = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            return self.query(x) @ self.key(x).T

    rows = rows_of(Attention(), torch.ones(2, 4))
    assert list(rows) == ["", "query", "key"]
    # The transpose is a view, and takes no bytes.
    assert rows[""].output_bytes == 32 + 32 + 16


def test_a_container_that_is_never_called_holds_the_work_of_its_members():
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

        def forward(self, x):
            return self.layers[1](self.layers[0](x))

    log = tl.trace(Stack(), torch.ones(1, 4))
    assert log.summary().rows[1].flops == 64
    assert [op.label for op in log.modules["layers"].ops] == ["linear_1_1", "linear_2_2"]
    assert log.modules["layers"].num_params == 40


def test_resnet_50_has_its_published_size():
    from transformers import ResNetConfig, ResNetForImageClassification

    with torch.device("meta"):
        model = ResNetForImageClassification(ResNetConfig(num_labels=1000)).eval()
        summary = tl.trace(model, torch.empty(1, 3, 224, 224)).summary()
    assert summary.num_params == 25_557_032
    assert "8.18 GFLOPs" in str(summary)


def test_a_module_whose_weights_are_used_from_outside_is_not_called_dead():
    x = torch.ones(3, 4)
    attention = tl.trace(nn.MultiheadAttention(4, 2), x, x, x).summary()
    assert "Linear, only its weights used" in str(attention)
    assert [row.address for row in loop().summary() if not row.used] == ["spare"]
