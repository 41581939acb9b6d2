"""`tl.check` on compiled code, with the real Dynamo and backends that plant one fault."""

import gc
import inspect
import math
import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch.utils.checkpoint import checkpoint

import torchlens_nb as tl
from tests.rerun.tally import Tally
from tests.rules.silent_bugs import codes, only


@pytest.fixture(autouse=True, scope="module")
def thawed():
    """In a frozen heap, each check walks through every object."""
    gc.unfreeze()
    yield
    gc.freeze()


@pytest.fixture(autouse=True)
def empty_cache():
    torch.manual_seed(0)
    torch.compiler.reset()
    yield
    torch.compiler.reset()


class Block(nn.Module):
    def __init__(self, breaks=False, p=0.0):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(8, 8)
        self.breaks, self.p = breaks, p

    def forward(self, x):
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        if self.breaks:
            torch._dynamo.graph_break()
        hidden = torch.tanh(gate) * value
        return x + F.dropout(self.down(hidden.view(x.size(0), -1)), self.p)


def blocks(count=2, **options):
    return nn.Sequential(*(Block(**options) for _ in range(count)))


def check(model, x=None, **options):
    return tl.check(model, torch.randn(4, 8) if x is None else x, batch_dim=None, **options)


def replacing(target, replacement, which):
    """A backend that gets one call of `target` wrong: the one with this number in its graph."""

    def backend(module, inputs):
        for node in [node for node in module.graph.nodes if node.target is target][which:][:1]:
            node.target = replacement
        module.recompile()
        return module.forward

    return backend


def passes(log):
    assert codes(log) == []
    return "compiled_differs" in log.to_dict()["not_found"]


def test_a_model_that_is_not_compiled_is_not_checked_for_it():
    assert "compiled" not in str(check(blocks(1)).to_dict()["not_found"])


def test_a_correct_compiler_passes():
    log = check(torch.compile(blocks(1, p=0.3), backend="aot_eager"), backward=torch.sum)
    assert passes(log)
    assert "the compiled code agrees" in str(log)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_wrong_op_is_found_by_halving(dynamic):
    model = Block() if dynamic else blocks()
    backend = replacing(torch.tanh, torch.sin, 0 if dynamic else 1)
    log = check(torch.compile(model, backend=backend, dynamic=dynamic))
    finding = only(log, "compiled_differs")
    assert finding.op == log.find(tl.func("tanh"))[-1]
    assert "torch.tanh(gate)" in finding.op.source.text
    assert "because of the backend" in str(finding)
    assert finding.numbers["compilations"] <= math.ceil(math.log2(len(log.ops)))


def test_a_fault_behind_a_graph_break_and_inside_autocast():
    block = Block(breaks=True)

    def function(x):
        with torch.autocast("cpu", torch.bfloat16):
            return block(x)

    log = check(torch.compile(function, backend=replacing(operator.mul, operator.add, 0)))
    assert only(log, "compiled_differs").op.func_name == "mul"


def test_the_users_options_reach_the_backend_of_a_part_that_is_compiled_in_place():
    def backend(module, inputs, options):
        return replacing(torch.tanh, options["tanh"], 0)(module, inputs)

    model = blocks()
    model[1].compile(backend=backend, options={"tanh": torch.sin})
    assert only(check(model), "compiled_differs").module == "1"


def test_a_wrong_gradient_needs_backward():
    def same_value(x):
        return x.tanh().detach() + x - x.detach()

    model = torch.compile(blocks(), backend=replacing(torch.tanh, same_value, 1))
    assert passes(check(model))
    finding = only(check(model, backward=lambda y: y.square().sum()), "compiled_differs")
    assert (finding.op.func_name, finding.module.rpartition(".")[2]) == ("tanh", "1")
    assert "other gradients" in str(finding)
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("skipped", ["relu", "mul"])
def test_code_that_dynamo_captures_otherwise(skipped):
    first, last = nn.Linear(8, 8), nn.Linear(8, 8)

    def function(x):
        x = first(x)
        if skipped != "relu" or not torch.compiler.is_compiling():
            x = x.relu()
        x = last(x)
        return x if skipped == "mul" and torch.compiler.is_compiling() else x * 2

    finding = only(check(torch.compile(function, backend="eager")), "compiled_differs")
    assert finding.op.func_name == skipped
    assert "Dynamo captured" in str(finding)


def test_a_hook_that_the_cached_code_misses():
    model, x = torch.compile(blocks(1), backend="eager"), torch.randn(4, 8)
    before = model(x)
    assert passes(check(model, x))
    model.get_submodule("_orig_mod.0.up").register_forward_hook(lambda _, args, out: out * 2)
    if not model(x).equal(before):
        pytest.skip("this torch guards on hooks")
    assert "compiled earlier" in str(only(check(model, x), "compiled_differs"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_rounding_is_no_finding(dtype):
    def fused(x):
        wide = x.double() if dtype == torch.float32 else x.float()
        return (2 * (2 * wide).sigmoid() - 1).to(x.dtype)

    model = blocks().to(dtype)

    def function(x):
        return checkpoint(model, x, use_reentrant=False)

    model[1].compile(backend=replacing(torch.tanh, fused, 0))
    assert passes(check(function, torch.randn(4, 8).to(dtype), backward=torch.sum))


def test_a_small_fault_is_told_from_rounding():
    backend = replacing(torch.tanh, lambda x: x.tanh() * 1.001, 0)
    finding = only(check(torch.compile(blocks(1), backend=backend)), "compiled_differs")
    assert finding.numbers["error"] > 100 * finding.numbers["eager_error"]


def test_random_numbers_are_held_fixed_or_said_to_be_unchecked():
    model = blocks(1, p=0.5)
    wrong = torch.compile(model, backend=replacing(torch.tanh, torch.sin, 0))
    assert only(check(wrong), "compiled_differs").op.func_name == "tanh"

    def own_dropout(x, p, *_):
        return x * (p > torch.rand(x.shape[::-1]).T) / p

    log = check(torch.compile(model, backend=replacing(F.dropout, own_dropout, 0)))
    assert not passes(log)
    assert any("other random numbers in dropout" in notice for notice in log.notices)


def test_a_backend_that_raises_is_a_finding():
    log = check(torch.compile(blocks(1), backend=lambda module, inputs: 1 / 0))
    assert "raises BackendCompilerFailed" in str(only(log, "compiled_differs"))


@pytest.mark.parametrize("warm", [False, True])
def test_the_users_cache_stays_as_it_was(warm):
    compilations = Tally()

    def backend(module, inputs):
        compilations.append(any(isinstance(each, torch.SymInt) for each in inputs))
        return replacing(torch.tanh, torch.sin, 0)(module, inputs)

    def entries():
        functions = [Block.forward, inspect.unwrap(model.forward)]
        return [len(_debug_get_cache_entry_list(each.__code__)) for each in functions]

    model, x = torch.compile(Block(breaks=True), backend=backend), torch.randn(4, 8)
    expected = model(x) if warm else None
    before, code = entries(), Block.forward.__code__
    # A server does this once its model is warm, and it hides the model's code from the collector.
    if warm:
        gc.freeze()
    log = check(model, torch.randn(6, 8))
    gc.unfreeze()
    assert only(log, "compiled_differs").op.func_name == "tanh"
    assert (entries(), Block.forward.__code__ is code) == (before, True)
    assert not torch._dynamo.guard_failures
    count = len(compilations)
    result = model(x)
    # Had Dynamo remembered the other batch size, it would now compile for any size.
    assert list(compilations)[count:] == ([] if warm else [False, False])
    assert not warm or result.equal(expected)
