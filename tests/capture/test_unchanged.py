"""Tracking inputs, and wrappers around a model, change nothing of what a trace says."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import torchlens_nb as tl
from tests.capture.helpers import Net, codes


def asks_for_gradients(x):
    x = x[:, None]
    x.requires_grad = True
    return x[:, 0]


def writes_to_a_chunk(x):
    first, _ = (x * 2).chunk(2)
    return first.add_(1)


def two_checkpoints(self, x):
    return checkpoint(self.fc, checkpoint(self.first, x, use_reentrant=True), use_reentrant=True)


RUNS = {
    "checkpoints": two_checkpoints,
    "checkpoints, asked": lambda s, x: two_checkpoints(s, x.exp().requires_grad_()),
    "checkpoints, set": lambda s, x: two_checkpoints(s, asks_for_gradients(x)),
    "inside and outside": lambda s, x: s.fc(checkpoint(s.fc, x, use_reentrant=True)),
    "turned off": lambda s, x: s.fc(x.exp().requires_grad_(False)),
    "numpy": lambda s, x: s.fc(torch.from_numpy(x.numpy() * 2)),
    "out": lambda s, x: s.fc(torch.exp(x, out=torch.empty(4, 3))),
    "deepcopy": lambda s, x: s.fc(copy.deepcopy(x)),
    "chunk": lambda s, x: s.fc(writes_to_a_chunk(x)),
    "overwritten": lambda s, x: s.fc(x.sigmoid().add_(1)),
    "no derivative": lambda s, x: s.fc(x // 0.3),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
def test_parameters_get_the_gradients_of_a_plain_backward_pass(run):
    layers = dict(first=nn.Linear(3, 3), fc=nn.Linear(3, 3), head=nn.Linear(3, 1))
    model, x = Net(lambda s, x: s.head(run(s, x)).sum(), **layers), torch.randn(4, 3)
    log = tl.trace(model, x, backward=True)
    model(x).backward()
    for record, weight in zip(log.recording.document.params, model.parameters(), strict=False):
        assert (record.grad is None) == (weight.grad is None), record.address
        if record.grad:
            torch.testing.assert_close(log.params[record.address].grad, weight.grad)
    assert str(log)


def test_an_input_gradient_that_would_be_only_a_part_is_left_out():
    model = Net(lambda s, x: s.fc(x + torch.from_numpy(x.numpy())).sum(), fc=nn.Linear(2, 2))
    log = tl.trace(model, torch.ones(2), backward=True)
    assert "inputs_untracked" in codes(log)
    with pytest.raises(tl.ValueUnavailableError):
        _ = log["input_1"].grad


@pytest.mark.parametrize(
    "call", [lambda fc, x: fc(x), lambda fc, x: F.linear(x, fc.weight, fc.bias)]
)
def test_weights_used_on_another_thread_have_their_gradients(call):
    with ThreadPoolExecutor(1) as pool:
        model = Net(lambda s, x: pool.submit(call, s.fc, x).result().sum(), fc=nn.Linear(2, 2))
        log = tl.trace(model, torch.ones(2), backward=True)
    assert log.params["fc.bias"].grad.tolist() == [1, 1]
    assert log.outcome == "partial"


def test_a_causal_bias_made_inside_the_model():
    def run(q, k):
        return F.scaled_dot_product_attention(q, k, k, causal_lower_right(2, 5))

    q, k = torch.randn(1, 2, 2, 8), torch.randn(1, 2, 5, 8)
    log = tl.trace(run, q, k)
    assert torch.equal(log.output, run(q, k))
    assert (log.outcome, log.health.ok, log.verify().skipped) == ("complete", True, 0)
    assert log.recording.document.ops[2].args[3].text == "causal_lower_right(2, 5)"


class Tagged(torch.Tensor):
    pass


class Remade(torch.Tensor):
    def __new__(cls, *args):
        return super().__new__(cls, *args)


@pytest.mark.parametrize("kind", [Tagged, Remade])
def test_a_subclass_of_tensor_made_inside_the_model(kind):
    def run(x):
        return kind(2).fill_(1), kind(x * 2), kind([3.0, 3.0])

    log = tl.trace(run, torch.ones(2))
    assert [(type(t), t.tolist()) for t in log.output] == [(kind, [n, n]) for n in (1, 2, 3)]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_what_a_score_mod_reads_has_an_edge():
    def run(self, q):
        slope = q.sum((0, 2, 3))
        return flex_attention(q, q, q, lambda score, b, h, i, j: score * slope[h] + self.bias[h])

    model, q = Net(run, bias=nn.Parameter(torch.ones(2))), torch.randn(1, 2, 8, 16)
    with torch.no_grad():
        log = tl.trace(model, q)
    op = log.find(tl.func("flex_attention"))[0]
    assert "sum_1_1" in op.parents
    assert "bias" in [param.address for param in op.params]


def test_a_module_compiled_in_place_has_the_notice():
    model = Net(lambda self, x: x.relu())
    model.compile(backend="eager")
    assert codes(tl.trace(model, torch.ones(2))) == ["compiled"]


@pytest.mark.parametrize("disk", [False, True])
def test_offloaded_weights_keep_their_names(disk, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = nn.Sequential(nn.Linear(3, 4), Net(lambda s, x: s.fc(s.fc(x)), fc=nn.Linear(4, 4)))
    model[1].fc.weight.data[1, 2] = torch.nan
    plain = tl.trace(model, torch.ones(3))
    if disk:
        accelerate.disk_offload(model, tmp_path, execution_device="cpu")
    else:
        accelerate.cpu_offload(model, execution_device="cpu")
    log = tl.trace(model, torch.ones(3))
    assert (log.num_params, list(log.params)) == (plain.num_params, list(plain.params))
    assert "1.fc.weight[1, 2]" in str(log.health)
    assert log.health.first_bad.source.file == __file__
    assert (log.outcome, log.verify().ok) == ("complete", True)


def test_a_selector_that_matches_nothing_warns_with_the_nearest_names():
    model = Net(lambda s, x: s.block(x), block=nn.Sequential(nn.Linear(2, 2), nn.ReLU()))
    for selector, nearest in [(tl.module("1"), "'block.1'"), (tl.func("rellu"), "'relu'")]:
        for use in (dict(save=selector), dict(intervene=tl.when(selector, tl.zero_ablate()))):
            with pytest.warns(tl.TorchLensWarning, match=f"names are {nearest}") as caught:
                tl.trace(model, torch.ones(2), **use)
            assert caught[0].filename == __file__
