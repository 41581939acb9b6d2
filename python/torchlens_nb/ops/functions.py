"""What capture needs to know of a torch function before calling it: its name and what it writes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import torch

from torchlens_nb.internals.torch_private import is_higher_order, operator_schema
from torchlens_nb.ops.table import RANDOM

# An argument, by position and by keyword.
Place = tuple[int, str]


class Role(Enum):
    OP = auto()
    QUERY = auto()  # reads no values
    OPEN = auto()  # written in Python and worth seeing into
    BACKWARD = auto()
    READ = auto()  # hands values to Python
    EXPOSE = auto()  # hands memory to code that may write to it unseen
    GET_GRAD = auto()
    SET_DATA = auto()
    REQUIRE_GRAD = auto()


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_TENSOR_ATTRIBUTES = _words("T mT H mH data real imag")
_ROLES = {
    Role.QUERY: _words(
        "size dim ndimension numel nelement stride storage_offset is_contiguous is_floating_point "
        "is_complex element_size get_device __len__ __hash__ retain_grad "
        "register_hook register_post_accumulate_grad_hook _set_grad_enabled is_inference "
        "share_memory_ _is_view _has_compatible_shallow_copy_type"
    ),
    Role.REQUIRE_GRAD: _words("requires_grad_"),
    Role.OPEN: _words("multi_head_attention_forward"),
    Role.BACKWARD: _words("backward grad"),
    Role.READ: _words("item tolist __bool__ __int__ __index__ __float__ __complex__ is_nonzero"),
    Role.EXPOSE: _words("numpy __array__ __dlpack__ data_ptr untyped_storage storage"),
}
_BINARY = _words("add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift")
_SYNONYMS = {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder"}
_COLLECTIVES = _words(
    "all_reduce all_reduce_coalesced all_gather all_gather_into_tensor all_gather_single "
    "all_gather_coalesced reduce_scatter reduce_scatter_tensor reduce_scatter_single all_to_all "
    "all_to_all_single broadcast reduce gather scatter send isend recv irecv"
)
_STATISTICS = ((1, "running_mean"), (2, "running_var"))
# Arguments that are written beside the result, and the keyword that turns the writing on.
_SIDE_WRITES: dict[Callable[..., Any], tuple[tuple[Place, ...], str]] = {
    torch.nn.functional.batch_norm: (_STATISTICS, "training"),
    torch.nn.functional.instance_norm: (_STATISTICS, "use_input_stats"),
    torch.nn.functional.embedding: (((1, "weight"),), "max_norm"),
    torch.nn.functional.embedding_bag: (((1, "weight"),), "max_norm"),
    torch.batch_norm: (((3, "running_mean"), (4, "running_var")), ""),
    torch.native_batch_norm: (((3, "running_mean"), (4, "running_var")), ""),
    torch.fused_moving_avg_obs_fake_quant: (tuple((at, "") for at in range(3, 7)), ""),
}
_FIRST: tuple[Place, ...] = ((0, "input"), (0, "tensor"))


@dataclass(slots=True)
class Function:
    name: str
    role: Role = Role.OP
    writes: tuple[Place, ...] = ()
    side_writes: tuple[Place, ...] = ()
    side_writes_when: str = ""
    # As in `2 - x`, which arrives with `x` first.
    reflected: bool = False
    random: bool = False
    collective: bool = False
    # It runs other functions where they cannot be seen, as `torch.cond` does.
    opaque: bool = False
    # It can copy between devices without waiting, when given `non_blocking`.
    copies: bool = field(init=False)
    # Whether anything must be noted before a call, even one without keywords.
    needs_preparing: bool = field(init=False)
    # Whether its result is there when it returns, and the same call would make it again.
    is_plain: bool = field(init=False)

    def __post_init__(self) -> None:
        self.copies = self.name in ("to", "copy", "type", "to_copy", "foreach_copy")
        self.needs_preparing = bool(self.writes or self.side_writes or self.random or self.opaque)
        self.is_plain = not (self.copies or self.collective or self.name == "deepcopy")

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        """The tensors that this call fills with its results."""
        if kwargs.get("out") is not None:
            return _tensors_at(((len(args), "out"),), args, kwargs)
        places = _FIRST if kwargs.get("inplace") else self.writes
        return _tensors_at(places, args, kwargs) if places else []

    def may_draw(self, kwargs: dict[str, Any]) -> bool:
        """Dropout that is turned off draws no random numbers, and most models have much of it."""
        return self.random and kwargs.get("training") is not False and kwargs.get("dropout_p") != 0

    def side_written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        if not kwargs.get(self.side_writes_when, True):
            return []
        return _tensors_at(self.side_writes, args, kwargs)


def _tensors_at(
    places: tuple[Place, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[torch.Tensor]:
    found: dict[int, torch.Tensor] = {}
    for position, keyword in places:
        items = [args[position] if position < len(args) else kwargs.get(keyword)]
        for item in items:
            if isinstance(item, torch.Tensor):
                found[id(item)] = item
            elif isinstance(item, list | tuple):
                items += item
    return list(found.values())


@lru_cache(maxsize=4096)
def describe(func: Callable[..., Any]) -> Function:
    if schema := operator_schema(func):
        namespace, name, writes = schema
        if namespace == "profiler":
            return Function(name, Role.QUERY)
        collective = "c10d" in namespace and name not in ("wait_tensor", "_wrap_tensor_autograd")
        if namespace == "c10d" and name.endswith("_"):
            # An older torch shows `all_reduce` only as this kernel, whose schema omits the write.
            writes = _FIRST
        return Function(
            _plain(name), writes=writes, random=_plain(name) in RANDOM, collective=collective
        )
    name = getattr(func, "__name__", type(func).__name__)
    if is_higher_order(func):
        return Function(name, opaque=True)
    if name in ("__get__", "__set__"):
        return _describe_attribute(func)
    if name in _COLLECTIVES and getattr(func, "__module__", "").startswith("torch.distributed"):
        return _describe_collective(name)
    for role, names in _ROLES.items():
        if name in names:
            return Function(name.strip("_"), role)
    if name.startswith("__") and name.endswith("__"):
        return _describe_operator(name[2:-2])
    side_writes, when = _SIDE_WRITES.get(func, ((), ""))
    if name.startswith(("_fused_", "_amp_")) and name.endswith("_"):
        # A fused optimiser or a gradient scaler updates its own state along with the weights.
        schema = operator_schema(getattr(torch.ops.aten, name, None))
        side_writes = schema[2][1:] if schema else ()
    writes = _FIRST if name.endswith("_") else ()
    return Function(_plain(name), Role.OP, writes, side_writes, when, random=_plain(name) in RANDOM)


def _plain(name: str) -> str:
    return name.strip("_")


def _describe_attribute(accessor: Any) -> Function:
    owner = accessor.__self__
    name = getattr(owner, "__name__", "")
    if accessor.__name__ == "__set__":
        roles = {"data": Role.SET_DATA, "requires_grad": Role.REQUIRE_GRAD}
        return Function(name, roles.get(name, Role.QUERY))
    if name == "grad":
        return Function(name, Role.GET_GRAD)
    return Function(name, Role.OP if name in _TENSOR_ATTRIBUTES else Role.QUERY)


def _describe_operator(name: str) -> Function:
    prefix, rest = name[0], name[1:]
    if prefix in "ri" and rest in _BINARY:
        writes = _FIRST if prefix == "i" else ()
        return Function(_SYNONYMS.get(rest, rest), writes=writes, reflected=prefix == "r")
    return Function(_SYNONYMS.get(name, name), writes=_FIRST if name == "setitem" else ())


def _describe_collective(name: str) -> Function:
    received: tuple[Place, ...] = ((0, "tensor"),)
    if name == "gather":
        received = ((1, "gather_list"),)
    return Function(name, writes=() if name.endswith("send") else received, collective=True)
