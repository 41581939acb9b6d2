"""Makes the calls of a tape again, and leaves the model, its gradients and the random state alone.

Each call is made from a frame that bears the file and line of the original, so a capture around the
replay gives its ops the sources that it would have given them in the user's own code.
"""

import builtins
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from operator import methodcaller
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from torchlens_nb.capture.gradients import accumulators_behind
from torchlens_nb.capture.session import is_capturing
from torchlens_nb.internals.torch_private import (
    function_modes,
    own_parameters,
    set_function_modes,
    unobserved,
    without_step_hooks,
)
from torchlens_nb.ops.functions import describe
from torchlens_nb.questions.watch.model_calls import ModelCalls
from torchlens_nb.questions.watch.models import Models
from torchlens_nb.questions.watch.muting import muted
from torchlens_nb.questions.watch.peers import Peers, own_rank
from torchlens_nb.questions.watch.sight import default_device_modes
from torchlens_nb.questions.watch.symptoms import Pass
from torchlens_nb.questions.watch.tape import (
    CodePlace,
    Copy,
    TapedCall,
    TapedResult,
    entries_behind,
)
from torchlens_nb.records.options import CaptureOptions
from torchlens_nb.records.schema import Notice
from torchlens_nb.rerun.invoke import results_of
from torchlens_nb.rerun.snapshots import rebuild
from torchlens_nb.rerun.undo import State
from torchlens_nb.results.trace import Trace
from torchlens_nb.results.tracing import record
from torchlens_nb.tensors.containers import find_tensors
from torchlens_nb.tensors.facts import memory_of

_OPTIONS = CaptureOptions(on_error="return")
_CALL = (lambda func, args, kwargs: func(*args, **kwargs)).__code__


class WouldWaitError(RuntimeError):
    pass


class _NoCollectives(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if describe(func).collective:
            raise WouldWaitError("the model communicates with other ranks")
        return func(*args, **(kwargs or {}))


class Replayer:
    """Makes the replays of one run."""

    def __init__(
        self,
        models: Models,
        calls: ModelCalls,
        peers: Peers,
        stop_checkup: Callable[[], None],
        passes: Callable[[], list[Pass]],
    ) -> None:
        # The backward passes of the running step.
        self.passes = passes
        self._models, self._calls, self._peers = models, calls, peers
        self._stop_checkup = stop_checkup

    @property
    def can_replay_alone(self) -> bool:
        return not (self._peers.model_communicates or is_capturing())

    @contextmanager
    def prepared(
        self, last: TapedCall, alone: bool = True, as_raised: bool = False
    ) -> Iterator["Replay"]:
        """alone: other ranks do not make this replay, so it must not wait for them.
        as_raised: tensors from an earlier step keep their graph, which may be what failed.
        """
        replay = Replay(last, self._calls, as_raised)
        with self._apart(*{entry.func for entry in replay.entries}), ExitStack() as undo:
            if alone and own_rank() is not None:
                undo.enter_context(_NoCollectives())
            replay.prepare()
            undo.callback(replay.let_go)
            yield replay

    @contextmanager
    def _apart(self, *used: object) -> Iterator[None]:
        """What runs inside is no part of the training, and leaves no mark on it."""
        self._stop_checkup()
        calls, cycle = self._calls, self._calls.cycle
        before = cycle.is_inside, calls.hooked, calls.is_sampling
        cycle.is_inside, calls.hooked, calls.is_sampling = True, None, False
        modules = [each for each in used if isinstance(each, nn.Module)]
        try:
            with as_if_alone(), muted(), State(*self._models.roots, *modules).undone():
                yield
        finally:
            cycle.is_inside, calls.hooked, calls.is_sampling = before

    def trace(
        self, last: TapedCall, alone: bool = True, as_raised: bool = False
    ) -> tuple[Trace, "Replay"]:
        with (
            self.prepared(last, alone, as_raised) as replay,
            record(*self._models.roots, options=_OPTIONS) as trace,
        ):
            replay.run()
        if replay.has_gap:
            text = "Gradients end at a tensor whose making was not replayed."
            trace.recording.document.notices.append(Notice("cut_graph", text))
        return trace, replay

    def value_of(self, made: TapedResult) -> float:
        with self.prepared(made.entry) as replay:
            replay.run()
            return float(replay.tensor(made).detach().sum())

    def trace_update(self, weight: torch.Tensor, optimizer: Optimizer, group: Any) -> Trace:
        """The optimizer's step once more, on a stand-in for one weight.

        The weight and its state from before the update are gone. The stand-ins have their values
        of now, with zero in each cell that is not finite.
        """
        copy = without_step_hooks(optimizer)
        copy.param_groups = [group | {"params": [weight]}]
        state = rebuild(optimizer.state.get(weight, {}), torch.Tensor, _repaired)
        copy.state = defaultdict(dict, {weight: state})
        value, grad = weight.data, weight.grad
        with self._apart():
            try:
                weight.data = _repaired(value)
                weight.grad = torch.zeros_like(value) if grad is None else _repaired(grad)
                with record(*self._models.roots, options=_OPTIONS) as trace:
                    copy.step()
            finally:
                weight.data, weight.grad = value, grad
        return trace


def _repaired(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().nan_to_num(0, 0, 0) if tensor.is_floating_point() else tensor.clone()


class Replay:
    """The calls that led to one entry. What they change is put back by the `Replayer`."""

    def __init__(self, last: TapedCall, calls: ModelCalls, as_raised: bool) -> None:
        self.entries = entries_behind(last)
        self.losses: list[torch.Tensor] = []
        self._calls, self._as_raised = calls, as_raised
        self._results: dict[TapedCall, dict[int, torch.Tensor]] = {}
        self._copies: dict[Copy, torch.Tensor] = {}
        self._callers: dict[CodePlace, Callable[..., Any]] = {}
        self._weights: list[torch.Tensor] = []
        self._weight_memory: set[int | None] = set()
        self._gradients: list[torch.Tensor | None] = []

    @property
    def has_gap(self) -> bool:
        return any(entry.has_gap for entry in self.entries)

    def prepare(self) -> None:
        """The modules get their buffers as they were before their first call."""
        weights: list[torch.Tensor] = []
        for entry in reversed(self.entries):
            for table, name, value in entry.modules.buffers if entry.modules else ():
                table[name] = value.clone()
            for module in entry.modules.modules if entry.modules else ():
                _detach_computed_weights(own_parameters(module))
            weights += entry.func.parameters() if isinstance(entry.func, nn.Module) else ()
            rebuild(entry.arguments, nn.Parameter, weights.append)
            for copy in entry.copies:
                self._copies[copy] = self._fresh(copy)
        self._weight_memory = set(map(memory_of, weights)) - {None}
        self._weights = list({id(each): each for each in weights if each.requires_grad}.values())
        self._gradients = [weight.grad for weight in self._weights]
        for weight in self._weights:
            weight.grad = None

    def let_go(self) -> None:
        for weight, grad in zip(self._weights, self._gradients, strict=True):
            weight.grad = grad
        self._results, self._copies, self._weights, self._gradients = {}, {}, [], []

    def _fresh(self, copy: Copy) -> torch.Tensor:
        if self._as_raised and copy.carried is not None:
            return copy.carried
        tensor = copy.value.clone().requires_grad_(copy.requires_grad)
        # Code may write to a result, but not to a leaf.
        return tensor if copy.is_leaf else tensor.clone()

    def run(self) -> None:
        __tracebackhide__ = True
        for entry in self.entries:
            args, kwargs = rebuild(entry.arguments, (TapedResult, Copy), self.tensor)
            with ExitStack() as stack:
                stack.enter_context(torch.set_grad_enabled(entry.context.grad_enabled))
                for device_type, dtype in entry.context.autocast:
                    stack.enter_context(torch.autocast(device_type, dtype, cache_enabled=False))
                if entry.random:
                    unobserved(entry.random.restore)()
                call = self._call_model if entry.modules else self._call_function
                self._results[entry] = call(entry, args, kwargs)

    def tensor(self, operand: TapedResult | Copy) -> torch.Tensor:
        if isinstance(operand, Copy):
            return self._copies[operand]
        return self._results[operand.entry][operand.position]

    def _call_model(self, entry: TapedCall, args: Any, kwargs: Any) -> dict[int, torch.Tensor]:
        __tracebackhide__ = True
        assert entry.modules is not None
        for module, training in zip(entry.modules.modules, entry.modules.training, strict=True):
            vars(module)["training"] = training
        hooked = self._calls.hooked = []
        if entry.moves_inputs_to is not None:
            args, kwargs = rebuild(
                (args, kwargs), torch.Tensor, methodcaller("to", entry.moves_inputs_to)
            )
        output = self._caller(entry.context.site)(entry.func, args, kwargs)
        return _numbered([tensor for _, tensor in find_tensors(output)], hooked)

    def _call_function(self, entry: TapedCall, args: Any, kwargs: Any) -> dict[int, torch.Tensor]:
        __tracebackhide__ = True
        function = describe(entry.func)
        written = function.written(args, kwargs) + function.side_written(args, kwargs)
        if function.name == "backward" or (function.name == "grad" and entry is self.entries[-1]):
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

    def _caller(self, site: CodePlace) -> Callable[..., Any]:
        if site not in self._callers:
            place = {"co_filename": site.code.co_filename, "co_name": site.code.co_name}
            code = _CALL.replace(co_firstlineno=site.line, **place)  # type: ignore[arg-type]
            self._callers[site] = FunctionType(code, {"__builtins__": builtins})
        return self._callers[site]


def _detach_computed_weights(table: Any) -> None:
    """The graph behind them is the loop's own, which the replay's backward pass would free."""
    for name, weight in list(table.items()):
        if weight is not None and not weight.is_leaf:
            table[name] = weight.detach().requires_grad_()


@unobserved
def _accumulators(tensors: list[torch.Tensor]) -> list[Any]:
    tracked = [each for each in tensors if each.requires_grad and not hasattr(each, "placements")]
    with torch.enable_grad():
        return accumulators_behind([get_gradient_edge(tensor).node for tensor in tracked])


@contextmanager
def as_if_alone() -> Iterator[None]:
    """Without the modes, the autocast and the `no_grad` under which the fault was noticed."""
    modes = function_modes()
    set_function_modes(default_device_modes())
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


def _numbered(results: list[torch.Tensor], others: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    return dict(enumerate(results)) | {~at: tensor for at, tensor in enumerate(others)}
