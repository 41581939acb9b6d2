"""The modules and parameters of a capture, and their addresses."""

from collections.abc import Container, Iterable

import torch
from torch import nn

from torchlens_nb.capture.quantized import packed_weights
from torchlens_nb.internals.torch_private import (
    awaits_lazy_initialisation,
    children_of,
    is_offloaded,
    local_part,
    own_buffers,
    own_parameters,
)
from torchlens_nb.records.schema import ModuleRecord, ParamKind, ParamRecord
from torchlens_nb.tensors.facts import (
    ORDINARY,
    describe_value,
    holds_packed_bytes,
    name_of,
    placements_of,
    value_of,
)


def _join(address: str, name: str) -> str:
    return f"{address}.{name}" if address else name


def _unique(name: str, taken: Container[str]) -> str:
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate


def type_name(module: nn.Module) -> str:
    if isinstance(module, torch.jit.ScriptModule):
        return str(getattr(module, "original_name", "ScriptModule"))
    return type(module).__name__


class Inventory:
    def __init__(self, root: nn.Module | None, name: str) -> None:
        self.modules: list[ModuleRecord] = []
        self.params: list[ParamRecord] = []
        # The objects are held, so their ids stay theirs.
        self.objects: list[nn.Module | None] = []
        self.tensors: list[torch.Tensor] = []
        self._shards: list[torch.Tensor] = []
        # By module, so that a quantized layer with two addresses has its weights once.
        self._unpacked: dict[int, dict[str, torch.Tensor]] = {}
        self.module_index: dict[int, int] = {}
        self.param_index: dict[int, int] = {}
        # Adopted modules that hold nothing, such as an `nn.ReLU()` that `forward` makes.
        self.throwaways: set[int] = set()
        # For the id of such a module, its record under each module that has called it.
        self._by_caller: dict[int, dict[int, int]] = {}
        # Addresses for tensors that are not records yet, by id.
        self.names: dict[int, str] = {}
        # A lazy module that is filling its parameters, which is no part of the computation.
        self.initialising: nn.Module | None = None
        # The tensors that are addressed by their kind alone.
        self._nameless: set[int] = set()
        self._module_addresses: set[str] = set()
        self._param_addresses: dict[str, int] = {}
        if root is None:
            self.modules.append(ModuleRecord("", name))
            self.objects.append(None)
        else:
            self._add_tree(root, "", ())

    def adopt(self, module: nn.Module, parent: int) -> int:
        """Address a module that no known module has registered, by its class name.

        One that holds nothing gets an address under each module that calls it. Otherwise the ops of
        a helper that all layers share would be said to lie in the first layer.
        """
        known = self.index_of(module, parent)
        if known is not None:
            return known
        index = self.module_index[id(module)] = len(self.modules)
        name = _join(self.modules[parent].address, type_name(module))
        self._add_tree(module, _unique(name, self._module_addresses), ())
        if not children_of(module) and not self.modules[index].params:
            self.throwaways.add(index)
            if parent or id(module) in self._by_caller:
                self._by_caller.setdefault(id(module), {})[parent] = index
        return index

    def index_of(self, module: nn.Module, parent: int) -> int | None:
        """None when the module has yet to be adopted."""
        if (by_caller := self._by_caller.get(id(module))) is not None:
            return by_caller.get(parent)
        return self.module_index.get(id(module))

    def class_of(self, index: int) -> type | None:
        """A scripted module keeps only the name of its class, and a function has none."""
        module = self.objects[index]
        return None if isinstance(module, torch.jit.ScriptModule | None) else type(module)

    def _add_tree(self, module: nn.Module, address: str, above: tuple[int, ...]) -> None:
        self._module_addresses.add(address)
        index = self.module_index.setdefault(id(module), len(self.modules))
        if index == len(self.modules):
            self.modules.append(ModuleRecord(address, type_name(module), (), module.training))
            self.objects.append(module)
            if unpacked := packed_weights(module):
                self._unpacked[index] = unpacked
        else:
            self.modules[index].aliases += (address,)
        prefix = _join(address, "")
        self.modules[index].params = self._add_own_tensors(index, module, prefix)
        if index not in above:
            above = (*above, index)
            for name, child in children_of(module).items():
                if child is not None:
                    self._add_tree(child, prefix + name, above)

    def _add_own_tensors(self, index: int, module: nn.Module, prefix: str) -> tuple[int, ...]:
        owned: dict[int, None] = {}
        weights = own_parameters(module)
        if index in self._unpacked:
            weights = {**weights, **self._unpacked[index]}
        for name, tensor in weights.items():
            if tensor is not None:
                owned[self._add(tensor, prefix + name, "parameter")] = None
        for name, tensor in own_buffers(module).items():
            if tensor is not None:
                owned[self._add(tensor, prefix + name, "buffer")] = None
        return tuple(owned)

    def _own(self, module: int, param: int) -> int:
        if param not in self.modules[module].params:
            self.modules[module].params += (param,)
        return param

    def _add(self, tensor: torch.Tensor, address: str, kind: ParamKind) -> int:
        index = self.param_index.setdefault(id(tensor), len(self.params))
        if index == len(self.params):
            self.params.append(record := _describe(tensor, address, kind))
            self.tensors.append(tensor)
            if record.placements:
                self._shards.append(local_part(tensor))
                self.param_index[id(self._shards[-1])] = index
        elif index in self._nameless:
            # An op read it before its module was known.
            self._nameless.remove(index)
            self.params[index].address, self.params[index].kind = address, kind
        elif address not in self._param_addresses:
            self.params[index].aliases += (address,)
        self._param_addresses[address] = index
        return index

    def add_constant(self, tensor: torch.Tensor, name: str) -> int:
        kind: ParamKind = "parameter" if isinstance(tensor, nn.Parameter) else "constant"
        index = self._add(tensor, _unique(name or kind, self._param_addresses), kind)
        if not name:
            self._nameless.add(index)
        return index

    def find_attribute(self, tensor: torch.Tensor, modules: Iterable[int]) -> int | None:
        """The record of a tensor that one of these modules holds but did not hold at the start."""
        for index in modules:
            module = self.objects[index]
            if module is None:
                continue
            for held in (own_parameters(module), own_buffers(module), vars(module)):
                for name, value in held.items():
                    if value is not tensor:
                        continue
                    address = _join(self.modules[index].address, name)
                    known = self._param_addresses.get(address)
                    # FSDP puts the gathered weight in the place of its shard for each call, and
                    # accelerate a loaded one in the place of one on `meta`.
                    if known is not None and self.params[known].placements:
                        return known
                    if known is not None and self.tensors[known].is_meta and is_offloaded(module):
                        self.params[known].device = name_of(tensor.device)
                        return known
                    return self._own(index, self.add_constant(tensor, address))
        return None

    def is_temporary(self, index: int, tensor: torch.Tensor) -> bool:
        """Whether the tensor stands in for that parameter during one call, and is then freed."""
        if self.params[index].placements:
            return type(tensor) is nn.Parameter
        return tensor is not self.tensors[index]

    def still_initialising(self) -> bool:
        module = self.initialising
        if module is not None and not awaits_lazy_initialisation(module):
            self._refresh(self.module_index[id(module)])
            self.initialising = None
        return self.initialising is not None

    def _refresh(self, index: int) -> None:
        """Describe a lazy module again, now that it has its shapes and its final class."""
        record, module = self.modules[index], self.objects[index]
        assert module is not None
        record.type = type_name(module)
        for param in record.params:
            old = self.params[param]
            self.params[param] = _describe(self.tensors[param], old.address, old.kind)
            self.params[param].aliases = old.aliases


def _describe(tensor: torch.Tensor, address: str, kind: ParamKind) -> ParamRecord:
    record = ParamRecord(address, kind, (), "", "cpu", 0, tensor.requires_grad)
    if type(tensor) in ORDINARY:
        describe_value(record, tensor)
    elif nn.parameter.is_lazy(tensor):
        describe_value(record, torch.empty(0, dtype=tensor.dtype, device=tensor.device))
    else:
        record.placements = placements_of(tensor)
        unpacks = type(tensor).dequantize is not torch.Tensor.dequantize
        record.quantized = unpacks or holds_packed_bytes(tensor)
        describe_value(record, value_of(tensor))
    return record
