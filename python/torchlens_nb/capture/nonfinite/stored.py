"""Finds the non-finite results that outlast the run without being returned.

The model has not discarded a value that it keeps, hands to other code, or writes into an input.
"""

import torch

from torchlens_nb.capture.recorder import Recorder
from torchlens_nb.ops.table import UNINITIALISED
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.tensors.facts import stored_numbers, value_of


def stored_results(recorder: Recorder, inputs: list[torch.Tensor]) -> set[int]:
    stored = _in_modules(recorder)
    # In a `record` block, any value that is left unused counts as a result already.
    if not recorder.open_ended:
        stored |= _alive_and_unused(recorder) | _in_inputs(recorder, inputs)
    return {index for index in stored if _is_bad(recorder.ops, index)}


def _is_bad(ops: list[OpRecord], index: int) -> bool:
    found = ops[index].nonfinite
    return found is not None and not any(ops[at].func in UNINITIALISED for at in found.origins)


def _in_modules(recorder: Recorder) -> set[int]:
    """Such as a running average or a side loss."""
    held = (
        value
        for module in recorder.inventory.objects
        if module is not None
        for value in (*vars(module).values(), *module.buffers(False))
    )
    return {it.op for it in map(recorder.flow.known, held) if it and it.op is not None}


def _alive_and_unused(recorder: Recorder) -> set[int]:
    """No op read it, so it is alive because something holds it, as the list of a hook does."""
    ops, flow = recorder.ops, recorder.flow
    used = {parent for op in ops for parent in op.parents}
    return {
        op.index
        for binding in flow.bindings.values()
        if binding.op is not None and binding.op not in used
        # A custom function may keep values for its own backward pass.
        if (op := ops[binding.op]).nonfinite and op.kind != "input" and not op.autograd_function
        if (tensor := binding.ref()) is not None and flow.is_current(tensor, binding)
    }


def _in_inputs(recorder: Recorder, inputs: list[torch.Tensor]) -> set[int]:
    """What the run left in its inputs, and any weight that it was given as an input."""
    ops, stored = recorder.ops, set()
    for tensor in filter(recorder.flow.known, inputs):
        makers = [at for at in recorder.flow.encode((tensor,), {}).parents if ops[at].nonfinite]
        if not isinstance(tensor, torch.nn.Parameter):
            makers = [at for at in makers if _began_in_run(ops, at)]
        # A later write may have repaired the cells.
        if makers and not bool(stored_numbers(value_of(tensor)).isfinite().all()):
            stored.update(makers)
    return stored


def _began_in_run(ops: list[OpRecord], index: int) -> bool:
    found = ops[index].nonfinite
    return found is not None and any(ops[at].kind != "input" for at in found.origins)
