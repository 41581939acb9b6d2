"""`tl.explore`: the explorer on a trace, on one of its records, on a comparison or on an array."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from torchlens_nb.bridge.torchlens import from_torchlens, is_torchlens_trace
from torchlens_nb.errors import UsageError
from torchlens_nb.explorer.widget import Explorer
from torchlens_nb.graph.places import find
from torchlens_nb.questions.compare.result import TraceComparison
from torchlens_nb.questions.compare.view.widget import CompareExplorer
from torchlens_nb.questions.watch.result import Fault, Run
from torchlens_nb.records import schema
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.values import Slot
from torchlens_nb.results import base
from torchlens_nb.results.base import Handle, root_name
from torchlens_nb.results.finding import Finding
from torchlens_nb.results.module import Module
from torchlens_nb.results.op import Layer, Op
from torchlens_nb.results.param import Param
from torchlens_nb.results.trace import Trace
from torchlens_nb.tensors.facts import describe_value, is_dense, value_of


def explore(
    target: object,
    *,
    tokens: Iterable[object] | None = None,
    height: int | None = None,
    max_message_bytes: int | None = None,
) -> Explorer:
    """Opens the explorer on a trace, one of its records or findings, a comparison or an array.

    `tokens` label the sequence axes: one list, or one for each sample of a batch. The widget keeps
    the trace alive until `close()`.
    `height` and `max_message_bytes` come from `%config TorchLens`, or are 620 pixels and 1 MiB.
    """
    given = {"tokens": tokens, "height": height, "max_message_bytes": max_message_bytes}
    options: dict[str, Any] = base.explorer_settings()
    options |= {name: value for name, value in given.items() if value is not None}
    if isinstance(target, torch.Tensor | np.ndarray | np.generic):
        name = root_name(target) or "tensor"
        return Explorer(_recording_of(target), subject=target, tensor=name, **options)
    if isinstance(target, TraceComparison):
        return CompareExplorer(target.diff, subject=target, **options)
    if isinstance(target, Run | Fault):
        fault = target.fault if isinstance(target, Run) else target
        if fault is None or fault.trace is None:
            raise UsageError(
                "this run has no trace of a fault to explore; its card has the history"
            )
        target = fault.trace
    if isinstance(target, Finding):
        if target.trace is None:
            raise UsageError(
                f"this {target.code} finding has no trace to explore; see its run's card"
            )
        trace, options["selected"] = target.trace, _place_of(target, target.trace)
    elif isinstance(target, Handle):
        trace, options["selected"] = target.trace, _key_of(target)
    elif isinstance(target, Trace):
        trace = target
    elif is_torchlens_trace(target):
        trace = from_torchlens(target)
    else:
        raise UsageError(
            "tl.explore takes a trace, one of its records or findings, a comparison of traces, "
            f"a tensor or an ndarray, not a {type(target).__name__}"
            + ("; trace it first: tl.explore(tl.trace(model, x))" if callable(target) else "")
        )
    return Explorer(trace.recording, subject=trace, **options)


def _key_of(handle: Handle) -> str | None:
    if isinstance(handle, Layer):
        return handle.ops[0].label
    if isinstance(handle, Module | Param):
        return handle.address
    return handle.label if isinstance(handle, Op) else None


def _place_of(finding: Finding, trace: Trace) -> str | None:
    """Its op, or else the first of its parameters and its module that the graph has."""
    keys = [finding.op.label] if finding.op else [*finding.params, finding.module]
    return next((key for key in keys if key and find(trace.recording, key)), None)


def _recording_of(array: torch.Tensor | np.ndarray | np.generic) -> Recording:
    """A recording whose only op is this array, which is shared and not copied."""
    value = value_of(array) if isinstance(array, torch.Tensor) else _as_tensor(array)
    op = schema.OpRecord(0, "tensor", "input", 0, kind="input")
    describe_value(op, value)
    document = schema.Document(
        schema=schema.SCHEMA_ID,
        name="tensor",
        outcome="complete",
        ops=[op],
        modules=[schema.ModuleRecord("", "Tensor")],
        calls=[schema.CallRecord(0, None, 1, 0, 1)],
        params=[],
        notices=[],
        conditions=schema.Conditions(),
        saving=schema.Saving(),
    )
    # The tensor itself, where possible, so that we see it reshaped in place or given other data.
    followed = array if isinstance(array, torch.Tensor) and is_dense(array) else value
    return Recording(document, {"op": {0: Slot(followed, live=True)}})


def _as_tensor(given: np.ndarray | np.generic) -> torch.Tensor:
    array = np.asarray(given)
    if not array.dtype.isnative or any(step < 0 or step % array.itemsize for step in array.strides):
        # Torch has no way to describe such memory.
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    try:
        # Torch warns of a read-only array, which the explorer never writes to.
        with warnings.catch_warnings(action="ignore"):
            return torch.from_numpy(array)
    except TypeError:
        raise UsageError(f"an ndarray of {array.dtype} cannot be shown as a tensor") from None
