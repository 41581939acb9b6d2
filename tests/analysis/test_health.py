import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchlens_nb as tl
from tests.capture.helpers import Net
from torchlens_nb.analysis.health import verdict_of
from torchlens_nb.capture.nonfinite import finite, origins, reach

NAN, INF = math.nan, math.inf
X = torch.tensor([[-1.0, 0.0, 2.0], [3.0, 4.0, -5.0], [1.0, 1.0, 1.0]])
FUTURE = torch.ones(3, 3, dtype=torch.bool).triu(1)


def masked(x):
    return x.masked_fill(FUTURE, -INF)


def attend(*operands):
    """On short rows, the fused CPU kernel gives finite results for a NaN in the query or key."""
    return F.scaled_dot_product_attention(*(each[None, None].contiguous() for each in operands))


def garbage():
    """`empty`, made to hold NaN as reused memory may."""
    torch.use_deterministic_algorithms(True)
    try:
        return torch.empty(3, 3)
    finally:
        torch.use_deterministic_algorithms(False)


def filled(rows, x):
    buffer = garbage()
    for row in range(rows):
        buffer[row].copy_(x[row])
    return buffer


def repaired(x):
    h = x.sqrt()
    h[h.isnan()] = 0
    return h


HEALTHY = {
    "mask": lambda x: masked(x).softmax(-1),
    "additive mask": lambda x: (x + torch.full((3, 3), -INF).triu(1)).log_softmax(-1).exp(),
    "mask into fused attention": lambda x: F.scaled_dot_product_attention(x, x, x, masked(x * 0)),
    "masked logits returned": lambda x: masked(x) / 0.7,
    "masked argmax": lambda x: masked(x).argmax(-1),
    "log of a mask": lambda x: (x + (~FUTURE).float().log()).softmax(-1),
    "lowest values add up": lambda x: (x + FUTURE * -3e38 + FUTURE * -3e38).softmax(-1),
    "where": lambda x: torch.where(x > 0, x.log(), 0),
    "sliced away": lambda x: (x.log() * 2)[2],
    "row dropped after a product": lambda x: (x.sqrt() @ x)[2:],
    "repaired in place": repaired,
    "nansum": lambda x: x.sqrt().nansum(),
    "clamped": lambda x: (1 / x).clamp(max=9),
    "logistic": lambda x: 1 / (1 + (x * -100).exp()),
    "only its shape is used": lambda x: torch.ones_like(x.sqrt()),
    "cast and dropped": lambda x: torch.where(x > 0, x.log().long().clamp(max=2) + 1, x.long()),
    "never used": lambda x: [x.sqrt(), x + 1][1],
    "uninitialised, then filled": lambda x: filled(3, x),
    "ignored by the loss": lambda x: F.cross_entropy(x.sqrt(), torch.tensor([-100, -100, 1])),
    "skipped by a stride": lambda x: F.avg_pool1d(x.flip(1)[:1].sqrt(), 2, 3),
    "garbage times beta zero": lambda x: torch.addmm(garbage(), x, x, beta=0),
    "garbage drawn over": lambda x: garbage().normal_(),
    "fmax": lambda x: x.sqrt().fmax(x),
    "large but finite": lambda x: (x.abs() * 12000).half(),
}
FAULTY = {
    "between masks": (lambda x: masked(masked(x).softmax(-1).neg().sqrt()).softmax(-1), "sqrt_1"),
    "beside a discarded one": (lambda x: torch.where(x > 0, x.log(), x.sqrt()), "sqrt_1"),
    "mixed with a discarded one": (lambda x: (x.sqrt() + 1 / (x - 1))[2], "div_1"),
    "overflow beside a mask": (lambda x: (masked(x) * 30).exp(), "exp_1"),
    "overflow, then softmax": (lambda x: (x * 30).exp().softmax(-1), "exp_1"),
    "overflow lost in a norm": (lambda x: x * (x * 99).half().pow(2).mean().rsqrt(), "pow_1"),
    "mask times zero": (lambda x: masked(x) * 0, "mul_1"),
    "row masked whole": (lambda x: masked(x)[:, 1:].softmax(-1), "softmax_1"),
    "target is masked": (
        lambda x: F.cross_entropy(masked(x), torch.tensor([2, 0, 0])),
        "cross_entropy_1",
    ),
    "decides an index": (lambda x: x.log().argsort(), "log_1"),
    "decides a comparison": (lambda x: x.sqrt() > 1, "sqrt_1"),
    "read into Python": (lambda x: x.sqrt().sum().item(), "sqrt_1"),
    "written into uninitialised memory": (lambda x: filled(3, x.sqrt()), "sqrt_1"),
    "uninitialised and used": (lambda x: filled(2, x) + 1, "empty_1"),
    "query of fused attention": (lambda x: attend(x.sqrt(), x, x), "sqrt_1"),
    "key of fused attention": (lambda x: attend(x, x.sqrt(), x), "sqrt_1"),
    "the only key": (lambda x: attend(x, x[:1].sqrt(), x[:1]), "sqrt_1"),
    "infinite key": (lambda x: attend(x, (x * 30).exp(), x), "exp_1"),
    "lost in sign": (lambda x: x.sqrt().sign(), "sqrt_1"),
    "lost in a step": (lambda x: x.sqrt().heaviside(x), "sqrt_1"),
    "lost in quantization": (
        lambda x: torch.fake_quantize_per_tensor_affine(x.sqrt(), 0.1, 0, -128, 127),
        "sqrt_1",
    ),
    "among many origins": (lambda x: sum((x - i).sqrt() for i in range(20)), "sqrt_1"),
    "in place": (lambda x: (x + 0).sqrt_().add_(1), "sqrt_1"),
}


@pytest.fixture(params=["batched", "at once", "as on an accelerator"])
def reading(request, monkeypatch):
    if request.param != "batched":
        monkeypatch.setattr(finite, "SMALL_BYTES", 0)
    if request.param == "as on an accelerator":
        monkeypatch.setattr(finite, "FREE_TO_READ", frozenset())


@pytest.mark.parametrize("save", ["all", "none"])
@pytest.mark.parametrize("run", HEALTHY.values(), ids=HEALTHY)
def test_no_false_alarm(run, save, reading):
    health = tl.trace(run, X, save=save).health
    assert (health.ok, health.first_bad, list(health.frontier)) == (True, None, [])


@pytest.mark.parametrize("save", ["all", "none"])
@pytest.mark.parametrize(("run", "blamed"), FAULTY.values(), ids=FAULTY)
def test_the_fault_is_blamed_where_it_began(run, blamed, save, reading):
    health = tl.trace(run, X, save=save).health
    assert health.ok is False
    assert health.first_bad.label.rpartition("_")[0] == blamed


def test_quiet_values_are_listed_with_their_reason():
    log = tl.trace(lambda x: masked(filled(3, x)).softmax(-1) + x.log().nan_to_num(), X)
    ops = log.recording.document.ops
    reasons = {ops[i].func: reason for i, reason in verdict_of(log.recording).quiet.items()}
    assert reasons["empty"] == "uninitialised memory"
    assert reasons["masked_fill"] == "intended mask"
    assert reasons["log"] == "discarded by the model"


def test_the_frontier_has_every_independent_fault_with_its_neighbours():
    log = tl.trace(lambda x: ((x + 0).sqrt() * 2 + (x - 9).log() * 3).sin(), X)
    funcs = [op.func_name for op in log.health.frontier]
    assert funcs == ["add", "sqrt", "mul", "sub", "log", "mul"]


@pytest.mark.parametrize("wrap", [nn.Parameter, nn.Buffer])
def test_a_bad_weight_is_named_even_after_its_repair(wrap, reading):
    model = nn.Sequential(Net(lambda self, x: x @ self.w, w=wrap(torch.ones(3, 3))))
    model[0].w.data[2, 1] = INF
    log = tl.trace(model, X + 9, save="none")
    model[0].w.data.zero_()
    assert "Infinity began at matmul_1_1 in 0" in str(log.health)
    assert f"{wrap.__name__.lower()} 0.w[2, 1] is inf" in str(log.health)


def test_the_bad_row_that_was_read_is_the_one_named():
    table = nn.Embedding(5, 2)
    table.weight.data[[1, 3], 1] = NAN
    assert "parameter weight[1, 1] is nan" in str(tl.trace(table, torch.tensor([0, 2])).health)
    log = tl.trace(table, torch.tensor([0, 3]))
    assert str(log.health).splitlines()[0].endswith("parameter weight[3, 1] is nan")


def test_a_bad_input_is_named_and_a_mask_from_outside_is_not():
    log = tl.trace(lambda pixels: pixels + 1, X.sqrt())
    assert log.health.first_bad.label == "input_1"
    assert "pixels[0, 0]" in str(log.health)
    mask = masked(torch.zeros(3, 3))
    assert tl.trace(torch.add, X, mask).health.ok
    assert tl.trace(Net(lambda self, x: x + self.mask, mask=nn.Buffer(mask)), X).health.ok


def test_a_block_is_judged_by_what_its_models_return_and_by_what_it_leaves():
    model = Net(lambda self, x: x.sqrt())
    with tl.record(model) as log:
        model(X).isnan()
        model(X.abs())
    assert log.health.first_bad.label == "sqrt_1_1:1"
    with tl.record() as log:
        X.log().sum()
    assert log.health.first_bad.func_name == "log"


def test_an_accelerator_is_read_once_a_window(monkeypatch):
    monkeypatch.setattr(finite, "FREE_TO_READ", frozenset())
    reads = []

    class Reads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            reads.extend([func] if func.__name__ in ("item", "tolist", "__bool__") else [])
            return func(*args, **(kwargs or {}))

    def run(x):
        for _ in range(finite.WINDOW_OPS):
            x = x.sin().relu_()
        return x

    with Reads():
        assert tl.trace(run, torch.ones(64, 64)).health.ok
    assert len(reads) == 3


@pytest.mark.parametrize(
    "use",
    [
        lambda cast: cast + 1,
        lambda cast: torch.where(X != 0, cast, X.long()),
        lambda cast: X[cast.clamp(0, 2)],
        lambda cast: X * (cast + 1).tolist()[2][0],
    ],
)
def test_a_bad_cell_that_is_used_as_an_integer_is_harmful(use):
    assert tl.trace(lambda x: use(x.log().long()), X).health.first_bad.label == "log_1_1"


@pytest.mark.parametrize("name", ["average", "side_loss"])
def test_a_value_that_a_module_keeps_was_not_discarded(name):
    def run(self, x, make):
        setattr(self, name, make(x))
        return x * 2

    model = Net(run, average=nn.Buffer(torch.zeros(3, 3)))
    assert tl.trace(model, X, torch.sqrt).health.first_bad.label == "sqrt_1_1"
    assert tl.trace(model, X, masked).health.ok
    assert tl.trace(model, X, lambda x: garbage()).health.ok


def test_a_block_in_which_nothing_ran_has_no_verdict():
    with tl.record() as log:
        pass
    assert log.health.ok is None


def test_the_op_that_hides_a_fault_is_named():
    log = tl.trace(lambda x: x.sqrt().sign(), X)
    assert log.output.isfinite().all()
    assert "sign_1_2 (test_health.py" in str(log.health).splitlines()[-1]


def test_many_origins_are_all_harmful_and_cost_a_bounded_record():
    log = tl.trace(lambda x: sum(x.log() + x.sqrt() for _ in range(30)), X)
    assert not log.health.quiet
    ops = log.recording.document.ops
    assert max(len(op.nonfinite.origins) for op in ops if op.nonfinite) == origins.MAX_ORIGINS + 1


def test_a_model_that_is_all_nan_is_followed_without_replays(monkeypatch):
    replays = []
    monkeypatch.setattr(reach, "invoke", lambda *given: replays.append(given))
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(40)))
    for weight in model.parameters():
        weight.data.fill_(NAN)
    log = tl.trace(model, X)
    assert "parameter 0.weight[0, 0] is nan" in str(log.health)
    assert " and 73 more" in str(log.health)
    assert len(replays) <= 1
    assert {op.nonfinite.origins for op in log.recording.document.ops[1:]} == {(1,)}


def test_health_is_not_claimed_for_what_was_not_checked():
    log = tl.trace(lambda x: [x.to("meta") + 1, x + 1][1], X)
    assert str(log.health).endswith("in what was checked, which leaves out 2 floating ops")


def test_a_nan_that_the_model_tests_for_before_it_raises_is_blamed():
    options = tl.options.CaptureOptions(on_error="return")
    log = tl.trace(
        lambda x: torch.distributions.Normal(x.sqrt(), 1.0, validate_args=True), X, options=options
    )
    assert (log.outcome, log.health.first_bad.func_name) == ("failed", "sqrt")


OUTLASTING = {
    "in a list": lambda x, kept: kept.append(x.sqrt()),
    "in a closure": lambda x, kept: (value for value in [x.sqrt()]),
    "in the input": lambda x, kept: [x.sqrt_().nan_to_num(), None][1],
    "in a row of the input": lambda x, kept: [x[0].sqrt_(), None][1],
}


@pytest.mark.parametrize("run", OUTLASTING.values(), ids=OUTLASTING)
def test_a_nan_that_outlasts_the_run_was_not_discarded(run):
    health = tl.trace(run, -torch.ones(2, 2), []).health
    assert (health.ok, health.first_bad.func_name) == (False, "sqrt")


def test_a_nan_that_is_dropped_or_repaired_does_not_outlast_the_run():
    def run(x, missing):
        x.sqrt()
        x[0].log_()
        x[0].zero_()
        return missing.add_(1).nan_to_num()

    assert tl.trace(run, -torch.ones(2, 2), torch.tensor([torch.nan])).health.ok


def test_following_a_nan_draws_no_random_number():
    def next_draw(call):
        torch.manual_seed(0)
        call(lambda x: torch.rrelu(x.sqrt(), training=True), torch.tensor([-1.0, 1.0, 4.0]))
        return torch.rand(())

    assert next_draw(tl.trace) == next_draw(lambda run, x: run(x))


@pytest.mark.parametrize("shift", [-9, 0, 9])
@pytest.mark.parametrize("inplace", [False, True])
def test_the_magnitude_of_a_relu_is_that_of_its_cells(shift, inplace):
    log = tl.trace(lambda x: F.relu(x + shift, inplace), torch.linspace(-3, 2, 10_000))
    assert log.recording.document.ops[2].absmax == log.output.max().item()


def test_a_relu_is_looked_at_when_its_operand_may_have_changed_unseen():
    def run(x):
        hidden = x + 1
        hidden.numpy()[0] = float("inf")
        return hidden.relu()

    assert tl.trace(run, torch.ones(10_000)).health.ok is False


@pytest.mark.parametrize(
    "scores",
    [
        lambda mask, x: mask + x @ x.T,
        lambda mask, x: torch.addmm(mask, x, x.T),
        lambda mask, x: torch.baddbmm(batch1=x[None], batch2=x.T[None], input=mask)[0],
    ],
)
def test_a_mask_that_is_added_to_a_product_is_still_a_mask(scores):
    def attend(x, diagonal):
        return scores(torch.full((3, 3), -torch.inf).triu(diagonal), x).softmax(-1)

    assert tl.trace(attend, torch.randn(3, 2), 1).health.ok
    assert tl.trace(attend, torch.randn(3, 2), 0).health.first_bad.func_name == "softmax"
