"""Every use of torch's private API, so that a new torch release can break only this module."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, wraps
from operator import attrgetter
from types import CodeType, FrameType, FunctionType
from typing import Any, ParamSpec, TypeVar

import torch
from torch import nn

from torchlens_nb.errors import TorchVersionError

OLDEST_TORCH = "2.6.0.dev0"
P = ParamSpec("P")
T = TypeVar("T")

COMPILER = "torch._dynamo"
# Where `module.compile()` puts what `module(...)` is to call.
_CALL = "_compiled_call_impl"

# torch's version is a string that compares as a version.
if torch.__version__ < OLDEST_TORCH:
    raise TorchVersionError(
        f"torchlens-nb needs torch 2.6 or later, and this is torch {torch.__version__}"
    )
try:
    from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
    from torch.nn.modules.module import _global_forward_hooks_with_kwargs
    from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
    from torch.utils._pytree import tree_map_only

    any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
    # Not None inside vmap, grad and the other function transforms.
    current_transform: Callable[[], object] = torch._C._functorch.peek_interpreter_stack
    # The same for all views of one block of memory, also when it is empty or on `meta`.
    storage_key: Callable[[torch.Tensor], int] = torch._C._storage_id  # type: ignore[attr-defined]
    count_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
    pop_dispatch_mode: Callable[[None], Any] = torch._C._pop_torch_dispatch_stack
    push_dispatch_mode: Callable[[Any], None] = torch._C._push_on_torch_dispatch_stack
    _count_function_modes = torch._C._len_torch_function_stack
    _pop_function_mode = torch._C._pop_torch_function_stack
    _push_function_mode = torch._C._push_on_torch_function_stack
    _current_backward_pass = torch._C._current_graph_task_id
    next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
    without_function_modes = torch._C.DisableTorchFunction
    _DisableAutocast = torch._C._DisableAutocast
    _DisableSubclassFunctions = torch._C.DisableTorchFunctionSubclass
    _is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
    _frames: Any = torch._C._dynamo.eval_frame
    _forward_gradients_enabled = torch._C._is_fwd_grad_enabled
    foreach_norm: Callable[..., list[torch.Tensor]] = torch._foreach_norm  # type: ignore[assignment]
    foreach_mul: Callable[..., list[torch.Tensor]] = torch._foreach_mul  # type: ignore[assignment]
except (ImportError, AttributeError) as error:
    raise TorchVersionError(
        f"torch {torch.__version__} lacks something that torchlens-nb needs ({error}); "
        "upgrade torchlens-nb, or use an earlier torch"
    ) from error


class DispatchMode(TorchDispatchMode):
    """A dispatch mode whose first use does not spend a second importing the compiler."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


@contextmanager
def dispatch_mode_installed(mode: DispatchMode) -> Iterator[None]:
    """`with mode` also sets flags of the whole process, which overlapping threads leave set."""
    push_dispatch_mode(mode)
    try:
        yield
    finally:
        modes = [pop_dispatch_mode(None) for _ in range(count_dispatch_modes())]
        for other in reversed(modes):
            if other is not mode:
                push_dispatch_mode(other)


@contextmanager
def function_mode_installed(mode: torch.overrides.TorchFunctionMode) -> Iterator[None]:
    """`with mode` removes whichever mode is on top, which the block may have changed."""
    _push_function_mode(mode)
    try:
        yield
    finally:
        for other in reversed([_pop_function_mode() for _ in range(_count_function_modes())]):
            if other is not mode:
                _push_function_mode(other)


@contextmanager
def forward_hook_installed(hook: Callable[..., Any]) -> Iterator[None]:
    """A global hook that gets keywords and also runs on errors. torch's handle leaks an entry."""
    register = nn.modules.module.register_module_forward_hook
    with register(hook, with_kwargs=True, always_call=True) as handle:
        try:
            yield
        finally:
            _global_forward_hooks_with_kwargs.pop(handle.id, None)


@cache
def without_override_check(func: FunctionType) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that runs its body even under a function mode."""
    scope = func.__globals__ | {"has_torch_function": lambda tensors: False}
    copy = FunctionType(func.__code__, scope, func.__name__, func.__defaults__, func.__closure__)
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy


def is_in_backward_pass() -> bool:
    return _current_backward_pass() != -1


def number_of_node(node: torch.autograd.graph.Node) -> int:
    """Each thread numbers the autograd nodes that it makes, counting up."""
    number: int = node._sequence_nr()
    return number


def fused_cpu_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    is_causal: bool,
    mask: torch.Tensor | None,
) -> torch.Tensor:
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    result: torch.Tensor = kernel(query, key, value, 0.0, is_causal, attn_mask=mask)[0]
    return result


def address_of(tensor: torch.Tensor) -> int:
    """`data_ptr`, all that older versions have, copies memory that is shared until written."""
    return int(getattr(tensor, "const_data_ptr", tensor.data_ptr)())


def version_of(tensor: torch.Tensor) -> int | None:
    """How often the tensor has been written. Inference tensors keep no count."""
    return None if tensor.is_inference() else tensor._version


def without_subclass_functions() -> AbstractContextManager[None]:
    guard: AbstractContextManager[None] = _DisableSubclassFunctions()
    return guard


def without_autocast() -> AbstractContextManager[None]:
    """For every kind of device at once."""
    guard: AbstractContextManager[None] = _DisableAutocast()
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
    """Global pre-hooks are not given keyword arguments, but the frame that calls them has them.

    This is the call's own dictionary, so a change to it reaches the module.
    """
    keywords: dict[str, Any] = frame.f_locals.get("kwargs", {})
    return keywords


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
    return COMPILER in sys.modules


def force_eager() -> AbstractContextManager[None]:
    """The compiler may have been loaded only just now, and be no attribute of torch yet."""
    stance: AbstractContextManager[None] = sys.modules[COMPILER].set_stance("force_eager")
    return stance


def is_compiled_in_place(module: nn.Module) -> bool:
    call = module.__dict__.get(_CALL)
    return (call.replaced if isinstance(call, CallWrapper) else call) is not None


def is_offloaded(module: nn.Module) -> bool:
    """Whether accelerate has a hook on the module, which may load its weights for each call."""
    return "_hf_hook" in module.__dict__


def is_compiler_entry(code: CodeType) -> bool:
    # Before torch 2.8 this wrapper is told from others only by where it is defined.
    named = code.co_name == "compile_wrapper" or "_TorchDynamoContext.__call__" in code.co_qualname
    return named and code.co_filename.endswith("eval_frame.py")


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    return tree_map_only(torch.Tensor, change, tree)


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor of which autograd takes this one to be a view."""
    return tensor._base


def shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first is second or _is_alias_of(first, second)


def spare_saved_result(tensor: torch.Tensor) -> None:
    """Give the op that made the tensor a copy for its derivative, so that it may be overwritten."""
    if saved := getattr(tensor.grad_fn, "_raw_saved_result", None):
        # It refuses when checkpointing has its own hooks there, and then keeps no tensor anyway.
        with suppress(RuntimeError):
            saved.register_hooks(lambda result: result.detach().clone(), lambda copy: copy)


class CallWrapper:
    """Stands around a module's call, in the place that `module.compile()` uses.

    Unlike a hook, it runs outside the module's own hooks and its compiled code, and it does not
    turn off the fused paths of torch's transformer layers. Copies of the module leave it behind.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.replaced = module.__dict__.get(_CALL)
        self.call: Callable[..., Any] = self.replaced or module._call_impl
        module.__dict__[_CALL] = self

    def remove(self) -> None:
        if self.module.__dict__.get(_CALL) is self:
            del self.module.__dict__[_CALL]
            if self.replaced is not None:
                self.module.__dict__[_CALL] = self.replaced

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def call_wrapper_of(module: object) -> CallWrapper | None:
    call = getattr(module, "__dict__", {}).get(_CALL)
    return call if isinstance(call, CallWrapper) else None


# These are no Python functions, which the compiler would take for the user's and compile.
unwrapped_call: Callable[[Any], Callable[..., Any]] = attrgetter("_call_impl")
forward_hooks_of: Callable[[nn.Module], Mapping[int, Any]] = attrgetter("_forward_hooks")


def never_compiled(func: Callable[P, T]) -> Callable[P, T]:
    """The compiler leaves this function's own frame alone, but not the frames that it calls."""
    if hasattr(_frames, "set_code_exec_strategy"):
        skip = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT)
        _frames.set_code_exec_strategy(func.__code__, skip)
    else:
        _frames.skip_code(func.__code__)
    return func


def unobserved(func: Callable[P, T]) -> Callable[P, T]:
    """The function runs out of sight of the compiler, of autograd and of every mode."""

    @never_compiled
    def hidden(*args: P.args, **kwargs: P.kwargs) -> T:
        __tracebackhide__ = True
        compiler, learning = _frames.set_eval_frame(None), torch.is_grad_enabled()
        try:
            # `torch.no_grad()`, or guards that are not needed, would outlast many of the functions.
            torch._C._set_grad_enabled(False)
            if not (_count_function_modes() or count_dispatch_modes() or any_autocast_enabled()):
                return func(*args, **kwargs)
            modes = _disable_current_modes() if count_dispatch_modes() else nullcontext()
            with without_function_modes(), modes, _DisableAutocast():
                return func(*args, **kwargs)
        finally:
            torch._C._set_grad_enabled(learning)
            _frames.set_eval_frame(compiler)

    return wraps(func)(hidden)


def outside_compiler(func: Callable[P, T]) -> Callable[P, T]:
    """As `torch.compiler.disable`, which would spend a second importing the compiler."""

    @never_compiled
    def eager(*args: P.args, **kwargs: P.kwargs) -> T:
        __tracebackhide__ = True
        compiler = _frames.set_eval_frame(None)
        try:
            return func(*args, **kwargs)
        finally:
            _frames.set_eval_frame(compiler)

    # With this mark, a compiled caller ends its graph here without trying to look inside.
    eager._torchdynamo_disable = True  # type: ignore[attr-defined]
    return wraps(func)(eager)


def compiled_wrapper_class() -> type[nn.Module] | None:
    """The class of what `torch.compile(module)` returns, once the compiler is loaded."""
    return getattr(sys.modules.get(COMPILER), "OptimizedModule", None)


def has_compiled_anything() -> bool:
    """transformers loads the compiler whether or not anyone calls `torch.compile`."""
    frames = sys.modules.get(f"{COMPILER}.eval_frame")
    return frames is not None and any(frames.cached_backends.values())


def function_modes() -> list[Any]:
    """From the bottom of the stack to its top."""
    return [torch._C._get_function_stack_at(at) for at in range(_count_function_modes())]


def set_function_modes(modes: list[Any]) -> None:
    for _ in range(_count_function_modes()):
        _pop_function_mode()
    for mode in modes:
        _push_function_mode(mode)


def may_be_in_custom_function() -> bool:
    """The `forward` of a custom autograd function runs with both kinds of gradient turned off."""
    return not _forward_gradients_enabled()


def scaler_round(scaler: torch.amp.GradScaler) -> object:
    """An object that the scaler replaces in each `update()`. Reading it waits for no device."""
    return scaler._per_optimizer_states


def running_ddp() -> nn.parallel.DistributedDataParallel | None:
    """The wrapper whose forward pass is running."""
    return nn.parallel.DistributedDataParallel._active_ddp_module


def allows_uneven_steps(ddp: nn.parallel.DistributedDataParallel) -> bool:
    return bool(ddp._join_config.enable)


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def without_step_hooks(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """A shallow copy whose steps neither the optimizer's hooks nor its scheduler hear of."""
    copy = object.__new__(type(optimizer))
    vars(copy).update(vars(optimizer), _optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={})
    vars(copy).pop("step", None)
    return copy
