"""Puts back what a run changed in a model beside its buffers: attributes, and written weights."""

import threading
from typing import Any, Self

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from torchlens_nb.errors import UsageError
from torchlens_nb.records.recording import Recording
from torchlens_nb.tensors.facts import is_dense


class SavedAttributes:
    """Covers `model`, if that is a module, and every module that runs on this thread meanwhile.

    Lists, dicts and tensors in attributes are restored one level deep, which covers counters,
    caches and the state of a recurrent layer.
    """

    def __init__(self, model: object) -> None:
        self._modules: set[int] = set()
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._thread = threading.get_ident()
        if isinstance(model, nn.Module):
            self._add(model)

    def __enter__(self) -> Self:
        self._hook = register_module_forward_pre_hook(self._on_call)
        return self

    def __exit__(self, *error: object) -> None:
        self._hook.remove()
        for container, before in self._containers:
            _write_back(container, before)
        for tensor, before in self._tensors:
            if tensor.shape == before.shape:
                tensor.data.copy_(before)

    def restore_parameters(self, recording: Recording) -> None:
        """A trace has a copy of each weight that its run wrote, as `max_norm` does."""
        for index, initial in recording.initial_params.items():
            live = recording.slot("param", index)
            is_weight = recording.document.params[index].kind == "parameter"
            if is_weight and not (initial.missing or live.missing):
                live.get().data.copy_(initial.get())

    def _on_call(self, module: nn.Module, args: object) -> None:
        if id(module) not in self._modules and threading.get_ident() == self._thread:
            self._add(module, copy_tensors=False)

    def _add(self, root: nn.Module, copy_tensors: bool = True) -> None:
        """During a run a copy of a tensor would be recorded as an op of the model."""
        for module in root.modules():
            if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
                raise UsageError(
                    f"{type(module).__name__} has not made its weights yet; call the model once"
                )
            self._modules.add(id(module))
            attributes = vars(module)
            self._containers.append((attributes, attributes.copy()))
            for value in attributes.values():
                if isinstance(value, list | dict | set):
                    self._containers.append((value, _contents(value)))
                elif copy_tensors and _is_writable(value):
                    self._tensors.append((value, value.detach().clone()))


def _contents(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _write_back(container: Any, before: Any) -> None:
    """Only what has changed, since a container may refuse writes, as a diffusers config does."""
    if isinstance(container, dict):
        for key in [key for key in container if key not in before]:
            del container[key]
        for key, value in before.items():
            if key not in container or container[key] is not value:
                container[key] = value
    elif list(map(id, container)) != list(map(id, before)):
        if isinstance(container, list):
            container[:] = before
        else:
            container.symmetric_difference_update(container.symmetric_difference(before))


def _is_writable(value: object) -> bool:
    if not (isinstance(value, torch.Tensor) and is_dense(value)):
        return False
    return value.is_contiguous() and not value.is_inference()
