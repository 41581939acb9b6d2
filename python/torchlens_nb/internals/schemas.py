"""What torch's own schemas and tags say of an operator, which is looked up by its plain name."""

import functools
from typing import Any, NamedTuple

import torch

from torchlens_nb.internals.reliances import probed


class Parameter(NamedTuple):
    name: str
    takes_tensor: bool
    required: bool


@functools.cache
def _overloads(name: str) -> tuple[Any, ...]:
    """The forms of the operator that work on tensors, private and in-place ones included."""
    spellings = (name, f"_{name}", f"{name}_", f"_{name}_") if name.isidentifier() else ()
    packets = (getattr(torch.ops.aten, spelling, None) for spelling in spellings)
    return tuple(
        overload
        for packet in packets
        if isinstance(packet, torch._ops.OpOverloadPacket)
        for overload in (getattr(packet, form) for form in packet.overloads())
        if "Tensor" in str(overload._schema)
    )


@probed("how operators are tagged", lambda has_tag: has_tag("mul", "pointwise"))
def has_tag(name: str, tag: str) -> bool:
    """The tag is given as text, since an older torch lacks some."""
    return any(each.name == tag for overload in _overloads(name) for each in overload.tags)


@probed("how it marks views", lambda is_view: is_view("expand") and not is_view("mul"))
def is_view(name: str) -> bool:
    return any(overload.is_view for overload in _overloads(name))


@probed("its schemas", lambda signatures: signatures("dropout")[0][1] == ("p", False, True))
def signatures(name: str) -> list[list[Parameter]]:
    return [
        [
            Parameter(it.name, "Tensor" in str(it.type), not it.has_default_value())
            for it in overload._schema.arguments
        ]
        for overload in _overloads(name)
    ]
