import numpy as np
import pytest
import torch
from torch import nn

import torchlens_nb as tl
from tests.cards.samples import loop


class Clash(nn.Module):
    """Modules that are named like the labels of other ops."""

    def __init__(self):
        super().__init__()
        self.add_1 = nn.Tanh()
        self.add_1_1 = nn.Sigmoid()
        self.relu_1 = nn.ReLU()
        self.parts = nn.ModuleDict({"a:2": nn.Softplus()})
        self.mul_1 = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return self.parts["a:2"](self.relu_1(self.add_1_1(self.add_1(x + 1)))) * self.mul_1


@pytest.mark.parametrize(
    ("key", "label"),
    [
        (0, "input_1"),
        (-1, "output_1"),
        (np.int64(1), "linear_1_1:1"),
        ("linear_1_1:2", "linear_1_1:2"),
        ("linear_1:2", "linear_1_1:2"),
        ("add_1", "add_1_3"),
        ("add_1_3:1", "add_1_3"),
        ("head", "linear_2_4"),
        ("fc:2", "linear_1_1:2"),
    ],
)
def test_keys_of_one_op(key, label):
    found = loop()[key]
    assert isinstance(found, tl.Op)
    assert found.label == label


@pytest.mark.parametrize("key", ["linear_1_1", "linear_1", "fc"])
def test_a_place_with_several_passes_is_a_layer(key):
    layer = loop()[key]
    assert (layer.label, layer.num_passes) == ("linear_1_1", 2)
    assert [op.label for op in layer.ops] == ["linear_1_1:1", "linear_1_1:2"]


def test_every_address_of_a_tied_weight_gives_the_one_parameter():
    log = loop()
    assert log["head.weight"] == log["fc.weight"] == log.params["head.weight"]
    assert log["shift"] == log.buffers["shift"]


def test_a_full_label_wins_and_other_clashes_name_both_meanings():
    log = tl.trace(Clash(), torch.ones(2))
    assert log["add_1_1"].func_name == "add"
    with pytest.raises(tl.KeyLookupError, match=r"op 'add_1_1' and the module 'add_1'.*tanh_1_2"):
        log["add_1"]
    with pytest.raises(tl.KeyLookupError, match=r"op 'mul_1_6' and the parameter"):
        log["mul_1"]
    # Both readings of this key are the same op.
    assert log["relu_1"].label == "relu_1_4"
    assert log["parts.a:2"].func_name == "softplus"


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("fc.wieght", "nearest: 'fc.weight'"),
        ("rleu_1_2", "nearest: 'relu_1_2'"),
        ("???", "nearest: 'input_1'"),
        ("input", "nearest: 'input_1'"),
        ("re.b", "nearest: 'spare.bias'"),
        ("fc:3", "calls of 'fc' are numbered 1 to 2"),
        ("relu_1_2:0", "passes of 'relu_1_2' are numbered 1 to 2"),
        ("spare", "never called"),
        (8, "has 8 ops"),
        (1.5, "not a float"),
    ],
)
def test_a_miss_says_what_would_work(key, message):
    log = loop()
    assert key not in log
    with pytest.raises(KeyError, match=message) as caught:
        log[key]
    assert isinstance(caught.value, tl.TorchLensError)


def test_every_completion_is_a_key():
    log = loop()
    offered = log._ipython_key_completions_()
    assert {"linear_1_1", "relu_1_2:2", "fc", "fc:1", "head.weight", "shift"} <= set(offered)
    assert all(isinstance(log[key], tl.Op | tl.Layer | tl.Param) for key in offered)
