"""Makes traces and their records at home in treescope, without taking anything over.

`register` adds handlers for our own types, and nothing else: treescope does not become the default
renderer, and tensors keep the handler they have. `display` draws a saved value.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import treescope
from treescope.handlers import append_repr_html_when_present
from treescope.type_registries import TREESCOPE_HANDLER_REGISTRY, lookup_treescope_handler_for_type

from torchlens_nb.bridge.treescope_arrays import MAX_CELLS, Capability, figure_of, probe
from torchlens_nb.bridge.treescope_nodes import HANDLED, render_node
from torchlens_nb.errors import TorchLensError, UsageError
from torchlens_nb.results.op import Layer, Op
from torchlens_nb.results.param import Param

_disabled = ContextVar("disabled", default=False)
_CAPABILITIES = {
    "native": "treescope draws tensors itself",
    "numpy": "treescope cannot draw tensors itself; display() draws them through NumPy",
    "none": "treescope cannot draw arrays; display() shows cards",
}


class TreescopeConflictError(TorchLensError):
    """Someone else's handler holds the slot of one of our types."""


@dataclass(frozen=True)
class Status:
    version: str
    # The types whose slots hold our handler.
    handlers: tuple[str, ...]
    tensors: Capability
    # Whether treescope's "Rich HTML representation" box is left out beside our rendering.
    suppressing: bool
    disabled: bool

    @property
    def registered(self) -> bool:
        return bool(self.handlers)

    def __str__(self) -> str:
        state = "disabled in this block" if self.disabled else "on" if self.registered else "off"
        return (
            f"treescope {self.version}: the bridge is {state}\n"
            f"handlers: {', '.join(self.handlers) or 'none'}\n"
            f"tensors: {self.tensors} ({_CAPABILITIES[self.tensors]})\n"
            f"duplicate card: {'suppressed' if self.suppressing else 'not suppressed'}"
        )


def _handler(node: Any, path: str | None, subtree_renderer: Any) -> Any:
    return NotImplemented if _disabled.get() else render_node(node, path)


def _rich_box_hook(node: Any, path: str | None, node_renderer: Any) -> Any:
    """Treescope's hook, except for a node that we render, so a card is neither doubled nor lost."""
    if not _disabled.get() and lookup_treescope_handler_for_type(type(node)) is _handler:
        return NotImplemented
    return append_repr_html_when_present(node, path, node_renderer)


def _swap_hook(old: object, new: Any) -> None:
    hooks = treescope.active_renderer.get().wrapper_hooks
    hooks[:] = [new if hook is old else hook for hook in hooks]


def register() -> None:
    """Adds our handlers. Calling it again changes nothing, and neither does a conflict."""
    for kind in HANDLED:
        if (holder := TREESCOPE_HANDLER_REGISTRY.get(kind, _handler)) is not _handler:
            raise TreescopeConflictError(
                f"treescope already renders {kind.__name__} with {holder!r}; remove that from "
                "treescope.type_registries.TREESCOPE_HANDLER_REGISTRY first"
            )
    TREESCOPE_HANDLER_REGISTRY.update(dict.fromkeys(HANDLED, _handler))
    _swap_hook(append_repr_html_when_present, _rich_box_hook)


def unregister() -> None:
    """Takes out what `register` put in, and leaves whatever has replaced it since."""
    for kind in _held():
        del TREESCOPE_HANDLER_REGISTRY[kind]
    _swap_hook(_rich_box_hook, append_repr_html_when_present)


def _held() -> list[type]:
    return [kind for kind in HANDLED if TREESCOPE_HANDLER_REGISTRY.get(kind) is _handler]


def status() -> Status:
    """What is registered, and what this treescope can draw."""
    held = tuple(kind.__name__ for kind in _held())
    hooked = _rich_box_hook in treescope.active_renderer.get().wrapper_hooks
    off = _disabled.get()
    return Status(treescope.__version__, held, probe(), hooked and bool(held) and not off, off)


@contextmanager
def disabled() -> Iterator[None]:
    """In this block treescope renders our objects as it would without the bridge."""
    token = _disabled.set(True)
    try:
        yield
    finally:
        _disabled.reset(token)


def display(obj: object, *, max_cells: int = MAX_CELLS) -> None:
    """Draws the value of an op, layer, parameter or tensor, reading at most `max_cells` of it.

    Anything else is shown by `treescope.display`.
    """
    import IPython.display

    if not isinstance(max_cells, int) or max_cells < 9:
        raise UsageError(f"max_cells must be a whole number of at least 9, not {max_cells!r}")
    if isinstance(obj, Op | Layer | Param | torch.Tensor):
        IPython.display.display(figure_of(obj, max_cells))
    else:
        treescope.display(obj)
