"""Every use of torch's private API, so that a new torch release can break only this module."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
# Not None inside vmap, grad and the other function transforms.
current_transform: Callable[[], object] = torch._C._functorch.peek_interpreter_stack
# The same for all views of one block of memory, also when it is empty or on `meta`.
storage_key: Callable[[torch.Tensor], int] = torch._C._storage_id  # type: ignore[attr-defined]
count_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
pop_dispatch_mode: Callable[[None], Any] = torch._C._pop_torch_dispatch_stack
push_dispatch_mode: Callable[[Any], None] = torch._C._push_on_torch_dispatch_stack


class DispatchMode(TorchDispatchMode):
    """A dispatch mode whose first use does not spend a second importing the compiler."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def version_of(tensor: torch.Tensor) -> int | None:
    """How often the tensor has been written. Inference tensors keep no count."""
    return None if tensor.is_inference() else tensor._version


def without_subclass_functions() -> AbstractContextManager[None]:
    guard: AbstractContextManager[None] = torch._C.DisableTorchFunctionSubclass()
    return guard


def without_autocast() -> AbstractContextManager[None]:
    """For every kind of device at once."""
    guard: AbstractContextManager[None] = torch._C._DisableAutocast()
    return guard


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """The shard of a DTensor or the buffer of a pending collective, with no communication."""
    if hasattr(tensor, "placements"):
        tensor = getattr(tensor, "_local_tensor", tensor)
    return getattr(tensor, "elem") if is_pending_collective(tensor) else tensor  # noqa: B009


def is_pending_collective(tensor: torch.Tensor) -> bool:
    return type(getattr(tensor, "_local_tensor", tensor)).__name__ == "AsyncCollectiveTensor"


def wait_for_functional_collective(result: torch.Tensor) -> None:
    torch.ops._c10d_functional.wait_tensor(result)


def children_of(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Unlike `named_children`, this lists a module under each of its names."""
    return module._modules


def own_parameters(module: nn.Module) -> Mapping[str, torch.Tensor | None]:
    return module._parameters


def own_buffers(module: nn.Module) -> Mapping[str, torch.Tensor | None]:
    return module._buffers


def awaits_lazy_initialisation(module: nn.Module) -> bool:
    return "_initialize_hook" in module.__dict__


def keywords_of_module_call(frame: FrameType) -> dict[str, Any]:
    """Global pre-hooks are not given keyword arguments, but the frame that calls them has them."""
    return dict(frame.f_locals.get("kwargs", {}))


def is_higher_order(func: object) -> bool:
    return isinstance(func, torch._ops.HigherOrderOperator)


def operator_schema(func: object) -> tuple[str, str, tuple[tuple[int, str], ...]] | None:
    """Of something in `torch.ops`: its namespace, its name and the arguments that it writes."""
    if isinstance(func, torch._ops.OpOverloadPacket):
        func = getattr(func, "default", None) or getattr(func, func.overloads()[0])
    if not isinstance(func, torch._ops.OpOverload):
        return None
    namespace, _, name = func._schema.name.partition("::")
    written = tuple(
        (position, argument.name)
        for position, argument in enumerate(func._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )
    return namespace, name, written


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def is_compiler_entry(code: CodeType) -> bool:
    return code.co_name == "compile_wrapper" and code.co_filename.endswith("eval_frame.py")


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    return tree_map_only(torch.Tensor, change, tree)


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor of which autograd takes this one to be a view."""
    return tensor._base


def shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first is second or torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


def spare_saved_result(tensor: torch.Tensor) -> None:
    """Give the op that made the tensor a copy for its derivative, so that it may be overwritten."""
    if saved := getattr(tensor.grad_fn, "_raw_saved_result", None):
        # It refuses when checkpointing has its own hooks there, and then keeps no tensor anyway.
        with suppress(RuntimeError):
            saved.register_hooks(lambda result: result.detach().clone(), lambda copy: copy)
