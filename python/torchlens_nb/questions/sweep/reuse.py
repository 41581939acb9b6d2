"""Spares each pass of a sweep the modules that ran before its first change in an earlier pass.

Those got the same inputs then. No hook can skip a module, so for the length of a pass their
`forward` gives the earlier output. That leaves out their side effects, so the sweep checks it.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import nn

from torchlens_nb.observe.observer import Args, Kwargs, Listener
from torchlens_nb.rerun.snapshots import rebuild
from torchlens_nb.tensors.containers import find_tensors


class ReuseSurvey(Listener):
    """Finds the modules that can be skipped, and how large the values of a run are."""

    def __init__(self) -> None:
        self.output_bytes = 0
        self._calls: Counter[nn.Module] = Counter()
        self._enclosing: dict[nn.Module, set[nn.Module]] = {}
        self._stack: list[nn.Module] = []
        self._with_plain_output: set[nn.Module] = set()

    def module_entered(self, module: nn.Module, args: Args, frame: FrameType) -> None:
        self._calls[module] += 1
        self._stack.append(module)
        self._enclosing.setdefault(module, set()).update(self._stack)

    def module_returned(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> None:
        del self._stack[-1:]
        if _is_plain(output):
            self.output_bytes += sum(t.numel() * t.element_size() for _, t in find_tensors(output))
            if not isinstance(module, torch.jit.ScriptModule):
                self._with_plain_output.add(module)

    def skippable(self) -> set[nn.Module]:
        """Skipping must not change how the calls of a module that runs repeatedly are numbered."""
        repeated = (self._enclosing[module] for module, count in self._calls.items() if count > 1)
        return self._with_plain_output.difference(*repeated)


def _copied(output: Any) -> Any:
    return rebuild(output, torch.Tensor, torch.clone)


def _is_plain(output: Any) -> bool:
    if type(output) in (tuple, list):
        return all(map(_is_plain, output))
    return output is None or type(output) is torch.Tensor


class Reuse(Listener):
    """The passes must have the same inputs, and make their first changes ever later."""

    def __init__(self, skippable: set[nn.Module]) -> None:
        self._skippable = skippable
        self._outputs: dict[nn.Module, Any] = {}
        # For each running module, the modules inside it whose outputs are held.
        self._held_inside: list[list[nn.Module]] = []
        self._undo = ExitStack()
        self._unchanged = False

    @property
    def in_use(self) -> bool:
        return bool(self._outputs)

    def forget(self, for_good: bool) -> None:
        self._outputs.clear()
        if for_good:
            self._skippable = set()

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        self._held_inside, self._unchanged = [[]], True
        with self._undo:
            for module, output in self._outputs.items():
                attributes = vars(module)
                # accelerate, for one, has put a `forward` of its own there.
                if "forward" in attributes:
                    self._undo.callback(attributes.update, forward=attributes["forward"])
                else:
                    self._undo.callback(attributes.pop, "forward", None)
                attributes["forward"] = lambda *_, held=output, **__: _copied(held)
            yield

    def value_changed(self) -> None:
        """From here on the pass is no longer like the others."""
        self._unchanged = False
        self._undo.close()

    def module_entered(self, module: nn.Module, args: Args, frame: FrameType) -> None:
        self._held_inside.append([])

    def module_returned(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> None:
        if not self._unchanged:
            return
        inside = self._held_inside.pop()
        if module in self._skippable:
            for inner in inside:
                self._outputs.pop(inner, None)
            if module not in self._outputs:
                self._outputs[module] = _copied(output)
            inside = [module]
        self._held_inside[-1] += inside
