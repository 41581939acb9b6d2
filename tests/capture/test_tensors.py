"""Every dtype, layout and kind of tensor."""

import copy

import pytest
import torch
from torch import nn

import torchlens_nb as tl
from tests.capture.helpers import ancestors

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

DTYPES = sorted(
    {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    - {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4},
    key=str,
)


class Tagged(torch.Tensor):
    pass


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return result * 2 if func is torch.clone else result


def ragged(layout):
    return torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)], layout=layout)


KINDS = {
    "0-d": lambda: torch.tensor(2.0),
    "empty": lambda: torch.ones(0, 3),
    "expanded": lambda: torch.ones(1).expand(3, 4),
    "conjugate": lambda: torch.ones(3, dtype=torch.complex64).conj(),
    "coo": lambda: torch.eye(4).to_sparse(),
    "csr": lambda: torch.eye(4).to_sparse_csr(),
    "bsc": lambda: torch.eye(4).to_sparse_bsc((2, 2)),
    "mkldnn": lambda: torch.eye(4).to_mkldnn(),
    "quantized": lambda: torch.quantize_per_tensor(torch.eye(2), 0.1, 0, torch.qint8),
    "nested": lambda: ragged(torch.strided),
    "jagged": lambda: ragged(torch.jagged),
    "subclass": lambda: torch.ones(2).as_subclass(Tagged),
    "overriding": lambda: torch.ones(2).as_subclass(Doubling),
    "parameter": lambda: nn.Parameter(torch.ones(2)),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(dtype):
    log = tl.trace(lambda x: x.view(dtype).t(), torch.zeros(2, 16, dtype=torch.uint8))
    assert log["t_1"].dtype == log["output_1"].out.dtype == dtype
    assert log.health.ok is (None if str(dtype) == "torch.float4_e2m1fn_x2" else True)
    assert not log.verify().mismatches


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_every_kind_of_tensor(make):
    log = tl.trace(torch.clone, make())
    assert type(log.output) is type(torch.clone(make()))
    assert list(log["output_1"].parents) == ["clone_1_1"]
    assert list(log["clone_1"].parents) == ["input_1"]
    assert log["clone_1"].has_saved_activation
    assert (log.outcome, log.health.ok) == ("complete", True)
    assert not log.verify().mismatches


@pytest.mark.parametrize(
    "kind", ["conjugate", "coo", "csr", "mkldnn", "nested", "jagged", "subclass"]
)
def test_nan_is_found_in_every_kind(kind):
    log = tl.trace(lambda x: x * float("nan"), KINDS[kind]())
    assert log.health.first_bad.label == "mul_1_1"


def test_meta_has_shapes_and_no_verdict():
    with torch.device("meta"):
        log = tl.trace(nn.Sequential(nn.Linear(4, 3), nn.Dropout()), torch.empty(2, 4))
    assert log["linear_1"].shape == (2, 3)
    assert (log.outcome, log.health.ok, log.flops) == ("complete", None, 48)
    assert "2 ops replayed, 2 for their shapes alone" in repr(log.verify())


def test_autocast_is_replayed():
    def run(x):
        with torch.autocast("cpu"):
            return x @ x

    log = tl.trace(run, torch.randn(3, 3))
    assert log["matmul_1"].dtype == torch.bfloat16
    assert log.recording.document.conditions.autocast == ("cpu:bfloat16",)
    assert log.verify().ok


@pytest.mark.parametrize("wrap", [nn.Parameter, lambda x: x.as_subclass(Tagged), copy.deepcopy])
def test_rewrapping_a_tensor_keeps_its_edge(wrap):
    log = tl.trace(lambda x: wrap(x + 1) * x.neg(), torch.ones(2))
    assert "add_1_1" in ancestors(log, "mul_1")
    assert log.outcome == "complete"
    assert log.verify().ok
