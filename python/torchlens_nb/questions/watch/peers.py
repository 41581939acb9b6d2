"""The other ranks of a data-parallel job. A rank that stopped alone would leave them waiting.

The ranks add one small all-reduce to each step, so that all of them learn of a fault in the same
step. That works only if every rank is watched, which each says in the job's key-value store.
"""

from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import distributed, nn

from torchlens_nb.internals.torch_private import allows_uneven_steps, default_store

T = TypeVar("T")


def own_rank() -> int | None:
    in_job = distributed.is_available() and distributed.is_initialized()
    return distributed.get_rank() if in_job else None


def _key(rank: int | None) -> str:
    return f"torchlens_nb/watching/{rank}"


def copies_of(tensor: torch.Tensor, world_size: int) -> int:
    """How many ranks hold each cell of a weight."""
    shards = 1
    for axis, placement in enumerate(getattr(tensor, "placements", ())):
        shards *= 1 if placement.is_replicate() else tensor.device_mesh.size(axis)  # type: ignore[attr-defined]
    return world_size // shards


class Peers:
    def __init__(self) -> None:
        self.rank: int | None = None
        # Whether the model is spread over ranks, and whether its own calls wait for them.
        self.is_parallel = self.model_communicates = False
        self.is_sharded = False
        self._ddp: nn.parallel.DistributedDataParallel | None = None
        self._agree: bool | None = None

    def announce(self) -> None:
        """A trainer may form the process group only after the block has begun."""
        if self.rank is None and (rank := own_rank()) is not None:
            self.rank = rank
            default_store().set(_key(rank), "1")

    def withdraw(self) -> None:
        # The process that holds the store may have ended already.
        if self.rank is not None and own_rank() is not None:
            with suppress(RuntimeError):
                default_store().delete_key(_key(self.rank))

    def note_model(self, modules: list[nn.Module], ddp: Any) -> None:
        if own_rank() is None or distributed.get_world_size() == 1:
            return
        from torch.distributed.fsdp import FSDPModule

        weights = [weight for module in modules for weight in module.parameters(False)]
        self.is_sharded = any(hasattr(weight, "placements") for weight in weights) or any(
            isinstance(module, FSDPModule) for module in modules
        )
        synced = any(isinstance(module, nn.SyncBatchNorm) for module in modules)
        # The first FSDP changes the shapes of its weights as it runs, and each rank in its own way.
        is_flat = any(type(module).__name__ == "FullyShardedDataParallel" for module in modules)
        self._agree = False if is_flat else self._agree
        self.model_communicates = self.is_sharded or synced or is_flat
        wrappers = (each for each in modules if type(each) is nn.parallel.DistributedDataParallel)
        self._ddp = self._ddp or ddp or next(wrappers, None)
        self.is_parallel = self.is_sharded or is_flat or self._ddp is not None

    @property
    def group(self) -> Any:
        return self._ddp.process_group if self._ddp else distributed.group.WORLD

    @property
    def ranks(self) -> list[int]:
        return list(distributed.get_process_group_ranks(self.group))

    @property
    def is_decided(self) -> bool:
        return self._agree is not None

    def can_agree(self) -> bool:
        """First asked once gradients have arrived from every rank, so each has had its say."""
        if self._agree is None:
            uneven = self._ddp is not None and allows_uneven_steps(self._ddp)
            self._agree = not uneven and default_store().check(list(map(_key, self.ranks)))
        return self._agree

    def total(self, vector: torch.Tensor) -> torch.Tensor:
        if "cpu" not in distributed.get_backend_config(self.group) and vector.is_cpu:
            vector = vector.to(torch.accelerator.current_accelerator())
        distributed.all_reduce(vector, group=self.group)
        return vector

    def gather(self, own: T) -> dict[int, T]:
        found: list[Any] = [None] * len(self.ranks)
        distributed.all_gather_object(found, own, group=self.group)
        return dict(zip(self.ranks, found, strict=True))
