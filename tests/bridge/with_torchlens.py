"""Real TorchLens traces. It patches torch, so test_real_packages.py runs this file apart."""

import gc

import pytest
import torch
import torchlens
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from torch import nn

import torchlens_nb as tl
from torchlens_nb.bridge.torchlens import is_torchlens_trace

X = torch.linspace(-1, 1, 12).reshape(3, 4)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x):
        h = self.fc(x)
        h += self.fc(h)
        return self.norm(h)


class Model(nn.Module):
    def __init__(self, then=lambda self, h: h):
        super().__init__()
        self.block = Twice()
        self.then = then
        self.register_buffer("mask", torch.tensor([0, 0, 0, -torch.inf]))
        self.eval()

    def forward(self, x):
        left, right = (self.block(x) + self.mask).softmax(-1).chunk(2, dim=1)
        return {"y": self.then(self, torch.cat([right, left], dim=1))}


def failure_of(model):
    with pytest.raises((RuntimeError, ValueError)) as caught:
        torchlens.trace(model, X)
    return caught.value.partial_log


@pytest.fixture(scope="module")
def traced():
    model = Model()
    theirs = torchlens.trace(model, X)
    return model, theirs, tl.from_torchlens(theirs)


def test_labels_edges_and_values_are_theirs(traced):
    _, theirs, log = traced
    assert len(log.ops) == len(theirs.ops)
    for their_op, op in zip(theirs.ops, log.ops, strict=True):
        assert log[their_op.label] == op
        assert sorted(op.parents) == sorted(their_op.parents)
        assert op.out.data_ptr() == their_op.out.data_ptr()
    assert log["linear_1_1"].num_passes == 2
    assert (log["iadd_1_2"].func_name, log["iadd_1_2"].is_inplace) == ("add", True)


def test_modules_parameters_and_lines(traced):
    model, _, log = traced
    assert (log.outcome, log.num_params, log.flops) == ("complete", 28, 2 * 2 * 3 * 4 * 4)
    assert log["block.fc:2"].label == "linear_1_1:2"
    assert log["block.fc:2"].source.text == "h += self.fc(h)"
    assert (log.modules["block"].type, log.modules["block.fc"].num_calls) == ("Twice", 2)
    assert log["block"].func_name == "batch_norm"
    assert log["block.fc.weight"].value.data_ptr() == model.block.fc.weight.data_ptr()
    assert log["block.fc.weight"].used_by == ("linear_1_1:1", "linear_1_1:2")
    assert log.verify().checked == 0
    assert log.summary().without_formula == {"add": 2, "batch_norm": 1, "softmax": 1}


def test_the_output_of_a_module_is_the_one_made_last():
    class Pair(nn.Module):
        def forward(self, x):
            cache = x + 1
            return cache.tanh(), cache

    assert tl.from_torchlens(torchlens.trace(nn.Sequential(Pair()), X))["0"].func_name == "tanh"


@pytest.mark.parametrize(
    ("then", "first_bad"),
    [
        (lambda self, h: h, None),
        (lambda self, h: h.masked_fill(h < 0.1, -torch.inf).softmax(-1), None),
        (lambda self, h: torch.where(h > 0, h.log(), 0.0), None),
        (lambda self, h: (h - 2).sqrt() * 2, "sqrt"),
        (lambda self, h: (h - 2).sqrt().argmax(-1), "sqrt"),
        (lambda self, h: (h[:, :1] + self.mask[3]).softmax(-1), "softmax"),
    ],
)
def test_the_verdict_tells_masks_and_discarded_cells_from_harm(then, first_bad):
    model = Model(then)
    health = tl.from_torchlens(torchlens.trace(model, X)).health
    assert health.ok is (first_bad is None)
    assert (health.first_bad and health.first_bad.func_name) == first_bad


def test_a_bad_weight_is_named():
    model = Model()
    model.block.fc.weight.data[1, 2] = torch.nan
    assert "block.fc.weight[1, 2] is nan" in str(
        tl.from_torchlens(torchlens.trace(model, X)).health
    )


def test_damaged_weights_are_named_although_no_output_shows_them():
    table = nn.Sequential(nn.Embedding(4, 2))
    table[0].weight.data[3, 1] = torch.nan
    health = tl.from_torchlens(torchlens.trace(table, torch.tensor([0]))).health
    assert "0.weight[3, 1] is nan" in str(health)
    norm = nn.Sequential(nn.BatchNorm1d(4)).half()
    health = tl.from_torchlens(torchlens.trace(norm, X.half() * 3000)).health
    assert "buffer 0.running_var[0] is not finite" in str(health)


def test_what_torchlens_did_not_keep_is_said():
    theirs = torchlens.trace(Model(), X, save=torchlens.func("linear"))
    gc.collect()
    log = tl.from_torchlens(theirs)
    assert log.health.ok is None
    assert not log["softmax_1"].has_saved_activation
    assert "may have begun there unchecked" in log.notices[1]
    assert log.notices[2].startswith("4 parameters have no value")


def test_a_nan_that_flows_into_unsaved_ops_is_not_called_discarded():
    model = Model(lambda self, h: (h - 2).sqrt().argmax(-1))
    health = tl.from_torchlens(torchlens.trace(model, X, save=torchlens.func("sqrt"))).health
    assert (health.ok, health.first_bad.func_name) == (False, "sqrt")


def test_a_halted_trace_is_partial():
    theirs = torchlens.trace(Model(), X, halt=lambda call: call.func_name == "softmax")
    log = tl.from_torchlens(theirs)
    assert log.outcome == "partial"
    assert "leaves out the rest of the run" in str(log.health)


def test_a_failed_trace_names_the_call_that_raised():
    partial = failure_of(Model(lambda self, h: self.block(h[:, :3])))
    log = tl.from_torchlens(partial)
    failed = log.failed_op
    assert (log.outcome, failed.func_name, failed.module) == ("failed", "linear", "block.fc")
    assert failed.source.text == "h = self.fc(x)"
    assert [log[parent].shape for parent in failed.parents] == [(3, 3)]
    assert [param.address for param in failed.params] == ["block.fc.weight", "block.fc.bias"]
    assert (log.modules["block"].type, log.modules["block"].num_calls) == ("Twice", 2)
    assert log["linear_1_2_raw"].out.data_ptr() == partial.raw_layers[1].out.data_ptr()
    assert "cannot be multiplied" in log._repr_html_()


def test_an_error_that_the_model_raises_itself():
    def refuse(self, h):
        raise ValueError("no")

    failed = tl.from_torchlens(failure_of(Model(refuse))).failed_op
    assert (failed.module, failed.source.text) == ("", 'raise ValueError("no")')


@pytest.mark.parametrize("fails", [False, True])
def test_views_and_files_take_their_trace_directly(traced, fails, tmp_path):
    theirs = failure_of(Model(lambda self, h: h @ h)) if fails else traced[1]
    assert tl.explore(theirs) is not None
    assert "softmax_1_" in tl.export.html(theirs, tmp_path / "report.html").read_text("utf-8")
    log = tl.from_torchlens(theirs)
    assert torch.equal(tl.load(log.save(tmp_path / "saved"))[1].out, log[1].out)


def test_the_magic_explores_their_trace(traced, tmp_path):
    shell = InteractiveShell.instance(ipython_dir=str(tmp_path), user_ns={"theirs": traced[1]})
    shell.extension_manager.load_extension("torchlens_nb")
    with capture_output() as captured:
        shell.run_line_magic("torchlens", "explore theirs")
    assert "Explorer of Model" in captured.outputs[0].data["text/plain"]


def test_other_objects_are_refused(traced):
    assert not is_torchlens_trace(traced[2])
    with pytest.raises(tl.TorchLensError, match=r"not a builtins\.dict"):
        tl.from_torchlens({})
