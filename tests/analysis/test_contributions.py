"""Contributions against autograd on a twin in which every use of a value is a copy of its own."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import torchlens_nb as tl


def frozen(a):
    with torch.no_grad():
        return torch.cos(a)


# Each is one op on 2 × 2 tensors, with the number of its operands.
STEPS = {
    "add": (torch.add, 2),
    "sub": (torch.sub, 2),
    "mul": (torch.mul, 2),
    "matmul": (torch.matmul, 2),
    "tanh": (torch.tanh, 1),
    "softmax": (lambda a: a.softmax(0), 1),
    "transpose": (torch.t, 1),
    "detach": (torch.detach, 1),
    "frozen": (frozen, 1),
}
picks = st.integers(0, 20)
programs = st.lists(st.tuples(st.sampled_from(sorted(STEPS)), picks, picks), min_size=1, max_size=9)


def run(program, x, y, use=lambda value, *where: value):
    values = [x, y]
    for name, *chosen in program:
        func, arity = STEPS[name]
        sources = [pick % len(values) for pick in chosen[:arity]]
        values.append(func(*(use(values[s], s, len(values), at) for at, s in enumerate(sources))))
    end = len(values)
    return values, (use(values[-1], end - 1, end, 0) * use(x, 0, end, 1)).sum()


@settings(max_examples=60)
@given(programs)
def test_each_use_matches_autograd_and_they_add_up(program):
    torch.manual_seed(0)
    x, y = (torch.randn(2, 2, dtype=torch.float64, requires_grad=True) for _ in range(2))
    log = tl.trace(lambda x, y: run(program, x, y)[1], x, y, backward=True)
    copies = {}
    values, loss = run(program, x, y, lambda value, *where: copies.setdefault(where, value.clone()))

    def oracle(value):
        if not value.requires_grad:
            return torch.zeros_like(value)
        return torch.autograd.grad(loss, value, retain_graph=True, materialize_grads=True)[0]

    for op, value in zip(log.ops, values, strict=False):
        expected = {
            (log[consumer].label, operand): oracle(copy)
            for (source, consumer, operand), copy in copies.items()
            if source == op.index
        }
        found = {(part.consumer, part.operand): part.value for part in op.contributions}
        assert_close(found, expected)
        if op.record.grad:
            assert_close(op.grad, oracle(value))
            assert_close(sum(found.values()), op.grad)
        else:
            assert not oracle(value).any()


VIEWS = [lambda a: a.t(), lambda a: a[:1], lambda a: a[:, -1:], lambda a: a.contiguous()]
WRITES = [lambda a: a.mul_(3), lambda a: a.add_(1), lambda a: a.neg_(), lambda a: a.fill_(2)]


@settings(max_examples=80)
@given(st.lists(st.tuples(st.sampled_from(["view", "write", "read"]), picks, picks), max_size=10))
def test_they_add_up_across_views_and_writes(program):
    def f(x):
        aliases, total = [x * 2], x.sum()
        for step, (action, which, how) in enumerate(program):
            value = aliases[which % len(aliases)]
            if action == "view":
                aliases.append(VIEWS[how % 4](value))
            elif action == "write":
                WRITES[how % 4](value)
            else:
                total = total + (value * (step + 2)).sum()
        return total + sum(value.sum() for value in aliases)

    x = torch.rand(2, 3, dtype=torch.float64, requires_grad=True)
    log = tl.trace(f, x, backward=True)
    assert_close(log["input_1"].grad, torch.autograd.grad(f(x), x)[0])
    for op in log.ops:
        if op.record.grad:
            total = sum(part.value for part in op.contributions)
            assert_close(total, op.grad, msg=op.label)


def test_a_square_gives_two():
    log = tl.trace(lambda x: x * x, torch.tensor(3.0), backward=True)
    parts = [(part.consumer, part.operand, part.value) for part in log["input_1"].contributions]
    assert parts == [("mul_1_1", 0, 3), ("mul_1_1", 1, 3)]
    [seed] = log["mul_1"].contributions
    assert (seed.consumer, seed.kind, seed.value) == ("output_1", "seed", 1)


def test_boundaries_are_named_and_pass_nothing():
    def f(x):
        x.exp()
        with torch.no_grad():
            view = x.view(())
        return x * x.detach() * frozen(x) * view

    log = tl.trace(f, torch.tensor(2.0), backward=True)
    kinds = {part.consumer.split("_")[0]: part.kind for part in log["input_1"].contributions}
    assert kinds == {
        "exp": "unused",
        "view": "stop",
        "detach": "stop",
        "cos": "stop",
        "mul": "flow",
    }
    assert_close(log["input_1"].grad, 4 * torch.tensor(2.0).cos())


def test_asking_disturbs_neither_values_nor_the_random_state():
    def f(x):
        return torch.nn.functional.dropout(x * 2, 0.5).relu_().sum()

    log = tl.trace(f, torch.randn(50), backward=True)
    state, value = torch.get_rng_state(), log["dropout_1"].out.clone()
    with torch.inference_mode():
        for op in log.ops:
            assert_close(sum(part.value for part in op.contributions), op.grad)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(value, log["dropout_1"].out)


CHANGES = {
    "step": lambda weight: weight.detach().add_(1e-6),
    "through data": lambda weight: weight.data[0, 1].add_(1e-6),
    "data assigned": lambda weight: setattr(weight, "data", weight.data + 1),
    "signs flipped": lambda weight: weight.data.neg_(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("viewed", [False, True])
def test_a_weight_that_has_changed_is_refused(change, viewed):
    weight = torch.nn.Parameter(torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
    log = tl.trace(
        lambda x: x @ (weight.t() if viewed else weight),
        torch.tensor([1.0, 0.0]),
        backward=torch.sum,
    )
    change(weight)
    with pytest.raises(tl.ValueUnavailableError, match="has changed since capture"):
        _ = log["input_1"].contributions
    with pytest.raises(tl.ValueUnavailableError, match="has changed since capture"):
        tl.explain(log)


def test_a_file_knows_that_a_weight_was_written_through_data(tmp_path):
    model = torch.nn.Linear(2, 1)
    log = tl.trace(model, torch.ones(2), backward=True)
    model.weight.data += 1
    with pytest.warns(tl.TorchLensWarning, match="weight is saved as it is now"):
        loaded = tl.load(log.save(tmp_path / "trace"))
    with pytest.raises(tl.ValueUnavailableError, match="weight has changed"):
        _ = loaded["weight"].initial_value


def by_data(model):
    for weight in model.parameters():
        weight.data -= weight.grad


def by_new_data(model):
    for weight in model.parameters():
        weight.data = weight.data - weight.grad


UPDATES = {
    "plain": lambda model: torch.optim.SGD(model.parameters(), lr=1).step(),
    "foreach": lambda model: torch.optim.Adam(model.parameters(), foreach=True).step(),
    "fused": lambda model: torch.optim.Adam(model.parameters(), fused=True).step(),
    "through data": by_data,
    "data assigned": by_new_data,
}


@pytest.mark.parametrize("step", UPDATES.values(), ids=UPDATES)
def test_a_recorded_step_keeps_the_weights_that_its_forward_pass_read(step, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh(), torch.nn.Linear(2, 1))
    before = model[2].weight.detach().clone()
    with tl.record(model) as log:
        model(torch.ones(2)).backward()
        step(model)
    step(model)
    torch.testing.assert_close(log["tanh_1"].contributions[0].value, before[0])
    for trace in (log, tl.load(log.save(tmp_path / "step"))):
        assert trace["2.weight"].initial_value.equal(before)
        assert trace["2.weight"].value.equal(model[2].weight)


def test_sparse_gradients_are_split_by_use():
    table = torch.nn.Embedding(3, 1, sparse=True)
    log = tl.trace(
        lambda i: table(i).sum() + 2 * table(i + 1).sum(), torch.arange(2), backward=True
    )
    parts = log["Embedding.weight"].contributions
    assert [part.value.flatten().tolist() for part in parts] == [[1, 1, 0], [0, 2, 2]]
    assert "[[1], [3], [2]]" in str(tl.explain(log))


def test_a_sparse_operand_has_contributions():
    links = torch.eye(2).to_sparse().requires_grad_()
    log = tl.trace(lambda a: torch.sparse.mm(a * 3, torch.ones(2, 1)).sum(), links, backward=True)
    for op in log.ops[:2]:
        assert op.contributions[0].value.equal(op.grad.to_dense())


@pytest.mark.parametrize("change", [torch.neg, torch.fliplr])
def test_a_write_through_data_that_keeps_the_result_and_the_sums_is_refused(change):
    model = torch.nn.Linear(2, 2)
    log = tl.trace(model, torch.zeros(2), backward=torch.sum)
    model.weight.data.copy_(change(model.weight.data))
    with pytest.raises(tl.ValueUnavailableError, match="weight has changed"):
        _ = log["input_1"].contributions
