"""For `restore_state=True`: buffers and random state as they were before the run."""

import random

import numpy as np
import torch
from torch import nn

from torchlens_nb.rerun.invoke import RandomSource, random_state, set_random_state
from torchlens_nb.tensors.facts import value_of


class SavedState:
    def __init__(self) -> None:
        sources: list[RandomSource] = [torch.default_generator]
        if torch.accelerator.is_available() and (
            accelerator := torch.accelerator.current_accelerator()
        ):
            count = torch.accelerator.device_count()
            sources += [torch.device(accelerator.type, index) for index in range(count)]
        self._generators = [(source, random_state(source)) for source in sources]
        self._python, self._numpy = random.getstate(), np.random.get_state()
        self._buffers: dict[tuple[nn.Module, str], tuple[torch.Tensor, torch.Tensor]] = {}

    def add(self, root: nn.Module) -> None:
        for module in root.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if not nn.parameter.is_lazy(buffer) and (module, name) not in self._buffers:
                    self._buffers[module, name] = (buffer, value_of(buffer).clone())

    def restore(self) -> None:
        for (module, name), (buffer, before) in self._buffers.items():
            if getattr(module, name, None) is not buffer:
                setattr(module, name, buffer)
            # Through `.data`, so that a backward pass over the run is not refused afterwards.
            with torch.inference_mode(buffer.is_inference()):
                value = value_of(buffer)
                if value.shape == before.shape and value.layout is torch.strided:
                    value.data.copy_(before)
                else:
                    buffer.data = before
        for source, state in self._generators:
            set_random_state(source, state)
        random.setstate(self._python)
        np.random.set_state(self._numpy)
