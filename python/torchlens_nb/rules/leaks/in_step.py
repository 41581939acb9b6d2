"""Looks for leaks in a recorded training step, by recomputing its ops. No code of the user's runs.

Nobody has asked for this search, so it reports only what cannot be meant.
"""

import dataclasses
from collections.abc import Mapping

import torch
from msgspec.structs import replace

from torchlens_nb.analysis.propagate import propagate
from torchlens_nb.analysis.replay import share_weight_checks
from torchlens_nb.errors import UsageError, ValueUnavailableError
from torchlens_nb.ops.arguments import literal
from torchlens_nb.ops.table import ATTENTION, RECURRENT, RESHAPES, TRANSPOSES, functions
from torchlens_nb.records.findings import FindingRecord, RuleResult
from torchlens_nb.records.recording import Invocation, Operand, Recording
from torchlens_nb.records.schema import Arg, OpRecord
from torchlens_nb.rerun.fixed_statistics import with_statistics
from torchlens_nb.rules.inspection import CannotCheck, Inspection, number
from torchlens_nb.rules.leaks import by_design
from torchlens_nb.rules.leaks.masks import FOR_DECODER, Named, padding_in
from torchlens_nb.rules.leaks.probes import Plan, describes_data
from torchlens_nb.rules.leaks.search import LeakSearch

PROBES = 4
# A scale that quantization takes from a whole tensor moves every cell by about this share.
LEAST_SHARE = 0.005
_SCALES = functions("max amax min amin aminmax *quant* fake_quantize* fused_moving_avg*")
# Many methods mix rows on purpose, by statistics, products or indices, but none does it with these.
_MIXES_ROWS_BY_MISTAKE = RESHAPES | TRANSPOSES | RECURRENT | ATTENTION


def leaks_in_step(
    recording: Recording,
    call: int,
    causal_dim: int | None = None,
    padding: torch.Tensor | None = None,
    *,
    batch_dim: int | None = None,
    data: int | None = None,
    names: Mapping[int, str] | None = None,
) -> dict[str, RuleResult]:
    """By code, the leaks from one input of a module's call into its first output with any axes.

    batch_dim, causal_dim: axes of that input. Give only those that are certain.
    padding: by row and position, true where padded. By default it is read from a named mask.
    data: the op of that input. By default the first that is no mask, position or label.
    names: by op, the model's names for inputs that are not `input` ops.
    """
    ops, record = recording.document.ops, recording.document.calls[call]
    asked = {"batch_leak": batch_dim, "future_leak": causal_dim, "padding_leak": padding}
    try:
        inputs = {
            index: ((names or {}).get(index, ops[index].name), recording.slot("op", index).get())
            for index in record.inputs
            if ops[index].shape
        }
        plain = [it for it, (name, _) in inputs.items() if not describes_data(name)]
        data = next(iter(plain), None) if data is None else data
        outputs = [it for it in record.outputs if ops[it].shape][:1] or list(record.outputs[:1])
        if data is None or data not in inputs or not outputs:
            raise CannotCheck("the model's input or output was not recorded")
        if padding is None and data == next(iter(plain), None):
            named = None if FOR_DECODER.search(inputs[data][0]) else list(inputs.values())
            padding = padding_in(named or ())
            fits = padding is not None and padding.shape == inputs[data][1].shape[:2]
            asked["padding_leak"] = padding = padding if fits and causal_dim != 0 else None
        rows_dim = int(causal_dim == 0) if batch_dim is None else batch_dim
        has_rows = inputs[data][1].dim() > 1
        plan = Plan([("x", inputs[data][1])], rows_dim if has_rows else None, causal_dim, padding)
        plan.asked = [code for code in plan.asked if asked[code] is not None]
        plan.most_probes = PROBES
        if not plan.asked:
            return {}
        look = Inspection(_excerpt(recording, list(inputs), outputs[0]), None)
        results = _search(look, plan, data, [inputs[it] for it in inputs if it != data])
    except (CannotCheck, UsageError, ValueUnavailableError) as reason:
        text = str(reason) if isinstance(reason, CannotCheck) else "its values were not at hand"
        return {code: RuleResult((), text) for code, given in asked.items() if given is not None}
    return {code: _if_certain(look, result) for code, result in results.items()}


def _excerpt(recording: Recording, inputs: list[int], output: int) -> Recording:
    """The ops up to the output, as if they were a trace of that call alone."""
    ops = list(recording.document.ops[: max(output, *inputs) + 1])
    for index in inputs:
        ops[index] = replace(ops[index], kind="input", args=(), parents=(), aliases=None)
        ops[index].mutates = None
    end = len(ops)
    alias = {"args": (Arg("0", output),), "parents": (output,), "aliases": 0, "mutates": None}
    ops.append(replace(ops[output], index=end, kind="output", func="output", name="", **alias))
    ops[end].result = 0
    kept = {index: slot for index, slot in recording.values.get("op", {}).items() if index < end}
    excerpt = dataclasses.replace(
        recording,
        document=replace(recording.document, ops=ops, outcome="complete"),
        values=recording.values | {"op": kept | {end: recording.slot("op", output)}},
        invocations=recording.invocations | {end: Invocation(torch.detach, (Operand(0),), {})},
        read_by_python={op: ran for op, ran in recording.read_by_python.items() if op < end},
        _memo={},
    )
    share_weight_checks(recording, excerpt)
    return excerpt


def _search(look: Inspection, plan: Plan, data: int, others: list[Named]) -> dict[str, RuleResult]:
    recording, downstream = look.recording, {data}
    for op in look.ops[data + 1 :]:
        if not downstream.isdisjoint(op.parents):
            downstream.add(op.index)
    if any(_keeps_its_own_dropout(op) for op in look.calling(RECURRENT)):
        raise CannotCheck("cuDNN's recurrent dropout cannot be repeated")
    norms = [it for it in by_design.batch_statistics(look).items() if it[1] and it[0] in downstream]
    for index, statistics in norms:
        if invocation := recording.invocations.get(index):
            fixed = with_statistics(invocation.func, [statistics])
            recording.invocations[index] = replace(invocation, func=fixed)
    masks = by_design.masks(look)
    held = {op.index: recording.slot("op", op.index).get() for op in masks}
    if plan.padding is None and "future_leak" in plan.asked:
        plan.protect_only_full_rows([*held.values(), *(tensor for _, tensor in others)])
    for op in by_design.written_out_statistics(look):
        held[op.index] = recording.slot("op", op.index).get()

    def rerun(replaced: Mapping[int, torch.Tensor], hold_masks: bool) -> Recording:
        # To compute everything again also shows whether the kernels repeat themselves.
        again = dict(norms) if replaced else downstream - {data}
        try:
            return propagate(
                recording,
                held | dict(zip([data], replaced.values(), strict=False)),
                recompute=again,
            )
        except ValueUnavailableError as reason:
            raise CannotCheck(str(reason)) from None

    return LeakSearch(look, plan, rerun, bool(norms), makes_masks=False).results()


def _keeps_its_own_dropout(op: OpRecord) -> bool:
    drops = number(literal(op, "dropout")) != 0 and literal(op, "training") != "False"
    return drops and op.device.startswith("cuda")


def _if_certain(look: Inspection, result: RuleResult) -> RuleResult:
    for finding in result.findings:
        assert finding.op is not None
        op = look.ops[finding.op]
        moved, scale = (finding.numbers[name] for name in ("moved", "scale"))
        is_slight = moved < LEAST_SHARE * scale or op.func in _SCALES  # type: ignore[operator]
        if is_slight or (finding.code == "batch_leak" and not _is_mistake(look, op)):
            return RuleResult((), f"cells meet at {op.label}, which may be meant")
    return RuleResult(tuple(_in_step(look, it) for it in result.findings), result.not_checked)


def _is_mistake(look: Inspection, op: OpRecord) -> bool:
    in_attention = look.recording.module_of(op).type == "MultiheadAttention"
    return in_attention or op.func in _MIXES_ROWS_BY_MISTAKE


def _in_step(look: Inspection, finding: FindingRecord) -> FindingRecord:
    """The excerpt's last op is not one of the step's."""
    last = look.ops[-1]
    return replace(finding, op=last.parents[0]) if finding.op == last.index else finding
