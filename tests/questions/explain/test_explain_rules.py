"""Every formula against autograd, evaluated from the very text that is shown."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import torchlens_nb as tl
from torchlens_nb.questions.explain.match import match_rule
from torchlens_nb.questions.explain.rules import RULES

BINARY = [(2, 3), (3,)]
CASES = {
    name: (getattr(functional, name, None) or getattr(torch, name, None), [(2, 3)])
    for name in RULES
}
CASES |= {
    name: (getattr(torch, name), BINARY) for name in ("add", "sub", "rsub", "mul", "div", "pow")
}
CASES |= {
    "softmax": (lambda a: a.softmax(-1), [(1, 4)]),
    "where": (lambda a, b: torch.where(torch.tensor([True, False, True]), a, b), BINARY),
    "mse_loss": (functional.mse_loss, [(2, 3), (2, 3)]),
    "matmul": (torch.matmul, [(5, 2, 3), (3, 4)]),
    "matmul 1 1": (torch.dot, [(3,), (3,)]),
    "matmul 2 1": (torch.matmul, [(2, 3), (3,)]),
    "matmul 1 2": (torch.matmul, [(3,), (3, 4)]),
    "addmm": (torch.addmm, [(4,), (2, 3), (3, 4)]),
    "linear": (functional.linear, [(5, 2, 3), (4, 3), (4,)]),
    "linear 1 2": (functional.linear, [(3,), (4, 3), (4,)]),
    "linear without bias": (functional.linear, [(2, 3), (4, 3)]),
    "sum over an axis": (lambda a: a.sum(0), [(3, 3)]),
    "mean over axes": (lambda a: a.mean(dim=(0, -1)), [(2, 3, 4)]),
    "mean that keeps its axis": (lambda a: a.mean(1, keepdim=True), [(2, 3)]),
    "number minus": (lambda a: 2 - a, [(3,)]),
    "number over": (lambda a: 2 / a, [(3,)]),
    "number to the": (lambda a: 2**a, [(3,)]),
    "to a number": (lambda a: a**-1.5, [(3,)]),
}
POSITIVE = ("log", "log2", "log10", "sqrt", "rsqrt", "pow", "to a number")


@pytest.mark.parametrize("name", CASES)
def test_rule_matches_autograd(name):
    func, shapes = CASES[name]
    torch.manual_seed(1)
    operands = [torch.rand(shape, dtype=torch.float64) * 1.8 - 0.9 for shape in shapes]
    operands = [(a.abs() if name in POSITIVE else a).requires_grad_() for a in operands]
    result = func(*operands)
    grad = torch.randn_like(result)
    log = tl.trace(func, *operands)
    op = log.ops[-2].record
    match = match_rule(log.recording, op)
    tensors = [arg for arg in op.args if arg.is_tensor][-len(operands) :]
    for arg, expected in zip(tensors, torch.autograd.grad(result, operands, grad), strict=True):
        assert_close(match.work_out(arg, grad, None).value, expected)
        assert match.work_out(arg, grad, expected + 0.1) is None


@pytest.mark.parametrize(
    "func",
    [
        lambda a: torch.add(a, a, alpha=2),
        lambda a: torch.div(a, 0.3, rounding_mode="floor"),
        lambda a: functional.gelu(a, approximate="tanh"),
        lambda a: functional.softplus(a, beta=2),
    ],
)
def test_an_unknown_option_costs_the_formula(func):
    # At zero some of these agree with the plain rule by chance.
    for value in (0.0, 0.7):
        log = tl.trace(func, torch.tensor(value), backward=True)
        assert match_rule(log.recording, log.ops[1].record) is None
