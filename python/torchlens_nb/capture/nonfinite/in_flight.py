"""Results of collectives that may still be on their way.

Waiting for one earlier than the model does could deadlock the ranks, so its check is put off until
the model has used it.
"""

from collections.abc import Callable

from torchlens_nb.capture.dataflow import Dataflow, OpResult
from torchlens_nb.internals.torch_private import wait_for_functional_collective


class InFlight:
    def __init__(self, flow: Dataflow, check: Callable[[OpResult], None]) -> None:
        self._flow = flow
        self._check = check
        # By block of memory: the collective's result, and then the views of it.
        self.blocks: dict[int | None, list[OpResult]] = {}

    def check(self, result: OpResult) -> None:
        op, memory = result.op, result.binding.memory
        # A wrapper that came from before the capture is not known to be on its way yet.
        arrived = memory in self.blocks if result.arrived is None else result.arrived
        only_views = op.aliases is not None and op.func != "wait_tensor" and memory in self.blocks
        if not only_views:
            for _, _, operand in result.arguments.operands:
                self._settle(operand.memory)
        if only_views or not arrived:
            self.blocks.setdefault(memory, []).append(result)
        else:
            self._check(result)

    def finish(self, may_wait: bool) -> list[int]:
        """Check what has arrived by the end, and return the ops whose values have not."""
        for memory, (result, *_) in list(self.blocks.items()):
            handle = self._flow.handles.get(result.op.index)
            if handle is None and may_wait:
                # This cannot deadlock, since the model's first use of the value would wait too.
                wait_for_functional_collective(result.value)
                self._settle(memory)
            elif handle is not None and handle.is_completed():
                self._settle(memory)
        return [result.op.index for block in self.blocks.values() for result in block]

    def _settle(self, memory: int | None) -> None:
        for result in self.blocks.pop(memory, ()):
            self._check(result)
