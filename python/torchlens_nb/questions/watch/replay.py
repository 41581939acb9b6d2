"""Makes the calls of a tape again, and leaves the model, its gradients and the random state alone.

Each call is made from a frame that bears the file and line of the original, so a capture around the
replay gives its ops the sources that it would have given them in the user's own code.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from torchlens_nb.capture.gradients import accumulators_behind
from torchlens_nb.internals.torch_private import (
    function_modes,
    own_buffers,
    set_function_modes,
    unobserved,
    without_step_hooks,
)
from torchlens_nb.ops.functions import describe
from torchlens_nb.questions.watch.interception import Interception
from torchlens_nb.questions.watch.peers import own_rank
from torchlens_nb.questions.watch.tape import Copy, Entry, Result, Site, entries_behind
from torchlens_nb.rerun.invoke import results_of
from torchlens_nb.rerun.snapshots import RandomState, rebuild
from torchlens_nb.tensors.containers import find_tensors
from torchlens_nb.tensors.facts import is_dense, memory_of

_CALL = (lambda func, args, kwargs: func(*args, **kwargs)).__code__


class WouldWaitError(RuntimeError):
    pass


class _NoCollectives(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if describe(func).collective:
            raise WouldWaitError("the model communicates with other ranks")
        return func(*args, **(kwargs or {}))


class Replay:
    """`with replay.prepared():` goes around the capture, and `replay.run()` inside it."""

    def __init__(
        self, last: Entry, models: Sequence[nn.Module], interception: Interception
    ) -> None:
        self.entries = entries_behind(last)
        self.losses: list[torch.Tensor] = []
        self._modules = list(dict.fromkeys(each for model in models for each in model.modules()))
        self._interception = interception
        self._results: dict[Entry, dict[int, torch.Tensor]] = {}
        self._copies: dict[Copy, torch.Tensor] = {}
        self._callers: dict[Site, Callable[..., Any]] = {}
        self._weights: list[torch.Tensor] = []
        self._weight_memory: set[int | None] = set()

    @property
    def has_gap(self) -> bool:
        return any(entry.has_gap for entry in self.entries)

    @contextmanager
    def prepared(self, alone: bool) -> Iterator[None]:
        """alone: other ranks do not make this replay, so it must not wait for them."""
        sources = {each for entry in self.entries if entry.random for each in entry.random.sources}
        with as_if_alone(), ExitStack() as undo:
            if alone and own_rank() is not None:
                undo.enter_context(_NoCollectives())
            undo.callback(RandomState(sources, others=True).restore)
            for module in self._modules:
                undo.callback(_restore, module, _attributes(module))
            self._prepare_tensors(undo)
            for weight in self._weights:
                undo.callback(setattr, weight, "grad", weight.grad)
                weight.grad = None
            undo.callback(self._results.clear)
            undo.callback(self._copies.clear)
            yield

    def _prepare_tensors(self, undo: ExitStack) -> None:
        """The modules get copies of whatever a call may write to, as it was before the call."""
        earlier = {
            (id(table), name): value
            for entry in reversed(self.entries)
            for table, name, value in (entry.modules.buffers if entry.modules else ())
        }
        copies: dict[int, torch.Tensor] = {}
        tables: list[Any] = [each for m in self._modules for each in (own_buffers(m), vars(m))]
        for table in tables:
            for name, tensor in list(table.items()):
                if type(tensor) is torch.Tensor and not tensor.requires_grad and is_dense(tensor):
                    undo.callback(table.__setitem__, name, tensor)
                    before = earlier.get((id(table), name), tensor)
                    table[name] = copies.setdefault(id(tensor), before.clone())
        weights = [weight for module in self._modules for weight in module.parameters(False)]
        for entry in self.entries:
            rebuild(entry.arguments, Copy, self._prepare_copy)
            rebuild(entry.arguments, nn.Parameter, weights.append)
        self._weight_memory = set(map(memory_of, weights)) - {None}
        self._weights = list({id(each): each for each in weights if each.requires_grad}.values())

    def _prepare_copy(self, copy: Copy) -> None:
        tensor = copy.value.clone().requires_grad_(copy.requires_grad)
        # Code may write to a result, but not to a leaf.
        self._copies[copy] = tensor if copy.is_leaf else tensor.clone()

    def run(self) -> None:
        __tracebackhide__ = True
        for entry in self.entries:
            args, kwargs = rebuild(entry.arguments, (Result, Copy), self._tensor)
            with ExitStack() as stack:
                stack.enter_context(torch.set_grad_enabled(entry.context.grad_enabled))
                for device_type, dtype in entry.context.autocast:
                    stack.enter_context(torch.autocast(device_type, dtype, cache_enabled=False))
                if entry.random:
                    unobserved(entry.random.restore)()
                call = self._call_model if entry.modules else self._call_function
                self._results[entry] = call(entry, args, kwargs)

    def _tensor(self, operand: Result | Copy) -> torch.Tensor:
        if isinstance(operand, Copy):
            return self._copies[operand]
        return self._results[operand.entry][operand.position]

    def _call_model(self, entry: Entry, args: Any, kwargs: Any) -> dict[int, torch.Tensor]:
        __tracebackhide__ = True
        assert entry.modules is not None
        for module, training in zip(entry.modules.modules, entry.modules.training, strict=True):
            vars(module)["training"] = training
        hooked = self._interception.hooked = []
        output = self._caller(entry.context.site)(entry.func, args, kwargs)
        return _numbered([tensor for _, tensor in find_tensors(output)], hooked)

    def _call_function(self, entry: Entry, args: Any, kwargs: Any) -> dict[int, torch.Tensor]:
        __tracebackhide__ = True
        function = describe(entry.func)
        written = function.written(args, kwargs) + function.side_written(args, kwargs)
        if function.name == "backward":
            self.losses = results_of(args[0], ())
            with self._without_accumulating(self.losses):
                self._caller(entry.context.site)(entry.func, args, kwargs)
            return {}
        # The write to a weight has happened once already.
        if not self._weight_memory.isdisjoint(map(unobserved(memory_of), written)):
            return _numbered(written, written)
        returned = self._caller(entry.context.site)(entry.func, args, kwargs)
        if isinstance(returned, tuple) and getattr(entry.func, "__name__", "") == "apply":
            # A custom function numbers its outputs whether or not they are tensors.
            return dict(enumerate(returned))
        return _numbered(results_of(returned, ()), written)

    @contextmanager
    def _without_accumulating(self, losses: list[torch.Tensor]) -> Iterator[None]:
        """Hooks on accumulated gradients may step an optimizer, or send them to other ranks."""
        with ExitStack() as undo:
            for node in _accumulators([*losses, *self._weights]):
                undo.enter_context(node.register_prehook(lambda grads: (None,)))
            yield

    def _caller(self, site: Site) -> Callable[..., Any]:
        if site not in self._callers:
            place = {"co_filename": site.code.co_filename, "co_name": site.code.co_name}
            code = _CALL.replace(co_firstlineno=site.line, **place)  # type: ignore[arg-type]
            self._callers[site] = FunctionType(code, {})
        return self._callers[site]


@unobserved
def _accumulators(tensors: list[torch.Tensor]) -> list[Any]:
    tracked = [each for each in tensors if each.requires_grad and not hasattr(each, "placements")]
    with torch.enable_grad():
        return accumulators_behind([get_gradient_edge(tensor).node for tensor in tracked])


@contextmanager
def as_if_alone() -> Iterator[None]:
    """Without the modes, the autocast and the `no_grad` under which the fault was noticed."""
    modes = function_modes()
    set_function_modes([mode for mode in modes if type(mode).__name__ == "DeviceContext"])
    try:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            for device_type in ("cpu", "cuda", "xpu", "mps"):
                if torch.is_autocast_enabled(device_type):
                    stack.enter_context(torch.autocast(device_type, enabled=False))
            yield
    finally:
        set_function_modes(modes)


@contextmanager
def update_of(
    weight: torch.Tensor, optimizer: torch.optim.Optimizer, group: dict[str, Any]
) -> Iterator[Callable[..., Any]]:
    """A function that makes the optimizer's step again, on a stand-in for one weight.

    The weight and its state from before the update are gone. The stand-ins have their values of
    now, with zero in each cell that is not finite.
    """

    def repaired(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().nan_to_num(0, 0, 0) if tensor.is_floating_point() else tensor.clone()

    copy = without_step_hooks(optimizer)
    copy.param_groups = [group | {"params": [weight]}]
    state = rebuild(optimizer.state.get(weight, {}), torch.Tensor, repaired)
    copy.state = defaultdict(dict, {weight: state})
    value, grad = weight.data, weight.grad
    with as_if_alone():
        try:
            weight.data = repaired(value)
            weight.grad = torch.zeros_like(value) if grad is None else repaired(grad)
            yield copy.step
        finally:
            weight.data, weight.grad = value, grad


def _numbered(results: list[torch.Tensor], others: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    return dict(enumerate(results)) | {~at: tensor for at, tensor in enumerate(others)}


def _attributes(module: nn.Module) -> dict[str, tuple[Any, Any]]:
    """Each attribute, and the contents of those that are lists or dicts, as the buffers are."""
    return {
        name: (value, value.copy() if type(value) in (list, dict) else None)
        for name, value in vars(module).items()
    }


def _restore(module: nn.Module, attributes: dict[str, tuple[Any, Any]]) -> None:
    vars(module).clear()
    for name, (value, contents) in attributes.items():
        vars(module)[name] = value
        if contents is not None:
            value.clear()
            (value.extend if type(value) is list else value.update)(contents)
