"""What we rely on in each piece of torch's private API. A new torch release fails here first."""

import contextlib
import copy
import signal
import sys

import pytest
import torch
from torch import distributed, nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from torchlens_nb.internals import torch_private as private
from torchlens_nb.observe import process


def test_modes_and_hooks_are_removed_wherever_they_are():
    first, second = torch.overrides.BaseTorchFunctionMode(), torch.device("meta")
    with private.function_mode_installed(first):
        second.__enter__()
    assert torch.ones(1).is_meta
    second.__exit__(None, None, None)
    with private.dispatch_mode_installed(private.DispatchMode()):
        assert private.count_dispatch_modes() == 1
    seen = []
    with private.forward_hook_installed(lambda module, args, kwargs, output: seen.append(kwargs)):
        nn.Identity()(input=3)
    assert seen == [{"input": 3}]
    assert not nn.modules.module._global_forward_hooks
    assert torch._C._len_torch_function_stack() == private.count_dispatch_modes() == 0


def test_a_python_function_of_torch_can_be_seen_into():
    seen = []

    class Opening(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            if func is not nn.functional.multi_head_attention_forward:
                return func(*args, **kwargs or {})
            with self:
                return private.without_override_check(func)(*args, **kwargs)

    attention, x = nn.MultiheadAttention(2, 1), torch.ones(3, 2)
    with Opening():
        attention(x, x, x)
    assert "softmax" in seen


def test_a_backward_pass_is_noticed():
    x, seen = torch.ones((), requires_grad=True), [private.is_in_backward_pass()]
    x.register_hook(lambda grad: seen.append(private.is_in_backward_pass()))
    x.exp().backward()
    assert seen == [False, True]


def test_offloading_is_noticed():
    offloaded = pytest.importorskip("accelerate").cpu_offload(nn.Linear(1, 1))
    assert (private.is_offloaded(offloaded), private.is_offloaded(nn.ReLU())) == (True, False)


def test_autocast_and_transforms_are_noticed():
    def probe(x):
        return x + bool(private.current_transform())

    assert (probe(0), torch.vmap(probe)(torch.zeros(1)).item()) == (0, 1)
    assert not private.any_autocast_enabled()
    with torch.autocast("cpu"):
        assert private.any_autocast_enabled()
        with private.without_autocast():
            assert (torch.eye(2) @ torch.eye(2)).dtype == torch.float32


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("size", [0, 4])
def test_views_are_known_by_their_memory(device, size):
    x, other = torch.ones(size, device=device), torch.ones(size, device=device)
    assert private.storage_key(x[1:]) == private.storage_key(x) != private.storage_key(other)
    assert private.shares_memory(x, x[1:])
    assert not private.shares_memory(x, other)
    assert private.base_of(x[1:]) is x
    assert private.address_of(x) == x.data_ptr()


def test_writes_are_counted_outside_inference_mode():
    x = torch.ones(2)
    before = private.version_of(x)
    x.detach()[0] = 2
    assert private.version_of(x) == before + 1
    with torch.inference_mode():
        assert private.version_of(torch.ones(2)) is None


def test_a_dispatch_mode_can_be_lifted():
    seen = []

    class Seeing(private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(private.operator_schema(func))
            return func(*args, **kwargs or {})

    x = torch.ones(1)
    with Seeing() as mode:
        assert private.pop_dispatch_mode(None) is mode
        x.sin()
        private.push_dispatch_mode(mode)
        x.cos_()
    assert seen == [("aten", "cos_", ((0, "self"),))]
    assert private.count_dispatch_modes() == 0
    assert private.operator_schema(torch.sin) is None


def test_subclass_functions_can_be_passed_by():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            raise AssertionError

    with private.without_subclass_functions():
        assert type(torch.ones(1).as_subclass(Refusing).detach()) is torch.Tensor


def test_shards_and_pending_collectives_are_unwrapped():
    distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        x = torch.ones(2)
        sharded = DTensor.from_local(x, init_device_mesh("cpu", (2,)), [Shard(0)])
        pending = functional.all_reduce(x, "sum", distributed.group.WORLD)
        assert private.shares_memory(private.local_part(sharded), x)
        assert type(private.local_part(pending)) is torch.Tensor
        assert [private.is_pending_collective(t) for t in (x, sharded, pending)] == [0, 0, 1]
        private.wait_for_functional_collective(private.local_part(pending))
        assert torch._C._distributed_c10d._get_work_registry_size() == 0
    finally:
        distributed.destroy_process_group()


def test_the_members_of_a_module():
    norm = nn.BatchNorm1d(2)
    assert list(private.children_of(nn.Sequential(norm, norm))) == ["0", "1"]
    assert list(private.own_parameters(norm)) == ["weight", "bias"]
    assert private.own_buffers(norm)["running_var"] is norm.running_var
    lazy = nn.LazyLinear(2)
    assert private.awaits_lazy_initialisation(lazy)
    lazy(torch.ones(3))
    assert not private.awaits_lazy_initialisation(lazy)


def test_a_global_pre_hook_finds_the_keywords():
    found = []

    def hook(module, args):
        found.append(private.keywords_of_module_call(sys._getframe(1)))

    with nn.modules.module.register_module_forward_pre_hook(hook):
        nn.Identity()(input=3)
    assert found == [{"input": 3}]


def test_the_compiler_is_recognised():
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    assert private.compiler_is_loaded()
    assert private.is_compiler_entry(compiled.__code__)
    module = nn.ReLU()
    assert not private.is_compiled_in_place(module)
    module.compile(backend="eager")
    assert private.is_compiled_in_place(module)
    with private.force_eager():
        assert torch.compile(lambda x: x + 2, backend=lambda graph, inputs: 1 / 0)(torch.ones(1))
    assert private.is_higher_order(torch.ops.higher_order.cond)
    assert not private.is_higher_order(torch.ops.aten.add)


def test_tensors_are_mapped_inside_containers():
    assert private.map_tensors(torch.numel, {"a": [torch.ones(3), "b"]}) == {"a": [3, "b"]}


def test_a_saved_result_is_spared():
    x = torch.tensor([-1.0, 1.0], requires_grad=True)
    y = x.relu()
    private.spare_saved_result(y)
    y.neg_().sum().backward()
    assert x.grad.tolist() == [0, -1]


def test_autograd_numbers_its_nodes():
    expected = private.next_node_number()
    assert private.number_of_node(torch.ones(1, requires_grad=True).exp().grad_fn) == expected


def test_the_fused_attention_and_foreach_kernels():
    x = torch.rand(1, 2, 3, 8)
    expected = nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
    torch.testing.assert_close(private.fused_cpu_attention(x, x, x, True, None), expected)
    assert private.foreach_norm(private.foreach_mul([torch.ones(4)], 3))[0] == 6


def test_a_call_wrapper_stands_outside_the_hooks_and_leaves_no_trace():
    class Negating(private.CallWrapper):
        def __call__(self, x):
            return -private.unwrapped_call(self.module())(x)

    module, x = nn.ReLU(), torch.tensor(1.0)
    module.register_forward_hook(lambda module, args, output: output + 1)
    wrapper = Negating(module)
    assert (private.call_wrapper_of(module), len(private.forward_hooks_of(module))) == (wrapper, 1)
    assert (module(x), private.unwrapped_call(module)(x), copy.deepcopy(module)(x)) == (-2, 2, 2)
    wrapper.remove()
    assert (private.call_wrapper_of(module), module(x)) == (None, 2)


@pytest.mark.parametrize(
    "hide", [private.never_compiled, private.outside_compiler, private.unobserved]
)
def test_a_function_can_be_kept_from_the_compiler(hide):
    graphs, hidden = [], hide(lambda x: x.sin())
    compiled = torch.compile(hidden, backend=lambda graph, _: graphs.append(graph) or graph)
    assert (compiled(torch.zeros(1)), graphs) == (0, [])


def test_compiled_modules_are_recognised():
    assert type(torch.compile(nn.ReLU(), backend="eager")) is private.compiled_wrapper_class()
    assert private.has_compiled_anything()


def test_function_modes_can_be_set_aside():
    with torch.device("meta"):
        modes = private.function_modes()
        private.set_function_modes([])
        assert torch.ones(1).is_cpu
        private.set_function_modes(modes)
        with private.without_function_modes():
            assert torch.ones(1).is_cpu
        assert private.unobserved(lambda: torch.ones(1))().is_cpu
        assert torch.ones(1).is_meta


def test_a_custom_function_is_noticed():
    class Asking(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + private.may_be_in_custom_function())

    assert (private.may_be_in_custom_function(), Asking.apply(torch.zeros(1))) == (False, 1)


def test_a_scalers_rounds_and_an_optimizers_hooks():
    weight, steps = nn.Parameter(torch.ones(())), []
    optimizer, scaler = torch.optim.SGD([weight], lr=1), torch.amp.GradScaler("cpu")
    optimizer.register_step_pre_hook(lambda *_: steps.append(1))
    before = private.scaler_round(scaler)
    scaler.scale(weight).backward()
    scaler.step(optimizer)
    assert private.scaler_round(scaler) is before
    scaler.update()
    assert private.scaler_round(scaler) is not before
    private.without_step_hooks(optimizer).step()
    assert (weight.item(), steps) == (-1, [1])


def test_the_running_ddp_wrapper_and_the_store():
    distributed.init_process_group("gloo", rank=0, world_size=1, store=distributed.HashStore())
    try:
        seen, wrapper = [], nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
        wrapper.module.register_forward_hook(lambda *_: seen.append(private.running_ddp()))
        wrapper(torch.ones(1))
        assert (seen, private.running_ddp()) == ([wrapper], None)
        assert not private.allows_uneven_steps(wrapper)
        with wrapper.join():
            assert private.allows_uneven_steps(wrapper)
        assert private.default_store().add("count", 2) == 2
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("moment", ["entering", "leaving"])
def test_an_interrupt_never_leaves_the_compiler_turned_off(moment, monkeypatch, ctrl_c):
    @contextlib.contextmanager
    def interrupted():
        stance = private.force_eager()
        stance.__enter__()
        if moment == "entering":
            signal.raise_signal(signal.SIGINT)
        yield
        if moment == "leaving":
            signal.raise_signal(signal.SIGINT)
        stance.__exit__(None, None, None)

    graphs = []
    compiled = torch.compile(lambda x: -x, backend=lambda graph, _: graphs.append(graph) or graph)
    torch.compiler.reset()
    monkeypatch.setattr(process, "force_eager", interrupted)
    with pytest.raises(KeyboardInterrupt), process.eager_compiler:
        pass
    assert (compiled(torch.ones(1)), len(graphs)) == (-1, 1)
