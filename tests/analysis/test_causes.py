"""The verdict says why, from the operands that were at hand during capture."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchlens_nb as tl
from tests.capture.helpers import Net
from torchlens_nb.export.privacy import for_sharing
from torchlens_nb.results.trace import Trace

RETURN = tl.options.CaptureOptions(on_error="return")
X = torch.tensor([[4.0, 0.0, -2.5], [1.0, 0.0, 3.0]])
IDS = torch.tensor([1, 1234])
IGNORED = torch.tensor([-100, -100])

# For each run: the end of the headline, and the line of evidence.
BAD_CELLS = {
    "log": (lambda x: (x - 9).log(), "logarithm of a negative number", "sub_1_1[0, 0] is -5"),
    "log of zero": (lambda x: x.abs().log2(), "logarithm of zero", "abs_1_1[0, 1] is 0"),
    "log1p": (torch.log1p, "logarithm of a negative number", "[0, 2] is -2.5"),
    "root": (lambda x: x.sqrt(), "square root of a negative number", "the input x[0, 2] is -2.5"),
    "root in place": (lambda x: (x + 0).sqrt_(), "square root of a negative number", ""),
    "power": (lambda x: x**0.5, "a negative number to a fractional power", "x[0, 2] is -2.5"),
    "literal base": (lambda x: 0**x, "zero to a negative power", "x[0, 2] is -2.5"),
    "correction": (lambda x: x.var(0, correction=2), "leaves no degrees of freedom", ""),
    "inside a norm": (lambda x: F.layer_norm(x * 1e20, [3]), "overflow in float32", "is 4e+20"),
    "divisor": (lambda x: x / x.sum(0), "division by zero", "sum_1_1[1] is 0"),
    "reflected": (lambda x: 1 / x, "division by zero", "the input x[0, 1] is 0"),
    "literal divisor": (lambda x: x / 0, "division by zero", "the Python number 0"),
    "lost eps": (
        lambda x: x.half() / (x.half().square() + 1e-9).sqrt(),
        "division by zero, because eps is zero in float16",
        "is 0; the eps in it is 1e-09",
    ),
    "normalize": (lambda x: F.normalize(x.half(), dim=0), "eps is zero in float16", "1e-12"),
    "no eps": (lambda x: F.layer_norm(x * 0, [3], eps=0), "because eps is zero", "eps is 0"),
    "kl_div": (lambda x: F.kl_div(x, x, reduction="sum"), "log_target=True meant?", "is -2.5"),
    "domain": (lambda x: x.acos(), "domain of acos, which is -1 to 1", "x[0, 0] is 4"),
    "exp": (
        lambda x: (x * 3).half().exp(),
        "overflow in float16",
        "[0, 0] is 12, and the result would be 162755; float16 holds at most 65504",
    ),
    "cast": (lambda x: (x * 2e4).half(), "overflow in float16", "[0, 0] is 80000; float16 holds"),
    "product": (
        lambda x: (x * 100).half() @ (x.T * 100).half(),
        "overflow in float16",
        "is 400, and the result would be 222500",
    ),
    "far past float64": (lambda x: (x * 500).exp(), "overflow in float32", "is 2000; float32"),
    "ignored": (
        lambda x: F.cross_entropy(x, IGNORED),
        "every label is ignored, so the mean is 0 / 0",
        "holds only -100, the ignore_index",
    ),
    "ignored, by a module": (
        lambda x: nn.NLLLoss(ignore_index=0)(x, IGNORED * 0),
        "every label is ignored, so the mean is 0 / 0",
        "holds only 0",
    ),
    "empty": (lambda x: x[x > 9].mean(), "an empty tensor is 0 / 0", "getitem_1_2 has no cells"),
    "one sample": (lambda x: x[:1].std(0), "variance of a single number is 0 / 0", ""),
}
FAILURES = {
    "embedding": (lambda x: F.embedding(IDS, x), "2 rows, so the range is 0 to 1", "[1] is 1234"),
    "label": (
        lambda x: F.cross_entropy(x, torch.tensor([-100, 3])),
        "there are 3 classes, so the range is 0 to 2",
        "[1] is 3",
    ),
    "one_hot": (lambda x: F.one_hot(IDS, 5), "the range is 0 to 4", "[1] is 1234"),
    "gather": (lambda x: x.gather(1, -IDS[None]), "the range is 0 to 2", "[0, 0] is -1"),
    "index_select": (lambda x: x.index_select(dim=0, index=IDS), "0 to 1", "[1] is 1234"),
    "subscript": (
        lambda x: x[None, ..., IDS],
        "dimension 1 has size 3, so the range is -3 to 2",
        "[1] is 1234",
    ),
    "literal": (lambda x: x[:, [0, 7]], "the range is -3 to 2", "the index is 7"),
    "index_put": (lambda x: x.index_put((IDS,), x[0]), "-2 to 1", "[1] is 1234"),
    "assignment": (lambda x: x.clone().__setitem__(IDS, 0), "-2 to 1", "[1] is 1234"),
    "probability": (
        lambda x: F.binary_cross_entropy(x, x * 0),
        "a probability is outside 0 to 1",
        "the input x[0, 0] is 4",
    ),
    "integers": (lambda x: IDS // (IDS - 1), "integer division by zero", "sub_1_1[0] is 0"),
}
CASES = BAD_CELLS | FAILURES


@pytest.mark.filterwarnings("ignore:(std|var)")
@pytest.mark.parametrize(("run", "why", "evidence"), CASES.values(), ids=CASES)
def test_the_cause_needs_no_saved_value_and_survives_a_file(run, why, evidence, tmp_path):
    log = tl.trace(run, X, save="none", options=RETURN)
    headline, *details = str(tl.load(log.save(tmp_path / "trace")).health).splitlines()
    assert headline.endswith(why)
    assert evidence in "".join(line for line in details if line.startswith("Cause:"))


@pytest.mark.parametrize(
    "run",
    [
        lambda x: x * float("nan"),
        lambda x: x.masked_fill(x == 0, -torch.inf).sum(),
        lambda x: x.masked_fill(x == 0, -torch.inf) * 0,
        lambda x: x.gather(1, IDS[:1]),
        lambda x: F.cross_entropy(x, torch.tensor([0, 1, 2])),
        # These fail for their shapes, before any value is looked at.
        lambda x: x.gather(1, IDS),
        lambda x: F.cross_entropy(x, torch.tensor([0, 1, 7])),
        lambda x: F.binary_cross_entropy(x, x[0]),
        # The zero is overwritten, so nothing tells it from an overflow.
        lambda x: (x + 0).reciprocal_(),
        lambda x: (x + 0).pow_(-1),
    ],
)
def test_no_cause_is_made_up(run):
    log = tl.trace(run, X, save="none", options=RETURN)
    assert log.health.ok is False
    assert not any(op.reason for op in log.recording.document.ops)


def test_an_overwritten_operand_is_quoted_when_it_was_saved():
    assert "add_1_1[0, 2] is -2.5" in str(tl.trace(lambda x: (x + 0).sqrt_(), X).health)


def test_a_buffer_under_a_root_is_named():
    norm = nn.BatchNorm1d(3).eval()
    norm.running_var[1] = -0.5
    assert "Cause: buffer running_var[1] is -0.5" in str(tl.trace(norm, X).health)
    model = Net(lambda self, x: x / (self.var + 1e-5).sqrt(), var=nn.Buffer(norm.running_var))
    assert "it is computed from buffer var" in str(tl.trace(model, X).health)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("kind", ["Adam", "AdamW", "RMSprop", "Adagrad", "Adamax", "NAdam"])
def test_the_weight_that_the_optimizer_ruined_is_named_with_its_eps(kind, foreach):
    model = nn.ModuleDict({"gain": nn.PReLU(), "table": nn.Embedding(3, 2)}).half()
    model.table.weight.data.fill_(-1)
    optimizer = getattr(torch.optim, kind)(model.parameters(), foreach=foreach)
    with tl.record(model, save="none") as log:
        model.gain(model.table(torch.tensor([0]))).sum().backward()
        optimizer.step()
    verdict = str(log.health)
    assert verdict.splitlines()[0].endswith("division by zero, because eps is zero in float16")
    assert "Damaged by the run: parameter table.weight[1, 0] became nan" in verdict
    assert "gain.weight" not in verdict


@pytest.mark.parametrize("settings", [{}, {"fused": True}], ids=str)
def test_an_eps_of_zero_is_named(settings):
    table = nn.Embedding(3, 2)
    optimizer = torch.optim.Adam(table.parameters(), eps=0, **settings)
    with tl.record(table) as log:
        table(torch.tensor([0])).sum().backward()
        optimizer.step()
    assert "because eps is zero" in str(log.health)


@pytest.mark.parametrize("name", ["root", "exp", "embedding"])
def test_share_safe_keeps_the_cause_and_hides_its_values(name):
    run, why, evidence = CASES[name]
    log = tl.trace(run, X, options=RETURN)
    verdict = str(Trace(for_sharing(log.recording, share_safe=True)).health)
    assert why in verdict
    assert evidence.partition(" is ")[2][:4] not in verdict


def test_share_safe_still_names_a_damaged_weight():
    table = nn.Embedding(3, 2)
    table.weight.data[2, 1] = torch.nan
    log = tl.trace(table, torch.tensor([0]))
    assert "weight[2, 1] is nan" in str(Trace(for_sharing(log.recording, share_safe=True)).health)
