"""Searching, cones, and the records behind a selection."""

import pytest
import torch

import torchlens_nb as tl
from tests.graph.models import stack
from torchlens_nb.graph.places import MAX_LISTED, details_of, find
from torchlens_nb.graph.search import cone, search


@pytest.fixture(scope="module")
def log():
    return stack(2, spoiled=1)


def keys(log, query):
    total = search(log.recording, query, 0).total
    return [search(log.recording, query, at).place.key for at in range(total)]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("LayerNorm", ["layer_norm_1_2", "layer_norm_2_9"]),
        ("relu", ["relu_1_4", "relu_2_11"]),
        ("h.1 linear", ["linear_4_10", "linear_5_12"]),
        ("mask", ["input_2"]),
        ("func:add", ["add_1_8", "add_2_15"]),
        ("func:linear module:h.0", ["linear_2_3", "linear_3_5"]),
        ("func:relu module:sequential", ["relu_1_4", "relu_2_11"]),
        ("shape:(3, 5)", ["linear_6_16", "output_1"]),
        ("shape:*x8 is:nan", ["linear_4_10", "relu_2_11"]),
        ("is:non-finite func:add", ["add_2_15"]),
        ("is:inplace dtype:torch.float32", ["mul_1_7", "mul_2_14"]),
        ("module:h.1 mlp", ["h.1.mlp", "linear_4_10", "relu_2_11", "linear_5_12"]),
        ("module:h.0 relu", ["relu_1_4"]),
        ("h.1 func:relu", ["relu_2_11"]),
        ("block mul_2", ["mul_2_14"]),
        ("mlp is:nan shape:3x8", ["linear_4_10", "relu_2_11"]),
        ("mlp.0.weight", ["h.0.mlp.0.weight", "h.1.mlp.0.weight"]),
        ("h.1.mlp.0.weight[0, 0]", ["h.1.mlp.0.weight"]),
        ("weight is:nan", ["h.1.mlp.0.weight"]),
        ("module:layernorm h.0 bias", ["h.0.norm.bias"]),
        ("weight shape:5x* func:linear", ["head.weight"]),
        ("h[1].mlp", ["h.1.mlp"]),
        ("self.h[1]", ["h.1"]),
        ("h.*.mlp", ["h.0.mlp", "h.1.mlp"]),
        ("h[0].mlp[2].weight", ["h.0.mlp.2.weight"]),
        ("h.*.norm.bias", ["h.0.norm.bias", "h.1.norm.bias"]),
        ("module:h.*.mlp func:relu", ["relu_1_4", "relu_2_11"]),
        ("log['h.1.mlp']", ["h.1.mlp"]),
        ('cmp.after["relu_1_4"].out[0, :]', ["relu_1_4"]),
        ("….params['head.bias'].value", ["head.bias"]),
        ("log['linear_2']", ["linear_2_3"]),
        ("h[(", []),
        ("dtype:int", []),
        ("is:inf", []),
        (" ", []),
    ],
)
def test_terms(log, query, expected):
    assert keys(log, query) == expected


def test_an_exact_name_comes_first_and_stepping_wraps(log):
    assert keys(log, "h.1")[0] == "h.1"
    assert search(log.recording, "func:add", -1).place.key == "add_2_15"
    assert search(log.recording, "func:add", 2).place.key == "add_1_8"


def test_an_unknown_state_lists_the_known_ones(log):
    with pytest.raises(tl.TorchLensError, match="nonfinite, nan, inf, inplace"):
        keys(log, "is:big")


def test_cones_follow_dataflow_and_not_order():
    log = tl.trace(lambda x, y: (x.sin() + y.cos(), y.exp()), torch.ones(1), torch.ones(1))

    def around(key, upstream):
        place = find(log.recording, key)
        inside = cone(log.recording, place.start, place.stop, upstream)
        return [op.label for op, on in zip(log.ops, inside, strict=True) if on]

    assert around("cos_1_2", True) == ["input_2", "cos_1_2"]
    assert around("cos_1_2", False) == ["cos_1_2", "add_1_3", "output_1"]


def test_details_name_what_they_point_at(log):
    place = find(log.recording, "linear_2_3")
    details = details_of(log.recording, place.kind, place.index)
    assert details.module_key == "h.0.mlp.0"
    assert sorted(details.labels.values()) == ["layer_norm_1_2", "relu_1_4"]
    assert [it.address for it in details.params.values()] == ["h.0.mlp.0.weight", "h.0.mlp.0.bias"]
    assert find(log.recording, "h.0.mlp.0.bias").start == place.start
    assert find(log.recording, "h.7") is None


def test_a_huge_call_is_cut_and_says_by_how_much():
    log = tl.trace(lambda x: torch.cat([x + at for at in range(200)]), torch.ones(1))
    details = details_of(log.recording, "op", find(log.recording, log["cat_1"].label).index)
    assert (len(details.op.args), details.omitted) == (MAX_LISTED, 200 - MAX_LISTED)
