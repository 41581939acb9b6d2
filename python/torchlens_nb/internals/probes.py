"""Each probe is given one function of `torch_private`, and says whether it still does its job."""

import sys
from collections.abc import Callable
from importlib import import_module
from operator import attrgetter
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode


def _ones(*shape: int) -> torch.Tensor:
    return torch.ones(shape, dtype=torch.float32, device="cpu")


def _layer() -> nn.Module:
    """It has a parameter, a buffer and a child, and unlike `nn.Linear` draws no random numbers."""
    layer = nn.BatchNorm1d(1, device="cpu")
    layer.add_module("child", nn.Identity())
    return layer


def views_share_a_key(storage_key: Any) -> bool:
    x, other = _ones(2), _ones(2)
    return bool(storage_key(x[1:]) == storage_key(x) != storage_key(other))


def keys_are_reserved(reserve: Any) -> bool:
    x = _ones(2)
    reserved = reserve(x)
    was_alive = not reserved.expired()
    del x
    return bool(was_alive and reserved.expired())


def views_share_memory(shares_memory: Any) -> bool:
    x = _ones(2)
    return shares_memory(x, x[1:]) and not shares_memory(x, _ones(2))


def views_have_a_base(base_of: Any) -> bool:
    x = _ones(2)
    return base_of(x[1:]) is x and base_of(x) is None


def writes_are_counted(version_of: Any) -> bool:
    x = _ones(2)
    before = version_of(x)
    x.detach()[1:].neg_()
    return bool(version_of(x) > before)


def tensors_are_mapped(map_tensors: Any) -> bool:
    return bool(map_tensors(torch.numel, {"a": [_ones(3), "b"]}) == {"a": [3, "b"]})


def subclass_is_passed_by(guard: Any) -> bool:
    subclassed: torch.Tensor = _ones(1).as_subclass(type("Subclass", (torch.Tensor,), {}))
    with guard():
        return type(subclassed.detach()) is torch.Tensor


def autocast_is_seen(is_enabled: Any) -> bool:
    with torch.autocast("cpu"):
        inside = is_enabled()
    return inside and not is_enabled()


def autocast_is_lifted(guard: Any) -> bool:
    with torch.autocast("cpu"), guard():
        return not torch.is_autocast_enabled("cpu")


def transforms_are_seen(current_transform: Any) -> bool:
    """The other transforms import the compiler on some versions, which takes a second."""
    seen = []
    torch.func.functionalize(lambda: seen.append(bool(current_transform())))()
    return seen == [True] and not current_transform()


def is_false_here(question: Any) -> bool:
    return question() is False


def custom_function_is_seen(may_be_inside: Any) -> bool:
    class Asking(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * may_be_inside())

    apply: Callable[[torch.Tensor], torch.Tensor] = Asking.apply
    return bool(apply(_ones(1))) and not may_be_inside()


def nodes_count_up(next_number: Any) -> bool:
    x = _ones(1).requires_grad_()
    before = next_number()
    x.exp()
    return bool(next_number() == before + 1)


def nodes_are_numbered(number_of: Any) -> bool:
    first = _ones(1).requires_grad_().exp()
    second = first.exp()
    return bool(number_of(second.grad_fn) == number_of(first.grad_fn) + 1)


def saved_result_is_spared(spare: Any) -> bool:
    result = _ones(1).requires_grad_().exp()
    spare(result)
    node: Any = result.grad_fn
    result.detach().zero_()
    return bool(node._saved_result)


def kernels_are_seen(base: Any, installed: Any) -> bool:
    seen = []

    def note(self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        seen.append(func)
        return func(*args, **kwargs or {})

    x = _ones(1)
    with installed(type("Seeing", (base,), {"__torch_dispatch__": note})()):
        x.neg()
    x.neg()
    return seen == [torch.ops.aten.neg.default]


class _Listing(BaseTorchFunctionMode):
    def __init__(self) -> None:
        self.names: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.append(func.__name__)
        return func(*args, **kwargs or {})


def calls_are_seen(installed: Any) -> bool:
    x, mode = _ones(1), _Listing()
    with installed(mode):
        x.neg()
    x.neg()
    return mode.names == ["neg"]


def modes_are_listed(function_modes: Any) -> bool:
    with _Listing() as first, _Listing() as second:
        return bool(function_modes() == [first, second])


def modes_are_set(set_modes: Any) -> bool:
    x, mode = _ones(1), _Listing()
    set_modes([mode])
    x.neg()
    set_modes([])
    x.neg()
    return mode.names == ["neg"]


def modes_are_lifted(guard: Any) -> bool:
    with _Listing() as mode, guard():
        _ones(1)
    return not mode.names


def work_is_hidden(unobserved: Any) -> bool:
    with _Listing() as mode, torch.autocast("cpu"):
        _, is_learning = unobserved(lambda: (_ones(1), torch.is_grad_enabled()))()
        return "ones" not in mode.names and not is_learning


def body_is_run(without_check: Any) -> bool:
    attend = without_check(nn.functional.multi_head_attention_forward)
    x, inward, outward = _ones(1, 1, 1), _ones(3, 1), _ones(1, 1)
    with _Listing() as mode:
        attend(x, x, x, 1, 1, inward, None, None, None, False, 0.0, outward, None)
    return "multi_head_attention_forward" not in mode.names and "linear" in mode.names


def writes_are_declared(operator_schema: Any) -> bool:
    declared = operator_schema(torch.ops.aten.neg_) == ("aten", "neg_", ((0, "self"),))
    return declared and operator_schema(torch.neg) is None


def higher_orders_are_told(is_higher_order: Any) -> bool:
    cond = getattr(torch.ops.higher_order, "cond", None)
    return (cond is None or is_higher_order(cond)) and not is_higher_order(torch.ops.aten.neg)


def lists(name: str) -> Callable[[Any], bool]:
    return lambda members_of: name in members_of(_layer())


def hooks_are_listed(hooks_of: Any) -> bool:
    module = nn.Identity()
    module.register_forward_hook(print)
    return list(hooks_of(module).values()) == [print]


def hooks_are_run(unwrapped_call: Any) -> bool:
    module = nn.Identity()
    module.register_forward_hook(lambda *_: "hooked")
    return bool(unwrapped_call(module)(None) == "hooked")


def global_hook_gets_keywords(installed: Any) -> bool:
    module, seen = nn.Identity(), []

    def hook(called: nn.Module, args: Any, *rest: Any) -> None:
        if called is module:
            seen.append(rest)

    with installed(hook):
        module(input=3)
    module(input=4)
    return seen == [({"input": 3}, 3)]


def keywords_reach_the_module(keywords_of: Any) -> bool:
    module = nn.Identity()
    module.register_forward_pre_hook(lambda *_: keywords_of(sys._getframe(1)).update(input=4))
    return bool(module(input=3) == 4)


def lazy_module_is_seen(awaits: Any) -> bool:
    return awaits(nn.LazyBatchNorm1d(device="cpu")) and not awaits(_layer())


def call_is_replaced(name: str) -> bool:
    module = nn.Identity()
    vars(module)[name] = lambda x: "replaced"
    return bool(module(None) == "replaced" and module._call_impl(3) == 3)


def still_runs(decorate: Any) -> bool:
    return bool(decorate(lambda: 3)() == 3)


def compiler_has(*names: str) -> bool:
    """Compiling something would show more, but leave the compiler changed."""
    return attrgetter(*names)(sys.modules["torch._dynamo"]) is not None


def entry_is_known(is_compiler_entry: Any) -> bool:
    maker = sys.modules["torch._dynamo.eval_frame"]._TorchDynamoContext.__call__.__code__
    return any(is_compiler_entry(code) for code in maker.co_consts if isinstance(code, CodeType))


def attention_is_fused(attend: Any) -> bool:
    x = _ones(1, 1, 2, 8)
    return torch.allclose(attend(x, x, x, True, None), x)


def norms_are_taken(foreach_norm: Any) -> bool:
    return [float(norm) for norm in foreach_norm([_ones(4), _ones(9)])] == [2, 3]


def products_are_taken(foreach_mul: Any) -> bool:
    return [float(product) for product in foreach_mul([_ones(1)], 3)] == [3]


def shards_have_a_local_part() -> bool:
    return hasattr(import_module("torch.distributed.tensor").DTensor, "_local_tensor")


def collectives_can_be_pending() -> bool:
    pending = import_module("torch.distributed._functional_collectives").AsyncCollectiveTensor
    return hasattr(pending, "elem") and hasattr(torch.ops._c10d_functional, "wait_tensor")


def update_starts_a_round(scaler_round: Any) -> bool:
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(_ones(1))
    before = scaler_round(scaler)
    scaler.update(2.0)
    return scaler_round(scaler) is not before


def step_hooks_are_dropped(without_hooks: Any) -> bool:
    optimizer = torch.optim.SGD([_ones(1)], lr=1)
    optimizer.register_step_pre_hook(print)
    optimizer.register_step_post_hook(print)
    kept = [part for part in vars(without_hooks(optimizer)).values() if isinstance(part, dict)]
    return not any(hook is print for part in kept for hook in part.values())


def no_ddp_is_running(running_ddp: Any) -> bool:
    return isinstance(running_ddp(), nn.parallel.DistributedDataParallel | None)


def joinables_have_a_config(allows_uneven_steps: Any) -> bool:
    joinable = import_module("torch.distributed.algorithms.join").Joinable
    concrete = type("Joining", (joinable,), {})
    concrete.__abstractmethods__ = frozenset()  # type: ignore[attr-defined]
    return allows_uneven_steps(concrete()) is False
