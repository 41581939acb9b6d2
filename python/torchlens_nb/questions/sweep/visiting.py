"""Runs a model and hands the value at each chosen site to a function.

Inputs and outputs of modules need only module hooks. Any other site needs the labels of ops, and
so a capture, which keeps no values.
"""

import difflib
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, Literal

import torch
from torch import nn

from torchlens_nb.capture.interventions import PlacedAction, ValuePlace, Visit, check_known_in_time
from torchlens_nb.capture.inventory import Inventory
from torchlens_nb.capture.module_values import (
    replace_in_arguments,
    replace_in_output,
    tensors_given,
)
from torchlens_nb.capture.session import Session
from torchlens_nb.errors import UsageError
from torchlens_nb.internals.torch_private import keywords_of_module_call
from torchlens_nb.observe.interrupts import interrupts
from torchlens_nb.observe.observer import Args, Kwargs, Listener, Observer
from torchlens_nb.records.module_calls import ModuleCall, ModuleName, ModuleTable, call_test
from torchlens_nb.records.options import CaptureOptions
from torchlens_nb.records.selectors import Selectable, Selector, Site, as_selector
from torchlens_nb.tensors.containers import find_tensors

# Gives the value that the model is to go on with, which is its argument to change nothing.
Visitor = Callable[[torch.Tensor, ValuePlace], torch.Tensor]
SiteNames = Selectable | ModuleName


class Runner:
    """A module that returns several tensors has the first as its site."""

    def __init__(self, model: Callable[..., Any], root: nn.Module | None, sites: SiteNames) -> None:
        given = [sites] if isinstance(sites, str | type) else sites
        self.selector = as_selector(given)
        self.needs_ops = self.selector.reads_ops or self.selector.matches_inside
        if self.needs_ops:
            check_known_in_time(self.selector)
        listed = given if isinstance(given, list | tuple) else ()
        self._listed = [name for name in listed if not isinstance(name, Selector)]
        self._model, self._root = model, root
        self._inventory = Inventory(root, "function")
        self._listener = _ModuleSites(self._inventory, self.selector)
        # How often each layer ran in the latest capture.
        self._passes: Counter[str] = Counter()

    def run(self, args: Args, kwargs: Kwargs, visit: Visitor, *others: Listener) -> Any:
        """The model's output. `others` hear of a module's output before it is visited."""
        __tracebackhide__ = True
        with torch.no_grad(), _no_fused_attention():
            if self.needs_ops:
                return self._capture(args, kwargs, visit, others)
            self._listener.begin(visit)
            with Observer([*others, self._listener], eager=True):
                return self._model(*args, **kwargs)

    def _capture(
        self, args: Args, kwargs: Kwargs, visit: Visitor, others: Sequence[Listener]
    ) -> Any:
        __tracebackhide__ = True

        def visit_first(tensor: torch.Tensor, place: Any) -> torch.Tensor:
            return tensor if place.position else visit(tensor, place)

        rule = Visit(self.selector, PlacedAction("visit", visit_first))
        models = [] if self._root is None else [self._root]
        session = Session(models, "function", "none", rule, CaptureOptions())
        for listener in others:
            session.add_listener(listener)
        recorder = session.recorder
        self._inventory, calls, ops = recorder.inventory, recorder.calls, recorder.ops
        try:
            session.run(self._model, args, kwargs, sys._getframe(), None)
        finally:
            with interrupts.deferred():
                session.finish(None)
        self._listener.counts = Counter(call.module for call in calls)
        self._passes = Counter(op.layer for op in ops)
        return session.output

    def keys_of(self, places: Sequence[ValuePlace]) -> dict[ValuePlace, str]:
        """The keys of the sites that the latest run visited.

        They are in that order, or in the order of the list that named them.
        """
        modules = self._inventory.modules
        table = ModuleTable(modules, self._inventory.class_of)
        index_of = {module.address: index for index, module in enumerate(modules)}
        tests = [call_test(name) for name in self._listed]
        unmatched = dict.fromkeys(range(len(tests)))
        keys, ranks = {}, {}
        for place in places:
            name, ranks[place] = place.name, len(tests)
            if place.kind == "op":
                count = self._passes[name]
            else:
                call = table.call(index_of[name], place.number)
                count = self._listener.counts[index_of[name]]
                name = self._address_asked_for(call, place.kind)
                for rank in reversed([at for at, test in enumerate(tests) if test(call)]):
                    ranks[place] = rank
                    unmatched.pop(rank, None)
            keys[place] = f"{name}:{place.number}" if count > 1 else name
            if place.kind == "input" and place._replace(kind="output") in places:
                keys[place] += " input"
        if unmatched or not places:
            raise self._no_site([self._listed[rank] for rank in unmatched])
        return {place: keys[place] for place in sorted(places, key=ranks.__getitem__)}

    def _address_asked_for(self, call: ModuleCall, kind: Literal["input", "output"]) -> str:
        for address in call.addresses if not self.needs_ops else ():
            if self.selector.matches(_site((), call._replace(addresses=(address,)), kind)):
                return address
        return call.addresses[0]

    def _no_site(self, names: Sequence[ModuleName]) -> UsageError:
        text = as_selector(names).text if names else self.selector.text
        modules = self._inventory.modules
        ran = [modules[index].address for index in self._listener.counts if index]
        wanted = [*text.split("'"), ""][1]
        nearest = [address for address in ran if address.endswith(f".{wanted}")][:3]
        nearest = nearest or difflib.get_close_matches(wanted, ran, cutoff=0)
        hint = f"; modules that ran include {', '.join(map(repr, nearest))}" if nearest else ""
        return UsageError(f"no value that the model computed matches {text}{hint}")


def _site(around: Sequence[ModuleCall], call: ModuleCall, kind: str) -> Site:
    ends = ((call,), ()) if kind == "output" else ((), (call,))
    return Site("", "", None, None, "", (*around, call), *ends)


class _ModuleSites(Listener):
    def __init__(self, inventory: Inventory, selector: Selector) -> None:
        self.counts: Counter[int] = Counter()
        self._inventory = inventory
        self._table = ModuleTable(inventory.modules, inventory.class_of)
        self._selector = selector
        # For each running module, its position in the inventory and the number of the call.
        self._stack: list[tuple[int, int]] = []
        self._places: dict[tuple[object, ...], ValuePlace | None] = {}

    def begin(self, visit: Visitor) -> None:
        self._visit = visit
        self.counts.clear()
        self._stack.clear()

    def module_entered(self, module: nn.Module, args: Args, frame: FrameType) -> Args | None:
        index = self._inventory.module_index.get(id(module))
        if index is None:
            # One that `forward` makes anew, such as `nn.ReLU()`, has no address that would last.
            if self._stack and not [*module.children(), *module.parameters()]:
                return None
            index = self._inventory.adopt(module, self._stack[-1][0] if self._stack else 0)
        self.counts[index] += 1
        self._stack.append((index, self.counts[index]))
        if self._selector.wants_inputs and (place := self._place("input")):
            keywords = keywords_of_module_call(frame)
            for first in tensors_given(args, keywords)[:1]:
                if (changed := self._visit(first, place)) is not first:
                    return replace_in_arguments(args, keywords, first, changed)
        return None

    def module_returned(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> Any:
        if not self._is_innermost(module):
            return None
        place = self._place("output") if self._selector.wants_outputs else None
        self._stack.pop()
        if place and (found := find_tensors(output)):
            first = found[0][1]
            if (changed := self._visit(first, place)) is not first:
                return replace_in_output(output, {id(first): changed}, place.name)
        return None

    def module_raised(self, module: nn.Module, args: Args, error: BaseException | None) -> None:
        if self._is_innermost(module):
            self._stack.pop()

    def _is_innermost(self, module: nn.Module) -> bool:
        return bool(self._stack) and self._inventory.objects[self._stack[-1][0]] is module

    def _place(self, kind: Literal["input", "output"]) -> ValuePlace | None:
        """That end of the innermost call, if it is selected. Later runs remember the answer."""
        key = (kind, *self._stack)
        if key not in self._places:
            *around, call = (self._table.call(*running) for running in self._stack)
            selected = self._selector.matches(_site(around, call, kind))
            self._places[key] = ValuePlace.of_call(call, kind) if selected else None
        return self._places[key]


@contextmanager
def _no_fused_attention() -> Iterator[None]:
    """Without gradients, `nn.TransformerEncoderLayer` would not call the modules inside it."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
