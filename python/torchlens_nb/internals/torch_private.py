"""Our uses of torch's private API. Each is probed, so a release that breaks one is named."""

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, wraps
from operator import attrgetter
from types import CodeType, FrameType, FunctionType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import torch
from torch import nn

from torchlens_nb.errors import TorchVersionError
from torchlens_nb.internals import probes
from torchlens_nb.internals.reliances import Reliance, private, probed, probed_now

OLDEST_TORCH = "2.6.0.dev0"
P = ParamSpec("P")
T = TypeVar("T")
Guard = Callable[[], AbstractContextManager[None]]

COMPILER = "torch._dynamo"
# Where `module.compile()` puts what `module(...)` is to call.
_CALL = "_compiled_call_impl"

# torch's version is a string that compares as a version.
if torch.__version__ < OLDEST_TORCH:
    raise TorchVersionError(
        f"torchlens-nb needs torch 2.6 or later, and this is torch {torch.__version__}"
    )

if TYPE_CHECKING:
    from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    FakeTensor = private("torch._subclasses.fake_tensor:FakeTensor")
    TorchDispatchMode = private("torch.utils._python_dispatch:TorchDispatchMode")

count_dispatch_modes: Callable[[], int] = private("torch:_C._len_torch_dispatch_stack")
pop_dispatch_mode: Callable[[None], Any] = private("torch:_C._pop_torch_dispatch_stack")
push_dispatch_mode: Callable[[Any], None] = private("torch:_C._push_on_torch_dispatch_stack")
_disable_current_modes = private("torch.utils._python_dispatch:_disable_current_modes")
_count_function_modes = private("torch:_C._len_torch_function_stack")
_pop_function_mode = private("torch:_C._pop_torch_function_stack")
_push_function_mode = private("torch:_C._push_on_torch_function_stack")
_current_backward_pass: Callable[[], int] = private("torch:_C._current_graph_task_id")
_forward_gradients_enabled = private("torch:_C._is_fwd_grad_enabled")
_set_grad_enabled = private("torch:_C._set_grad_enabled")
_set_eval_frame = private("torch:_C._dynamo.eval_frame.set_eval_frame")
_is_alias_of = private("torch:_C._is_alias_of")
_tree_map_only = private("torch.utils._pytree:tree_map_only")

any_autocast_enabled: Callable[[], bool] = probed_now(
    "how it tells that autocast is on", probes.autocast_is_seen
)(private("torch:_C._is_any_autocast_enabled"))
# For every kind of device at once.
without_autocast: Guard = probed_now("how autocast is turned off", probes.autocast_is_lifted)(
    private("torch:_C._DisableAutocast")
)
without_function_modes: Guard = probed_now("how modes are turned off", probes.modes_are_lifted)(
    private("torch:_C.DisableTorchFunction")
)
without_subclass_functions: Guard = probed_now(
    "how the functions of a subclass are passed by", probes.subclass_is_passed_by
)(private("torch:_C.DisableTorchFunctionSubclass"))
# Not None inside vmap, grad and the other function transforms.
current_transform: Callable[[], object] = probed_now(
    "how it tells that a function transform is running", probes.transforms_are_seen
)(private("torch:_C._functorch.peek_interpreter_stack"))
# The same for all views of one block of memory, also when it is empty or on `meta`.
storage_key: Callable[[torch.Tensor], int] = probed_now(
    "how it identifies a tensor's memory", probes.views_share_a_key
)(private("torch:_C._storage_id"))
_weak_storage = private("torch.multiprocessing.reductions:StorageWeakRef")
next_node_number: Callable[[], int] = probed_now(
    "how autograd counts its nodes", probes.nodes_count_up
)(private("torch:_C._autograd._get_sequence_nr"))
foreach_norm: Callable[..., list[torch.Tensor]] = probed(
    "its norms of many tensors", probes.norms_are_taken
)(private("torch:_foreach_norm"))
foreach_mul: Callable[..., list[torch.Tensor]] = probed(
    "its products of many tensors", probes.products_are_taken
)(private("torch:_foreach_mul"))

CALL_SLOT = Reliance("how a module's call can be replaced", lambda: probes.call_is_replaced(_CALL))
SHARDS = Reliance("where a DTensor keeps its shard", probes.shards_have_a_local_part)
PENDING_COLLECTIVES = Reliance("how a collective is awaited", probes.collectives_can_be_pending)
COMPILER_ENTRY = Reliance(
    "how compiled code is entered", lambda: probes.entry_is_known(is_compiler_entry)
)
EAGER_STANCE = Reliance(
    "how compiled code is run eagerly", lambda: probes.compiler_has("set_stance")
)
COMPILED_MODULES = Reliance(
    "how it keeps compiled modules and backends",
    lambda: probes.compiler_has("OptimizedModule", "eval_frame.cached_backends"),
)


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


@probed("its dispatch modes", lambda use: probes.kernels_are_seen(DispatchMode, use))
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


@probed("its function modes", probes.calls_are_seen)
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


@probed_now("its global forward hooks", probes.global_hook_gets_keywords)
@contextmanager
def forward_hook_installed(hook: Callable[..., Any]) -> Iterator[None]:
    """A global hook that gets keywords and also runs on errors. torch's handle leaks an entry."""
    register = nn.modules.module.register_module_forward_hook
    with register(hook, with_kwargs=True, always_call=True) as handle:
        try:
            yield
        finally:
            nn.modules.module._global_forward_hooks_with_kwargs.pop(handle.id, None)


@cache
@probed("how its Python functions look for a mode", probes.body_is_run)
def without_override_check(func: FunctionType) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that runs its body even under a function mode."""
    scope = func.__globals__ | {"has_torch_function": lambda tensors: False}
    copy = FunctionType(func.__code__, scope, func.__name__, func.__defaults__, func.__closure__)
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy


@probed_now("how it tells that a backward pass is running", probes.is_false_here)
def is_in_backward_pass() -> bool:
    return _current_backward_pass() != -1


@probed("how autograd numbers its nodes", probes.nodes_are_numbered)
def number_of_node(node: torch.autograd.graph.Node) -> int:
    """Each thread numbers the autograd nodes that it makes, counting up."""
    number: int = node._sequence_nr()
    return number


@probed("its fused attention for the CPU", probes.attention_is_fused)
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


@probed_now("how it holds a tensor's memory weakly", probes.keys_are_reserved)
def reserve_storage_key(tensor: torch.Tensor) -> object:
    """A key is an address, which is given out again once the memory is freed.

    While the result lives, the memory can still be freed, but no other gets its key.
    """
    return _weak_storage(tensor.untyped_storage())


def address_of(tensor: torch.Tensor) -> int:
    """`data_ptr`, all that older versions have, copies memory that is shared until written."""
    return int(getattr(tensor, "const_data_ptr", tensor.data_ptr)())


@probed_now("how it counts writes to a tensor", probes.writes_are_counted)
def version_of(tensor: torch.Tensor) -> int | None:
    """How often the tensor has been written. Inference tensors keep no count."""
    return None if tensor.is_inference() else tensor._version


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """The shard of a DTensor or the buffer of a pending collective, with no communication."""
    if hasattr(tensor, "placements"):
        SHARDS.require()
        tensor = getattr(tensor, "_local_tensor", tensor)
    return getattr(tensor, "elem") if is_pending_collective(tensor) else tensor  # noqa: B009


def is_pending_collective(tensor: torch.Tensor) -> bool:
    return type(getattr(tensor, "_local_tensor", tensor)).__name__ == "AsyncCollectiveTensor"


def wait_for_functional_collective(result: torch.Tensor) -> None:
    torch.ops._c10d_functional.wait_tensor(result)


@probed_now("where a module keeps its children", probes.lists("child"))
def children_of(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Unlike `named_children`, this lists a module under each of its names."""
    return module._modules


@probed_now("where a module keeps its parameters", probes.lists("weight"))
def own_parameters(module: nn.Module) -> Mapping[str, torch.Tensor | None]:
    return module._parameters


@probed_now("where a module keeps its buffers", probes.lists("running_var"))
def own_buffers(module: nn.Module) -> Mapping[str, torch.Tensor | None]:
    return module._buffers


@probed_now("how it marks a lazy module", probes.lazy_module_is_seen)
def awaits_lazy_initialisation(module: nn.Module) -> bool:
    return "_initialize_hook" in module.__dict__


@probed_now("where a module's call keeps its keywords", probes.keywords_reach_the_module)
def keywords_of_module_call(frame: FrameType) -> dict[str, Any]:
    """Global pre-hooks are not given keyword arguments, but the frame that calls them has them.

    This is the call's own dictionary, so a change to it reaches the module.
    """
    keywords: dict[str, Any] = frame.f_locals.get("kwargs", {})
    return keywords


@probed_now("its higher-order operators", probes.higher_orders_are_told)
def is_higher_order(func: object) -> bool:
    return isinstance(func, torch._ops.HigherOrderOperator)


@probed_now("the schemas of its operators", probes.writes_are_declared)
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
    """A module is listed from the start of its import, which another thread may be busy with."""
    spec = getattr(sys.modules.get(COMPILER), "__spec__", None)
    return spec is not None and not getattr(spec, "_initializing", False)


def force_eager() -> AbstractContextManager[None]:
    """The compiler may have been loaded only just now, and be no attribute of torch yet."""
    EAGER_STANCE.require()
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


@probed_now("how it finds tensors in containers", probes.tensors_are_mapped)
def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    return _tree_map_only(torch.Tensor, change, tree)


@probed_now("how it finds the base of a view", probes.views_have_a_base)
def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor of which autograd takes this one to be a view."""
    return tensor._base


@probed_now("how it tells that tensors share memory", probes.views_share_memory)
def shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first is second or _is_alias_of(first, second)


@probed("how autograd saves a result", probes.saved_result_is_spared)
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
        CALL_SLOT.require()
        # A cycle would keep a model that the user has let go of until the next collection.
        self.module = weakref.ref(module)
        self.replaced = module.__dict__.get(_CALL)
        module.__dict__[_CALL] = self

    def remove(self) -> None:
        if (module := self.module()) is not None and module.__dict__.get(_CALL) is self:
            del module.__dict__[_CALL]
            if self.replaced is not None:
                module.__dict__[_CALL] = self.replaced

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def call_wrapper_of(module: object) -> CallWrapper | None:
    call = getattr(module, "__dict__", {}).get(_CALL)
    return call if isinstance(call, CallWrapper) else None


# These are no Python functions, which the compiler would take for the user's and compile.
unwrapped_call: Callable[[Any], Callable[..., Any]] = probed_now(
    "how a module runs its hooks", probes.hooks_are_run
)(attrgetter("_call_impl"))
forward_hooks_of: Callable[[nn.Module], Mapping[int, Any]] = probed_now(
    "where a module keeps its hooks", probes.hooks_are_listed
)(attrgetter("_forward_hooks"))


@probed_now("how a frame is kept from the compiler", probes.still_runs)
def never_compiled(func: Callable[P, T]) -> Callable[P, T]:
    """The compiler leaves this function's own frame alone, but not the frames that it calls."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(func.__code__, skip)
    else:
        frames.skip_code(func.__code__)
    return func


@probed_now("how work is hidden from modes and the compiler", probes.work_is_hidden)
def unobserved(func: Callable[P, T]) -> Callable[P, T]:
    """The function runs out of sight of the compiler, of autograd and of every mode."""

    @never_compiled
    def hidden(*args: P.args, **kwargs: P.kwargs) -> T:
        __tracebackhide__ = True
        compiler, learning = _set_eval_frame(None), torch.is_grad_enabled()
        try:
            # `torch.no_grad()`, or guards that are not needed, would outlast many of the functions.
            _set_grad_enabled(False)
            if not (_count_function_modes() or count_dispatch_modes() or any_autocast_enabled()):
                return func(*args, **kwargs)
            modes = _disable_current_modes() if count_dispatch_modes() else nullcontext()
            with without_function_modes(), modes, without_autocast():
                return func(*args, **kwargs)
        finally:
            _set_grad_enabled(learning)
            _set_eval_frame(compiler)

    return wraps(func)(hidden)


@probed_now("how the compiler is turned off", probes.still_runs)
def outside_compiler(func: Callable[P, T]) -> Callable[P, T]:
    """As `torch.compiler.disable`, which would spend a second importing the compiler."""

    @never_compiled
    def eager(*args: P.args, **kwargs: P.kwargs) -> T:
        __tracebackhide__ = True
        compiler = _set_eval_frame(None)
        try:
            return func(*args, **kwargs)
        finally:
            _set_eval_frame(compiler)

    # With this mark, a compiled caller ends its graph here without trying to look inside.
    eager._torchdynamo_disable = True  # type: ignore[attr-defined]
    return wraps(func)(eager)


def compiled_wrapper_class() -> type[nn.Module] | None:
    """The class of what `torch.compile(module)` returns, once the compiler is loaded."""
    if not compiler_is_loaded():
        return None
    COMPILED_MODULES.require()
    wrapper: type[nn.Module] = sys.modules[COMPILER].OptimizedModule
    return wrapper


def has_compiled_anything() -> bool:
    """transformers loads the compiler whether or not anyone calls `torch.compile`."""
    if not compiler_is_loaded():
        return False
    COMPILED_MODULES.require()
    return any(sys.modules[COMPILER].eval_frame.cached_backends.values())


@probed_now("how function modes are listed", probes.modes_are_listed)
def function_modes() -> list[Any]:
    """From the bottom of the stack to its top."""
    return [torch._C._get_function_stack_at(at) for at in range(_count_function_modes())]


@probed_now("how function modes are set", probes.modes_are_set)
def set_function_modes(modes: list[Any]) -> None:
    for _ in range(_count_function_modes()):
        _pop_function_mode()
    for mode in modes:
        _push_function_mode(mode)


@probed_now("how it runs a custom autograd function", probes.custom_function_is_seen)
def may_be_in_custom_function() -> bool:
    """The `forward` of a custom autograd function runs with both kinds of gradient turned off."""
    return not _forward_gradients_enabled()


@probed("where a loss scaler keeps its state", probes.update_starts_a_round)
def scaler_round(scaler: torch.amp.GradScaler) -> object:
    """An object that the scaler replaces in each `update()`. Reading it waits for no device."""
    return scaler._per_optimizer_states


@probed("how it marks the running DDP wrapper", probes.no_ddp_is_running)
def running_ddp() -> nn.parallel.DistributedDataParallel | None:
    """The wrapper whose forward pass is running."""
    return nn.parallel.DistributedDataParallel._active_ddp_module


@probed("how it marks a join of uneven ranks", probes.joinables_have_a_config)
def allows_uneven_steps(ddp: nn.parallel.DistributedDataParallel) -> bool:
    return bool(ddp._join_config.enable)


def default_store() -> Any:
    return private("torch.distributed.distributed_c10d:_get_default_store")()


@probed("where an optimizer keeps its hooks", probes.step_hooks_are_dropped)
def without_step_hooks(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """A shallow copy whose steps neither the optimizer's hooks nor its scheduler hear of."""
    copy = object.__new__(type(optimizer))
    vars(copy).update(vars(optimizer), _optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={})
    vars(copy).pop("step", None)
    return copy


def changes_that_affect_a_trace() -> list[str]:
    """The notices for what a trace does without on this torch."""
    found = [CALL_SLOT.left_out("Modules compiled in place are not pointed out")]
    if compiler_is_loaded():
        found.append(COMPILER_ENTRY.left_out("Compiled parts, which ran eagerly, are not named"))
    if "torch.distributed._functional_collectives" in sys.modules:
        found.append(PENDING_COLLECTIVES.left_out("Results of collectives may be read too early"))
    return [text for text in found if text]
