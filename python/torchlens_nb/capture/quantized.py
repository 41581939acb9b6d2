"""The weights of torch's quantized layers, which are packed for a kernel and not registered."""

from importlib import import_module
from typing import Any

import torch
from torch import nn

# torch means to remove these layers, and a model cannot have those that it lacks.
_LAYERS = "torch.ao.nn.quantized"


def _classes(module: str, names: str) -> tuple[type, ...]:
    try:
        layers = vars(import_module(module))
    except ImportError:
        return ()
    return tuple(layers[name] for name in names.split() if name in layers)


_PACKED = _classes(
    _LAYERS, "Linear Embedding Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d"
)
_RECURRENT = _classes(f"{_LAYERS}.dynamic", "LSTM GRU RNNCell LSTMCell GRUCell")
_QUANTIZED = frozenset((*_PACKED, *_RECURRENT, *_classes(_LAYERS, "PReLU")))


def packed_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    """Unpacked copies, under the names that the layer's parameters had before quantization."""
    # This runs for every module of every capture, and `isinstance` is slow for abstract classes.
    if _QUANTIZED.isdisjoint(type(module).__mro__):
        return {}
    if isinstance(module, _RECURRENT):
        layer: Any = module
        found = layer.get_weight() | layer.get_bias()
    elif isinstance(module, _PACKED):
        found = {
            name: read() for name in ("weight", "bias") if (read := getattr(module, name, None))
        }
    else:
        found = {"weight": getattr(module, "weight", None)}
    return {name: tensor.detach() for name, tensor in found.items() if tensor is not None}
