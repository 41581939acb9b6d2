"""A bad cell of a parameter or buffer is named, whatever becomes of it downstream."""

import random
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao.quantization import observer

import torchlens_nb as tl
from tests.capture.architectures import build
from tests.capture.helpers import Net
from torchlens_nb.analysis.health import verdict_of
from torchlens_nb.capture.nonfinite import weights

X = torch.tensor([[-1.0, 0.5, 2.0], [3.0, 4.0, -5.0]])


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    return nn.TransformerEncoder(layer, 1).eval(), lambda length: torch.randn(1, length, 8)


def recurrent():
    return nn.LSTM(4, 4), lambda length: torch.randn(length, 4)


def text(name):
    return lambda: (build(name)[0], lambda length: torch.randint(3, 50, (1, length)))


def vision():
    return build("resnet")[0], lambda length: torch.randn(1, 3, length, length)


MODELS = {"encoder": encoder, "lstm": recurrent, "resnet": vision}
MODELS |= {name: text(name) for name in ("gpt2", "llama", "bert")}


@pytest.mark.parametrize("length", [3, 24])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_nan_planted_in_each_weight_in_turn_is_named(name, length):
    torch.manual_seed(0)
    draw = random.Random(length)
    model, make_input = MODELS[name]()
    x = make_input(length)
    assert tl.trace(model, x, save="none").health.ok
    statistics = [pair for pair in model.named_buffers() if "running" in pair[0]]
    for address, weight in (*model.named_parameters(), *statistics):
        cell = tuple(draw.randrange(size) for size in weight.shape)
        before, weight[cell] = weight[cell].item(), nan
        health = tl.trace(model, x, save="none").health
        weight[cell] = before
        assert health.ok is False, address
        assert f" {address}{list(cell)} is nan" in str(health).splitlines()[0]


HIDDEN = {
    "cleaned": lambda self, x: x @ self.w.nan_to_num(0, 0, 0),
    "sliced away": lambda self, x: x * self.w[0],
    "saturated": lambda self, x: (x.abs() @ self.w).tanh().nan_to_num(),
    "result unused": lambda self, x: [x @ self.w, x][1],
    "empty batch": lambda self, x: x[:0] @ self.w,
    "times beta zero": lambda self, x: torch.addmm(self.w[1:], x, torch.eye(3), beta=0),
    "met by a sparse zero": lambda self, x: torch.eye(3)[:1].to_sparse() @ self.w,
    "met by padding": lambda self, x: F.conv2d(x[None, :1, :1], self.w[None, None], padding=1),
    "compared": lambda self, x: x * (self.w == 0).sum(),
    "then repaired": lambda self, x: x @ self.w.data.nan_to_num_(0, 0, 0),
}


@pytest.mark.parametrize("wrap", [nn.Parameter, nn.Buffer])
@pytest.mark.parametrize("run", HIDDEN.values(), ids=HIDDEN)
def test_a_nan_is_named_although_the_output_is_finite(run, wrap):
    model = Net(run, w=wrap(torch.ones(3, 3)))
    model.w.data[2, 0] = nan
    health = tl.trace(model, X, save="none").health
    assert health.ok is False
    assert f"{wrap.__name__.lower()} w[2, 0] is nan" in str(health).splitlines()[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("bad", [nan, inf])
def test_the_kernels_that_vouch_for_a_weight_keep_a_bad_cell_that_meets_zero(dtype, rows, bad):
    weight, x = torch.ones(64, 64, dtype=dtype), torch.zeros(rows, 64, dtype=dtype)
    weight[5, 5] = bad
    results = [F.linear(x, weight), x @ weight, x[0] @ weight, torch.addmm(x, x, weight)]
    results += [F.layer_norm(x, [64], weight[5]), F.rms_norm(x, [64], weight[5], 1e-5)]
    results += [F.conv2d(x.view(rows, 1, 8, 8), weight.view(64, 1, 8, 8))]
    assert not any(result.isfinite().all() for result in results)


def test_a_weight_that_a_finite_result_vouches_for_is_not_read_again(monkeypatch):
    looked_at = []
    monkeypatch.setattr(weights.WeightCheck, "_look", lambda _, index, *a: looked_at.append(index))
    model, inputs = build("gpt2")
    params = tl.trace(model, **inputs).recording.document.params
    assert [params[index].address for index in looked_at] == ["wte.weight", "wpe.weight"]


def test_every_damaged_weight_is_named_and_an_unused_one_is_not():
    model = Net(lambda self, x: self.b(self.a(x)), **{name: nn.Linear(3, 3) for name in "abc"})
    model.a.bias.data[1], model.b.weight.data[2, 0], model.c.bias.data[0] = nan, inf, nan
    verdict = str(tl.trace(model, X).health)
    assert "a.bias[1] is nan" in verdict
    assert "b.weight[2, 0] is inf" in verdict
    assert "c.bias" not in verdict


def test_an_infinite_variance_is_named_although_it_only_makes_zeros(tmp_path):
    model = nn.BatchNorm1d(3).eval()
    model.running_var[1] = inf
    log = tl.trace(model, X)
    assert log.output.isfinite().all()
    health = tl.load(log.save(tmp_path / "trace")).health
    assert (health.ok, health.first_bad.func_name) == (False, "batch_norm")
    assert "buffer running_var[1] is inf" in str(health)


@pytest.mark.parametrize("restore_state", [False, True])
def test_statistics_that_go_bad_inside_batch_norm_are_blamed_on_that_call(restore_state):
    norm = nn.BatchNorm1d(3).half()
    model = Net(lambda self, x: [self.norm(x * k) for k in (1, 3000, 1)], norm=norm)
    options = tl.options.CaptureOptions(restore_state=restore_state)
    health = tl.trace(model, X.half(), options=options).health
    assert (health.ok, health.first_bad.label[-2:]) == (False, ":2")
    assert "it wrote inf to buffer norm.running_var[0]" in str(health)


WRITES = {
    "in place": lambda self, x: self.w.add_(x[0].sqrt()),
    "through a view": lambda self, x: self.w[:2].copy_(x[0, :2].sqrt()),
    "through data": lambda self, x: self.w.data.copy_(x[0].sqrt()),
    "data assigned": lambda self, x: setattr(self.w, "data", x[0].sqrt()),
    "assigned": lambda self, x: setattr(self, "w", x[0].sqrt()),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_buffer_that_the_run_ruins_is_named(write):
    model = Net(lambda self, x: [write(self, x), x][1], w=nn.Buffer(torch.ones(3)))
    health = tl.trace(model, X).health
    assert (health.ok, health.first_bad.func_name) == (False, "sqrt")
    assert "buffer w[0] became nan" in str(health)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind",
    [
        observer.MinMaxObserver,
        observer.MovingAverageMinMaxObserver,
        observer.PerChannelMinMaxObserver,
        observer.HistogramObserver,
        torch.ao.quantization.FakeQuantize,
        torch.ao.quantization.FusedMovingAvgObsFakeQuantize,
    ],
)
def test_the_starting_values_of_an_observer_are_no_fault(kind):
    health = tl.trace(kind(), X).health
    assert health.ok, str(health)


def test_an_infinity_is_a_starting_value_only_if_the_run_replaces_it():
    def run(self, x, keep):
        least = torch.minimum(self.least, x.min())
        if keep:
            self.least = least
        return x - least

    model = Net(run, least=nn.Buffer(torch.tensor(inf)))
    assert "buffer least is inf" in str(tl.trace(model, X, False).health)
    assert tl.trace(model, X, True).health.ok


MASKS = {
    "buffer": nn.Buffer(torch.tensor([0.0, -inf, 0.0])),
    "with a bias": nn.Buffer(torch.tensor([-0.5, -inf, 2.0])),
    "frozen parameter": nn.Parameter(torch.tensor([0.0, -inf, 0.0]), requires_grad=False),
}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_a_mask_is_no_fault(mask):
    assert tl.trace(Net(lambda self, x: (x + self.mask[:3]).softmax(-1), mask=mask), X).health.ok


def test_a_bias_that_looks_like_a_mask_is_a_fault():
    model = nn.Sequential(nn.Linear(3, 3), nn.ReLU()).requires_grad_(False)
    model[0].bias.data = torch.tensor([0.0, -inf, 0.0])
    assert "parameter 0.bias[1] is -inf" in str(tl.trace(model, X).health)


def test_weights_that_are_only_overwritten_were_not_read():
    model = nn.Linear(3, 3)
    model.weight.data.fill_(nan)
    with tl.record(model) as log:
        model.reset_parameters()
        model(X)
    assert log.health.ok, str(log.health)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_cell_of_a_sparse_weight_has_its_own_index(layout):
    links = torch.tensor([[0, 0], [1, nan]]).to_sparse(layout=layout)
    model = Net(lambda self, x: torch.sparse.mm(self.links, x), links=nn.Buffer(links))
    assert "buffer links[1, 1] is nan" in str(tl.trace(model, X).health)


def test_a_tensor_from_outside_may_hold_nan_unless_a_kernel_swallows_it():
    outside = X.sqrt()[None, None]
    assert tl.trace(lambda x: x * outside.nan_to_num(), X).health.ok
    log = tl.trace(lambda x: F.scaled_dot_product_attention(outside, x, x), X[None, None])
    assert "[0, 0, 0, 0] is nan" in str(log.health)


READ_BY_PYTHON = {
    "item": lambda self, x: x * self.w.item(),
    "dropped by max": lambda self, x: x * max(1.0, float(self.w)),
    "branch": lambda self, x: x if self.w else -x,
    "numpy": lambda self, x: x * len(self.w.numpy()),
}


@pytest.mark.parametrize("run", READ_BY_PYTHON.values(), ids=READ_BY_PYTHON)
def test_a_weight_that_only_python_reads_is_named(run):
    model = Net(run, w=nn.Buffer(torch.ones(1)))
    assert tl.trace(model, X).health.ok
    model.w[0] = nan
    health = tl.trace(model, X).health
    assert health.ok is False
    assert str(health).splitlines()[0].endswith("buffer w[0] is nan")


def test_statistics_that_are_views_of_a_buffer_are_checked():
    def run(self, x):
        return F.batch_norm(x, self.both[0], self.both[1], training=True)

    model = Net(run, both=nn.Buffer(torch.ones(2, 3).half()))
    assert "it wrote inf to buffer both[1, 0]" in str(tl.trace(model, X.half() * 3000).health)


def test_a_buffer_is_no_mask_if_its_infinity_never_reaches_the_softmax():
    model = Net(lambda self, x: (x + self.shift).relu().softmax(-1), shift=MASKS["with a bias"])
    assert "buffer shift[1] is -inf" in str(tl.trace(model, X).health)


def test_a_parameter_that_is_passed_as_an_input_is_checked_whole():
    health = tl.trace(lambda w: w[0], nn.Parameter(torch.tensor([1, nan]))).health
    assert "the input w[1] is not finite" in str(health)


def test_a_file_without_faults_still_names_a_nan_weight_that_it_has_as_a_cause():
    model = Net(lambda self, x: (x * self.w).nan_to_num(), w=nn.Buffer(torch.tensor([1, nan, 1])))
    recording = tl.trace(model, X).recording
    recording.document.params[0].fault = None
    assert "buffer w[1] is nan" in verdict_of(recording).headline
