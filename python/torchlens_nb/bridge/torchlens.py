"""Reads a TorchLens trace into our records, keeping its labels and sharing its values.

TorchLens is never imported here, because it patches torch; its objects are read by attribute.
Their ops go through the same non-finite check as those of our own capture, so the verdict means
the same.
"""

import math
import weakref
from collections import Counter
from contextlib import suppress
from typing import Any

import torch

from torchlens_nb.bridge.torchlens_frames import CallTree, Crash, read_crash, source_of
from torchlens_nb.capture.dataflow import Binding, Dataflow, OpResult
from torchlens_nb.capture.nonfinite.finite import FiniteCheck
from torchlens_nb.capture.nonfinite.weights import find_faults_afterwards
from torchlens_nb.errors import UsageError
from torchlens_nb.ops.functions import Function, describe
from torchlens_nb.ops.table import MOVES_DATA
from torchlens_nb.records import schema
from torchlens_nb.records.recording import Invocation, Recording
from torchlens_nb.records.values import Slot
from torchlens_nb.records.version import __version__
from torchlens_nb.records.wording import counted
from torchlens_nb.results.trace import Trace
from torchlens_nb.tensors.facts import bytes_of, name_of

NOTICES = {
    "from_torchlens": "Recorded by TorchLens, with its labels: buffers are ops, the returned "
    "object and gradients are left out, and calls cannot be replayed.",
    "unsaved_unchecked": "TorchLens saved no value for {ops}, so a NaN may have begun there "
    "unchecked.",
    "parameters_gone": "{parameters} no value, because the model no longer exists.",
    "halted": "TorchLens was halted before the end of the run.",
}


def _notice(code: str, count: int) -> schema.Notice:
    parameters = counted(count, "parameter has", "parameters have")
    text = NOTICES[code].format(ops=counted(count, "floating op"), parameters=parameters)
    return schema.Notice(code, text)


def is_torchlens_trace(value: object) -> bool:
    """Whether this is a TorchLens trace, or the `partial_log` of a capture that failed."""
    return any(
        kind.__module__.partition(".")[0] == "torchlens"
        and kind.__name__ in ("Trace", "PartialTrace")
        for kind in type(value).__mro__
    )


def from_torchlens(trace: object) -> Trace:
    """A TorchLens trace, complete or failed, as one of ours. No value is copied."""
    if not is_torchlens_trace(trace):
        kind = type(trace)
        raise UsageError(
            "from_torchlens takes a TorchLens trace or the `partial_log` of its error, "
            f"not a {kind.__module__}.{kind.__name__}"
        )
    return Trace(_Converter(trace).convert())


class _Converter:
    def __init__(self, given: Any) -> None:
        self.error: BaseException | None = getattr(given, "original_exception", None)
        self.unfinished = hasattr(given, "raw_layers")
        self.trace = given.trace if self.unfinished else given
        if self.trace.backend != "torch":
            raise UsageError(f"this TorchLens trace is of {self.trace.backend}, not of torch")
        self.their_ops = list(given.raw_layers if self.unfinished else given.ops)
        self.ops: list[schema.OpRecord] = []
        self.params: list[schema.ParamRecord] = []
        self.op_slots: dict[int, Slot] = {}
        self.param_slots: dict[int, Slot] = {}
        self.tree = CallTree(self.trace, self.ops)
        # One tensor object stands for each op and parameter, so that calls can be encoded again.
        self.op_tensors: dict[str, torch.Tensor] = {}
        self.param_tensors: dict[str, torch.Tensor] = {}
        self.flow = Dataflow(lambda tensor: Binding(weakref.ref(tensor), None, None, None, 0))
        self.finite = FiniteCheck(self.ops, self.flow, lambda result: None, {})

    def convert(self) -> Recording:
        crash = self.error and read_crash(self.error)
        if crash:
            self.tree.learn_types(crash.root)
        for param in self.trace.params:
            self._add_param(param)
        for op in self.their_ops:
            self._add_op(op)
        self.finite.flush()
        weights = {index: slot.get() for index, slot in self.param_slots.items()}
        find_faults_afterwards(self.ops, self.params, weights)
        failure = self._add_failure(crash) if crash else None
        self.tree.finish()
        return Recording(self._document(failure), {"op": self.op_slots, "param": self.param_slots})

    def _add_failure(self, crash: Crash) -> schema.Failure:
        addresses = {id(p): name for name, p in crash.root.named_parameters()} if crash.root else {}

        def ours(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return (list if isinstance(value, list) else tuple)(map(ours, value))
            if not isinstance(value, torch.Tensor):
                return value
            # TorchLens notes on each tensor which op made it.
            label = getattr(getattr(value, "_tl", None), "label_raw", "")
            known = self.op_tensors.get(label, self.param_tensors.get(addresses.get(id(value), "")))
            return f"{name_of(value.dtype)}{list(value.shape)}" if known is None else known

        kwargs = {name: ours(value) for name, value in crash.kwargs.items()}
        arguments = self.flow.encode(ours(crash.args), kwargs, False)
        index = len(self.ops)
        self.ops.append(
            schema.OpRecord(
                index,
                "failed_call",
                crash.func,
                self.tree.enter(crash.chain),
                arguments.records,
                arguments.parents,
                source=crash.source,
                kind="failed",
            )
        )
        self.op_slots[index] = Slot(reason="failed")
        return schema.Failure(type(self.error).__name__, str(self.error), index)

    def _add_param(self, param: Any) -> None:
        index, value = len(self.params), None
        # TorchLens raises its own error once the model is gone.
        with suppress(Exception):
            value = param.value
        record = schema.ParamRecord(
            param.address,
            "parameter",
            tuple(param.shape),
            name_of(param.dtype),
            nbytes=math.prod(param.shape) * param.dtype.itemsize,
            requires_grad=param.is_trainable,
            aliases=tuple(name for name in param.all_addresses if name != param.address),
        )
        if value is not None:
            record.device = str(value.device)
            self.param_slots[index] = Slot(value.detach(), live=True)
        self.params.append(record)
        for address in (param.address, *record.aliases):
            self.tree.module(address.rpartition(".")[0]).params += (index,)
        self.param_tensors[param.address] = self._bind(value, None, index)

    def _add_op(self, op: Any) -> None:
        index = len(self.ops)
        label = f"{op.raw_label}_raw" if self.unfinished else op.label
        if not self.unfinished and op.num_passes == 1:
            label = op.layer_label
        function = describe(op.func) if op.func else Function(op.layer_type)
        kind: schema.OpKind = "input" if op.is_input else "output" if op.is_output else "op"
        args, kwargs, exact = self._arguments(op)
        arguments = self.flow.encode(args, kwargs, function.reflected and exact)
        # A buffer comes from outside the run, so one of only 0 and -inf is a mask.
        arguments.has_array |= op.is_buffer
        macs = int(op.macs_forward or 0)
        is_free = op.func is None or function.name in MOVES_DATA or function.name == "identity"
        # The last frame is not the innermost but the line that started the capture.
        frames = [(at.file, at.line_number, at.func_name) for at in op.code_context[:-1]]
        record = schema.OpRecord(
            index,
            label,
            function.name if kind == "op" else kind,
            self.tree.enter(op.modules if kind == "op" else ()),
            arguments.records,
            arguments.parents,
            tuple(op.shape),
            name_of(op.dtype),
            op.device_ref.name if op.device_ref else "cpu",
            math.prod(op.shape) * op.dtype.itemsize,
            flops=2 * macs if macs or is_free else None,
            source=source_of(frames),
            check="unchecked" if op.dtype.is_floating_point or op.dtype.is_complex else "not_float",
            kind=kind,
            result=op.multi_output_index or 0,
            name=op.address if op.is_buffer else (op.io_role or "").partition(".")[2],
            mutates=0 if op.is_inplace and arguments.operands else None,
            intervention="replaced by TorchLens" if op.intervention_replaced else "",
        )
        self.ops.append(record)
        self.tree.note_output(op.output_of_module_calls if kind != "output" else (), index)

        value = op.out.detach() if op.has_saved_activation and op.out is not None else None
        tensor = self.op_tensors[label] = self._bind(value, index, None)
        if value is not None:
            self.op_slots[index] = Slot(value)
            record.nbytes = bytes_of(value)
            # The check makes a call again to see which bad cells reach its result. Where that is
            # not possible, it takes all of them to matter.
            saved = all(parent in self.op_slots for parent in arguments.parents)
            repeatable = exact and saved and op.func and not function.random
            call = Invocation(op.func, arguments.args, arguments.kwargs) if repeatable else None
            self.finite.check(OpResult(record, self.flow.lookup(tensor), arguments, call, value))
        else:
            self.finite.flush()
            # Nothing shows that bad cells which enter an unsaved op were discarded.
            held = [found for parent in record.parents if (found := self.ops[parent].nonfinite)]
            record.harmed_by = tuple({origin for found in held for origin in found.origins})

    def _bind(self, value: torch.Tensor | None, op: int | None, param: int | None) -> torch.Tensor:
        tensor = torch.zeros(()) if value is None else value
        self.flow.bindings[id(tensor)] = Binding(weakref.ref(tensor), op, param, None, 0)
        return tensor

    def _arguments(self, op: Any) -> tuple[tuple[Any, ...], dict[str, Any], bool]:
        """An op's arguments, and whether they are exactly those of the call.

        TorchLens keeps the positions of operands that are ops. The literals fill the gaps, unless
        parameters or containers leave it open which goes where.
        """
        positions = op.parent_arg_positions
        placed, named = (
            {place: self._tensor_of(label) for place, label in positions[part].items()}
            for part in ("args", "kwargs")
        )
        literals = list(op.non_tensor_pos_args)
        gaps = [place for place in range(op.num_pos_args) if place not in placed]
        nested = any(isinstance(place, tuple) for place in (*placed, *named))
        unplaced = set(op.parents) - {*positions["args"].values(), *positions["kwargs"].values()}
        if not (op.params or nested or unplaced) and len(gaps) == len(literals):
            placed |= zip(gaps, literals, strict=True)
            args = tuple(placed[place] for place in sorted(placed))
            return args, named | op.non_tensor_kwargs, True
        found: dict[str, Any] = {_name(place): t for place, t in (placed | named).items()}
        found |= {label: self._tensor_of(label) for label in sorted(unplaced)}
        for param in op.params:
            name = param.address if param.name in found else param.name
            found[name] = self.param_tensors[param.address]
        return (
            (),
            found | ({"literals": literals} if literals else {}) | op.non_tensor_kwargs,
            False,
        )

    def _tensor_of(self, label: str) -> torch.Tensor:
        return self.op_tensors[label if label in self.op_tensors else label.removesuffix(":1")]

    def _document(self, failure: schema.Failure | None) -> schema.Document:
        saved = [op for op in self.ops if op.index in self.op_slots and op.kind != "failed"]
        checks = Counter(op.check for op in self.ops if op.index not in self.op_slots)
        counts = {
            "from_torchlens": 1,
            "unsaved_unchecked": checks["unchecked"],
            "parameters_gone": len(self.params) - len(self.param_slots),
            "halted": not self.unfinished and self.trace.halted,
        }
        return schema.Document(
            schema.SCHEMA_ID,
            self.trace.model_class_name,
            "failed"
            if failure
            else "partial"
            if self.unfinished or self.trace.halted
            else "complete",
            self.ops,
            self.tree.modules,
            self.tree.calls,
            self.params,
            [_notice(code, n) for code, n in counts.items() if n],
            schema.Conditions(
                str(torch.__version__),
                __version__,
                training=self.tree.modules[0].training,
                devices=tuple(sorted({op.device for op in self.ops})),
            ),
            schema.Saving(
                "all" if len(self.op_slots) == len(self.ops) else "as chosen in TorchLens",
                len(saved),
                sum(op.nbytes for op in saved),
            ),
            failure,
        )


def _name(place: int | str | tuple[int | str, ...]) -> str:
    first, *inner = place if isinstance(place, tuple) else (place,)
    return str(first) + "".join(f"[{key!r}]" for key in inner)
