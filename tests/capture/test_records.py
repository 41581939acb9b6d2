"""Labels, modules, parameters, sources and containers."""

import dataclasses
import inspect
import subprocess
import sys
from collections import deque, namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import torchlens_nb as tl
from tests.capture.helpers import Net, codes, labels


def test_labels_count_functions_places_and_passes():
    def run(self, x):
        h = self.fc(x)
        h += self.fc(h)
        return h.chunk(2)

    log = tl.trace(Net(run, fc=nn.Linear(2, 2)), torch.randn(2, 2))
    assert labels(log) == [
        *("input_1", "linear_1_1:1", "linear_1_1:2", "add_1_2"),
        *("chunk_1_3", "chunk_2_4", "output_1", "output_2"),
    ]
    assert list(log["add_1"].parents) == ["linear_1_1:1", "linear_1_1:2"]


def test_a_loop_is_one_layer_however_hot_it_gets():
    def run(x):
        for _ in range(300):
            x = torch.tanh(x).sin()
        return x.sin().sin()

    log = tl.trace(run, torch.ones(1))
    passes = {layer.label: layer.num_passes for layer in log.layers}
    assert passes == {
        "tanh_1_1": 300,
        "sin_1_2": 300,
        "sin_2_3": 1,
        "sin_3_4": 1,
        "input_1": 1,
        "output_1": 1,
    }


def test_operands_are_in_the_order_written():
    log = tl.trace(lambda x, y: torch.cat([2 - x, y / x], dim=0), torch.ones(1), torch.ones(1))
    ops = log.recording.document.ops
    assert [(a.name, a.op, a.text) for a in ops[2].args] == [("0", None, "2"), ("1", 0, None)]
    assert [a.op for a in ops[3].args] == [1, 0]
    assert [a.name for a in ops[4].args] == ["0[0]", "0[1]", "dim"]
    assert [op.name for op in ops[:2]] == ["x", "y"]
    assert log.verify().ok


def test_source_is_the_innermost_line_outside_torch():
    def run(self, x):
        return self.layers(x)

    log = tl.trace(Net(run, layers=nn.Sequential(nn.Linear(2, 2))), torch.ones(2))
    source = log.recording.document.ops[1].source
    assert (source.file, source.line) == (__file__, inspect.getsourcelines(run)[1] + 1)
    assert source.text == "return self.layers(x)"
    assert log["linear_1"].module == "layers.0"


def test_shared_weights_and_modules_are_counted_once():
    first, second, act = nn.Linear(3, 3, bias=False), nn.Linear(3, 3), nn.Tanh()
    second.weight = first.weight
    log = tl.trace(nn.Sequential(first, act, nn.Sequential(second, act)), torch.ones(3))
    assert log.num_params == 12
    assert log.params["2.0.weight"].address == "0.weight"
    assert len(log.params["0.weight"].used_by) == 2
    assert log["2.1"].num_passes == 2


def test_modules_without_a_root_take_their_class_names():
    first, second = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2))
    third = nn.Linear(2, 2)
    log = tl.trace(lambda x: third(second(first(x))), torch.ones(2))
    assert [op.module for op in log.ops[1:-1]] == ["Linear", "Sequential.0", "Linear_2"]
    assert log.num_params == 18


def test_lazy_modules_are_recorded_without_their_initialisation():
    model = nn.Sequential(nn.LazyConv1d(3, 1), nn.LazyInstanceNorm1d(affine=True))
    log = tl.trace(model, torch.randn(1, 5, 4))
    assert labels(log) == ["input_1", "conv1d_1_1", "instance_norm_1_2", "output_1"]
    assert log.params["0.weight"].shape == (3, 5, 1)
    assert log.recording.document.modules[1].type == "Conv1d"
    assert log.verify().ok


@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, parametrizations.spectral_norm])
def test_computed_parameters_are_ops(wrap):
    log = tl.trace(wrap(nn.Linear(3, 3)), torch.ones(3))
    assert len(log.find(tl.func("linear"))[0].parents) == 2
    assert all(param.used_by for param in log.params.values())
    assert log.verify().ok


class Slotted:
    __slots__ = ("itself", "tensor", "unset")


@dataclasses.dataclass
class Batch:
    items: object


def test_tensors_are_found_in_any_container():
    inner = Slotted()
    inner.tensor, inner.itself = torch.ones(1), inner
    pair = namedtuple("Pair", "a b")(deque([torch.ones(2)]), {"k": inner})

    def run(batch):
        return Batch([batch.items.a[0] * batch.items.b["k"].tensor, None, "text"])

    log = tl.trace(run, Batch(pair))
    names = [op.name for op in log.recording.document.ops if op.name]
    assert names == ["batch.items[0][0]", "batch.items[1]['k'].tensor", ".items[0]"]
    assert list(log["mul_1"].parents) == ["input_1", "input_2"]
    assert isinstance(log.output, Batch)


def test_outside_tensors_are_named_constants():
    outside = torch.ones(2)
    log = tl.trace(Net(lambda self, x: x * self.table + outside, table=torch.ones(2)), outside + 1)
    assert list(log.buffers) == ["table", "constant"]
    assert log.verify().checked == 2


def test_a_residual_does_not_pass_through_an_idle_cast():
    norm = Net(lambda self, x: x.to(torch.float32) * 2)
    model = Net(lambda self, x: x + self.drop(self.norm(x)), norm=norm, drop=nn.Dropout()).eval()
    log = tl.trace(model, torch.ones(2))
    assert list(log["add_1"].parents) == ["input_1", "dropout_1_3"]


@pytest.mark.parametrize(
    ("run", "shapes", "flops"),
    [
        (F.linear, [(5, 3), (7, 3)], 2 * 5 * 3 * 7),
        (lambda x, w: F.linear(weight=w, input=x), [(5, 3), (7, 3)], 2 * 5 * 3 * 7),
        (torch.matmul, [(2, 1, 4, 3), (6, 3, 5)], 2 * 12 * 4 * 3 * 5),
        (lambda a, b: torch.einsum("...ij,jk->...ik", a, b), [(2, 4, 3), (3, 5)], 2 * 8 * 3 * 5),
        (lambda x, w: F.conv2d(x, w, groups=2), [(4, 5, 5), (6, 2, 3, 3)], 2 * 54 * 18),
        (F.conv_transpose1d, [(1, 4, 5), (4, 6, 3)], 2 * 5 * 4 * 6 * 3),
        (F.scaled_dot_product_attention, [(2, 5, 4), (2, 7, 4), (2, 7, 4)], 4 * 2 * 5 * 7 * 4),
    ],
)
def test_flops(run, shapes, flops):
    assert tl.trace(run, *map(torch.ones, shapes)).flops == flops


def test_multi_head_attention_is_opened_and_its_changed_path_is_told():
    x = torch.randn(1, 3, 4)
    log = tl.trace(nn.MultiheadAttention(4, 2, batch_first=True), x, x, x)
    assert log.find(tl.func("softmax"))
    assert codes(log) == []
    with torch.no_grad():
        log = tl.trace(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(), x)
    assert codes(log) == ["fused_path"]
    assert log.verify().ok


def test_keywords_that_clash_go_through_input_kwargs():
    log = tl.trace(
        lambda x, save, model: x * save + model, torch.ones(1), model=1, input_kwargs={"save": 3}
    )
    assert log.output.item() == 4


@pytest.mark.parametrize(
    "keywords",
    [{"save": "some"}, {"options": {}}, {"intervene": abs}, {"backward": 1}, {"input_kwargs": []}],
)
def test_bad_arguments_name_themselves(keywords):
    with pytest.raises(tl.UsageError, match=next(iter(keywords))):
        tl.trace(torch.sin, torch.ones(1), **keywords)


@pytest.mark.parametrize(
    ("module", "inputs", "flops"),
    [
        (nn.LSTM(3, 4, num_layers=2), [(5, 2, 3)], 2 * 10 * 16 * (3 + 4 + 4 + 4)),
        (nn.GRU(3, 4, bidirectional=True), [(5, 3)], 2 * 5 * 12 * (3 + 4) * 2),
        (nn.LSTMCell(3, 4), [(2, 3)], 2 * 2 * 16 * (3 + 4)),
        (nn.Bilinear(3, 4, 5), [(2, 3), (2, 4)], 2 * 2 * 3 * 4 * 5),
    ],
)
def test_flops_of_fused_layers(module, inputs, flops):
    assert tl.trace(module, *map(torch.randn, inputs)).flops == flops


def test_a_notebook_cell_is_named_as_the_notebook_names_it(tmp_path):
    cells = (
        "import torch, torchlens_nb as tl\nprint(tl.trace(torch.sin, torch.ones(1))[1].source)\n"
    )
    command = [sys.executable, "-m", "IPython", "--simple-prompt", f"--ipython-dir={tmp_path}"]
    assert "In[2]:1" in subprocess.check_output(command, input=cells, text=True)


def test_a_move_that_moves_nothing_changes_no_weight_and_hides_no_name():
    layer = nn.Linear(2, 2)
    log = tl.trace(lambda: layer.to("cpu")(torch.ones(2)))
    assert list(log.params.keys()) == ["Linear.weight", "Linear.bias"]
    assert not log.notices


def test_a_helper_that_all_layers_share_lies_in_the_layer_that_calls_it():
    helper = nn.Tanh()

    class Layer(nn.Module):
        def forward(self, x):
            return helper(helper(x))

    log = tl.trace(nn.Sequential(Layer(), Layer()), torch.ones(2))
    places = [op.module for op in log.ops if op.func_name == "tanh"]
    assert places == ["0.Tanh", "0.Tanh", "1.Tanh", "1.Tanh"]
    assert log["1.Tanh"].num_passes == 2
