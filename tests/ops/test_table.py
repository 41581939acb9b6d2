"""How a model spells a function never changes an answer."""

import re

import pytest
import torch
import torch.nn.functional as F

import torchlens_nb as tl
from torchlens_nb.ops import table
from torchlens_nb.ops.arguments import argument_names, given
from torchlens_nb.ops.functions import describe
from torchlens_nb.ops.masks import outside_mask

KINDS = {name: kind for name, kind in vars(table).items() if isinstance(kind, table.Functions)}


def documented_aliases():
    """Pairs of functions of which torch's documentation calls one an alias of the other."""
    for owner in (torch, torch.special, torch.linalg):
        for name in dir(owner):
            function = getattr(owner, name)
            text = function.__doc__ if type(function) is type(torch.abs) else None
            if found := re.search(r"Alias for :func:`torch\.([\w.]+)", text or ""):
                other = torch
                for part in found[1].split("."):
                    other = getattr(other, part)
                yield pytest.param(function, other, id=f"{owner.__name__}.{name}")


def answers(function, *operands):
    """All that is said of a call, apart from its name."""
    log = tl.trace(lambda *args: function(*args), *operands, backward=lambda y: y.sum())
    op = log.ops[len(operands)].record
    gradients = [each.record.grad and each.record.grad.nonfinite for each in log.ops]
    return log.health.ok, op.flops, op.reason, gradients, [it.code for it in log.findings]


def test_torch_documents_aliases():
    assert len(list(documented_aliases())) > 30


@pytest.mark.parametrize(("alias", "original"), list(documented_aliases()))
def test_an_alias_gets_the_answers_of_its_original(alias, original):
    names = describe(alias).name, describe(original).name
    assert table.canonical(names[0]) == table.canonical(names[1])
    assert [kind for kind, held in KINDS.items() if (names[0] in held) != (names[1] in held)] == []
    x = torch.tensor([[3e38, -2.0], [0.0, 3e38]], requires_grad=True)
    for operands in ((x,), (x, x.detach().clone())):
        try:
            alias(*operands)
            original(*operands).sum().backward()
        except (TypeError, RuntimeError, AttributeError):
            continue
        assert answers(alias, *operands) == answers(original, *operands)


def views():
    """Each view in torch's schemas that a tensor offers, with arguments that keep all cells."""
    like = torch.empty(4, 4)
    choices = [(), (0,), (0, 1), (1,), ((4, 4),), (like,), (0, 0, 4), (0, (2, 2)), ((1, 0),)]
    for name in dir(torch.Tensor):
        packet = None if name.startswith("_") else getattr(torch.ops.aten, name, None)
        forms = [getattr(packet, form) for form in getattr(packet, "overloads", list)()]
        if not any(form.is_view for form in forms) or name.endswith(("indices", "cuda", "memory")):
            continue
        for arguments in choices:

            def view(p, name=name, arguments=arguments):
                found = getattr(p, name)
                found = found(*arguments) if callable(found) else found
                return (found[0] if isinstance(found, tuple) else found).reshape(4, 4)

            try:
                view(like)
            except (TypeError, RuntimeError, IndexError):
                continue
            yield pytest.param(view, id=name)
            break


def test_torch_has_views():
    assert len(list(views())) > 25


@pytest.mark.parametrize("view", list(views()))
def test_a_view_hides_no_finding_and_costs_nothing(view):
    labels = torch.arange(4)
    log = tl.trace(lambda x: F.cross_entropy(view(x.softmax(-1)), labels), torch.eye(4))
    assert [finding.code for finding in log.findings] == ["double_softmax"]
    assert {op.record.flops for op in list(log.ops)[2:-2]} == {0}


@pytest.mark.parametrize(
    ("call", "names"),
    [
        (lambda x: torch.dropout(x, 0.5, True), "input p training"),
        (lambda x: F.dropout(x, 0.5), "input p training inplace"),
        (lambda x: x.softmax(axis=0), "input dim"),
        (lambda x: torch.max(x, x), "input other"),
        (lambda x: torch.embedding(x, x.long()), "weight indices"),
        (lambda x: F.embedding(x.long(), x), "input weight padding_idx"),
        (lambda x: torch.cat([x, x], 1), "tensors[0] tensors[1] dim"),
        (lambda x: 2 / x.T.view(2, 2, 1), "input"),
        (lambda x: F.batch_norm(x, x[0], x[1]), "input running_mean running_var weight"),
        (
            lambda x: torch.batch_norm(x, None, None, x[0], x[1], False, 0.1, 1e-5, False),
            "input weight bias running_mean running_var training",
        ),
    ],
)
def test_arguments_have_their_names_however_they_were_given(call, names):
    op = tl.trace(call, torch.ones(2, 2)).ops[-2].record
    assert argument_names(op)[: len(names.split())] == names.split()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_mask_is_zeros_and_cells_far_below(dtype):
    cells = [0, -torch.inf, torch.finfo(dtype).min, -1e9, -100, 1, torch.inf, torch.nan]
    assert outside_mask(torch.tensor(cells).to(dtype)).tolist() == [False] * 4 + [True] * 4


def test_a_live_call_has_the_same_names():
    x = torch.ones(2)
    found = given("nll_loss", (x, x), {"ignore_index": 3})
    assert found == {"input": x, "target": x, "ignore_index": 3}
