"""The other ranks of a distributed job. A rank that stopped alone would leave them waiting.

The ranks speak only through the job's key-value store, so nothing of ours enters the sequence of
the user's collectives. Every wait has a limit, and ends at once when a rank has stopped watching.
"""

import secrets
import time
import zlib
from collections import deque
from contextlib import suppress
from typing import Any

import msgspec
import torch
from torch import distributed, nn

from torchlens_nb.internals.interpreter import living
from torchlens_nb.internals.torch_private import allows_uneven_steps, default_store

_PREFIX = "torchlens_nb"
_ABSENT = b"absent"
# So many of the latest topics stay in the store.
_KEPT_TOPICS = 16
REPLAY_SECONDS = 600.0
# The whole process is searched for a DDP wrapper so often, which covers the start of the training.
SEARCHES = 3


def own_rank() -> int | None:
    in_job = distributed.is_available() and distributed.is_initialized()
    return distributed.get_rank() if in_job else None


def copies_of(tensor: torch.Tensor, world_size: int) -> int:
    """How many ranks hold each cell of a weight."""
    shards = 1
    for axis, placement in enumerate(getattr(tensor, "placements", ())):
        shards *= 1 if placement.is_replicate() else tensor.device_mesh.size(axis)  # type: ignore[attr-defined]
    return max(world_size // shards, 1)


class Peers:
    def __init__(self) -> None:
        self.rank: int | None = None
        self.ranks: list[int] = []
        # Whether the model's weights are spread over ranks, and whether its calls wait for them.
        self.is_sharded = self.model_communicates = False
        # Whether each rank is meant to have the same weights and other data, as under DDP.
        self.is_replicated = False
        self._cannot_agree = False
        self._searches = 0
        self._store: Any = None
        # Each rank marks each of its watches with a new token. Together they name this job's.
        self._tokens: list[bytes] = []
        self._team = ""
        self._alarm = _ABSENT
        self._topics: deque[str] = deque()

    @property
    def is_parallel(self) -> bool:
        return len(self.ranks) > 1

    def announce(self) -> None:
        """A trainer may form the process group only after the block has begun."""
        if self.rank is None and (rank := own_rank()) is not None:
            self.rank, self.ranks = rank, list(range(distributed.get_world_size()))
            self._store = default_store()
            self._store.set(f"{_PREFIX}/watching/{rank}", secrets.token_hex(8))

    def withdraw(self) -> None:
        store, self._store = self._store, None
        # The process that holds the store may have ended already.
        if store is not None and own_rank() is not None:
            with suppress(RuntimeError):
                store.set(f"{_PREFIX}/watching/{self.rank}", _ABSENT)

    def note_model(self, modules: list[nn.Module], ddp: Any) -> None:
        weights = [weight for module in modules for weight in module.parameters(False)]
        # DeepSpeed's ZeRO-3 gathers and frees weights as it runs, and a replay would upset that.
        if any(hasattr(weight, "ds_id") for weight in weights):
            self.model_communicates = self._cannot_agree = True
            return
        if not self.is_parallel:
            return
        from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

        self.is_sharded = any(hasattr(weight, "placements") for weight in weights) or any(
            isinstance(module, FSDPModule) for module in modules
        )
        synced = any(isinstance(module, nn.SyncBatchNorm) for module in modules)
        # The first FSDP changes the shapes of its weights as it runs, and each rank in its own way.
        is_flat = any(isinstance(module, FullyShardedDataParallel) for module in modules)
        self.model_communicates = self.is_sharded or synced or is_flat
        wrappers = (each for each in modules if type(each) is nn.parallel.DistributedDataParallel)
        if (ddp := ddp or next(wrappers, None) or self._bypassed_ddp(modules)) is not None:
            group = distributed.get_process_group_ranks(ddp.process_group)
            self.is_replicated = not self.is_sharded and len(group) == len(self.ranks)
            self._cannot_agree |= allows_uneven_steps(ddp)
        self._cannot_agree |= is_flat

    def _bypassed_ddp(self, modules: list[nn.Module]) -> Any:
        """A loop that calls `ddp.module` shows us no wrapper, and its replicas drift apart."""
        if not modules or self.model_communicates or self._searches == SEARCHES:
            return None
        self._searches += 1
        made = living(nn.parallel.DistributedDataParallel)
        return next((it for it in made if getattr(it, "module", None) in modules), None)

    def are_all_watching(self) -> bool:
        """Once gradients have come from every rank, each has announced itself or never will."""
        if self._cannot_agree or self._store is None or own_rank() is None:
            return False
        if not self._team and self._store.check(self._token_keys):
            self._tokens = self._store.multi_get(self._token_keys)
            if _ABSENT not in self._tokens:
                self._team = f"{_PREFIX}/{zlib.crc32(b''.join(self._tokens)):08x}"
        return bool(self._team)

    @property
    def _token_keys(self) -> list[str]:
        return [f"{_PREFIX}/watching/{rank}" for rank in self.ranks]

    def raise_alarm(self) -> None:
        self._alarm = secrets.token_hex(8).encode()
        self._store.set(f"{self._team}/alarm", self._alarm)

    def hears_new_alarm(self) -> bool:
        earlier, self._alarm = self._alarm, self._peek("alarm")
        return self._alarm != earlier

    def post(self, topic: str, own: Any) -> None:
        encoded = msgspec.msgpack.encode((self.rank, own))
        self._store.append(f"{self._team}/{topic}", len(encoded).to_bytes(4) + encoded)
        self._topics.append(topic)
        if len(self._topics) > _KEPT_TOPICS:
            old = self._topics.popleft()
            if self.rank == 0:
                self._store.delete_key(f"{self._team}/{old}")

    def read(self, topic: str) -> dict[int, Any]:
        """What the ranks have posted so far."""
        data, found = memoryview(self._peek(topic).removeprefix(_ABSENT)), {}
        while data:
            end = 4 + int.from_bytes(data[:4])
            rank, found[rank] = msgspec.msgpack.decode(data[4:end])
            data = data[end:]
        return dict(sorted(found.items()))

    def meet(self, topic: str, own: Any, seconds: float) -> dict[int, Any] | None:
        """What each rank has posted, once all have. None when some rank does not come."""
        self.post(topic, own)
        began, looked = time.monotonic(), 0.0
        while len(found := self.read(topic)) < len(self.ranks):
            waited = time.monotonic() - began
            if waited > looked + 0.02:
                looked = waited
                self._cannot_agree = self._store.multi_get(self._token_keys) != self._tokens
                if self._cannot_agree or waited > seconds:
                    # A rank may have posted just before it left.
                    found = self.read(topic)
                    return found if len(found) == len(self.ranks) else None
            time.sleep(min(waited / 8, 0.05))
        return found

    def exchange(self, topic: str, own: Any) -> dict[int, Any]:
        """Among ranks that have met, and so will come once they have replayed their step."""
        return self.meet(topic, own, REPLAY_SECONDS) or self.read(topic)

    def settle(self, topic: str, has_met: bool) -> bool:
        """One rank may give up just as the last arrives. The first to say so decides for all."""
        key = f"{self._team}/{topic}/outcome"
        return bool(self._store.compare_set(key, "", "met" if has_met else "missed") == b"met")

    def _peek(self, topic: str) -> bytes:
        """`get` would wait for a key that is not there, and this comparison never succeeds."""
        found: bytes = self._store.compare_set(f"{self._team}/{topic}", _ABSENT, _ABSENT)
        return found or _ABSENT
