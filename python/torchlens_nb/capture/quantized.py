"""The weights of torch's quantized layers, which are packed for a kernel and not registered."""

import torch
from torch import nn
from torch.ao.nn import quantized

_PACKED = (
    quantized.Linear,
    quantized.Embedding,
    *(quantized.Conv1d, quantized.Conv2d, quantized.Conv3d),
    *(quantized.ConvTranspose1d, quantized.ConvTranspose2d, quantized.ConvTranspose3d),
)
_RECURRENT = (
    *(quantized.dynamic.LSTM, quantized.dynamic.GRU),
    *(quantized.dynamic.RNNCell, quantized.dynamic.LSTMCell, quantized.dynamic.GRUCell),
)
_QUANTIZED = (*_PACKED, *_RECURRENT, quantized.PReLU)


def packed_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    """Unpacked copies, under the names that the layer's parameters had before quantization."""
    # This runs for every module of every capture, so most are turned away cheaply.
    if not issubclass(type(module), _QUANTIZED):
        return {}
    if isinstance(module, _RECURRENT):
        found = module.get_weight() | module.get_bias()  # type: ignore[no-untyped-call]
    elif isinstance(module, _PACKED):
        found = {
            name: read() for name in ("weight", "bias") if (read := getattr(module, name, None))
        }
    else:
        found = {"weight": getattr(module, "weight", None)}
    return {name: tensor.detach() for name, tensor in found.items() if tensor is not None}
