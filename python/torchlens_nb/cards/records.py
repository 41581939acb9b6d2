"""The cards of single records: an op, a layer, a parameter, a module. Each has ten rows at most."""

from base64 import b64encode
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod

from torchlens_nb.analysis.health import verdict_of
from torchlens_nb.analysis.summary import ops_inside, params_inside, total_inside
from torchlens_nb.arrays.stats import cheap_stats
from torchlens_nb.arrays.thumbnail import thumbnail
from torchlens_nb.cards.blocks import Line, Picture, Rows, Sheet, Span, Text, Tone, clip, joined
from torchlens_nb.cards.expressions import Keys, listed
from torchlens_nb.cards.numbers import amount, byte_size, flop_count, tensor_type
from torchlens_nb.cards.proof import when_changed
from torchlens_nb.records.counts import nonfinite_text
from torchlens_nb.records.metrics import FLOPS, Metric, metrics_of
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Arg, Gradient, OpRecord, ParamRecord
from torchlens_nb.records.values import WHY_MISSING, Slot
from torchlens_nb.records.wording import counted, shown

MAX_ROWS = 10
ARGS_SHOWN = 8
OPERANDS_SHOWN = 4
PASSES_SHOWN = 3
# A longer module address is not repeated before each of the module's own parameters.
LONG_ADDRESS = 32


def op_sheet(keys: Keys, index: int) -> Sheet:
    recording = keys.recording
    op = recording.document.ops[index]
    what = {
        "health": _health(recording, op),
        "key": joined([keys.op(index), keys.note]),
        "call": call_of(recording, op),
    }
    where = {"module": _module(keys, op), "source": source_of(op)}
    if op.kind == "failed":
        operands = dict(operand_rows(keys, op, OPERANDS_SHOWN))
        return _sheet(f"Op {op.label}: failed", what | operands | where, "bad")
    tensor = [op.device, "" if op.layout == "strided" else op.layout, byte_size(op.nbytes)]
    tensor += [flop_count(op.flops) if op.flops else "", _shard(recording, op.placements)]
    params = list(dict.fromkeys(arg.param for arg in op.args if arg.param is not None))
    rows = {
        **what,
        "tensor": joined(tensor),
        "cost": _costs(recording, lambda metric: metric.of(op)),
        "stats": _stats(recording.slot("op", index)),
        "gradient": _gradient(recording, op.grad) if op.requires_grad or op.grad else "",
        **where,
        "reads": listed(params, keys.param, 4) if params else "",
        "parents": keys.ops(op.parents),
        "children": keys.ops(recording.children[index]),
    }
    if sum(map(bool, rows.values())) > MAX_ROWS:
        # The call names them too.
        del rows["reads"]
    heading = f"Op {op.label}: {tensor_type(op.dtype, op.shape)}"
    return _sheet(heading, rows, _tone(recording, [index]))


def operand_rows(keys: Keys, op: OpRecord, limit: int) -> list[tuple[str, Text]]:
    """The tensors that a call was given. Of too many, those that differ from the others."""
    document = keys.recording.document
    operands: list[tuple[str, str, Span]] = []
    for arg in op.args:
        record: OpRecord | ParamRecord
        if arg.param is not None:
            key, record = keys.param(arg.param), document.params[arg.param]
        elif arg.op is not None:
            key, record = keys.op(arg.op), document.ops[arg.op]
        else:
            continue
        kind = f"{tensor_type(record.dtype, record.shape)} on {record.device} {record.placements}"
        operands.append((f"operand {clip(arg.name, 40)}", clip(kind.strip(), 160), key))
    rows: list[tuple[str, Text]] = [
        (name, joined([kind, key]))
        for name, kind, key in map(operands.__getitem__, varied([o[1] for o in operands], limit))
    ]
    if len(rows) < len(operands):
        rows.append(("operands", Span(shown(len(rows), len(operands)), "muted")))
    return rows


def varied(kinds: Sequence[str], limit: int) -> list[int]:
    """Up to `limit` positions, in order, with the first of each kind chosen before any other."""
    firsts = sorted(dict(zip(reversed(kinds), reversed(range(len(kinds))), strict=True)).values())
    return sorted(list(dict.fromkeys([*firsts, *range(min(limit, len(kinds)))]))[:limit])


def layer_sheet(keys: Keys, label: str, key: Span, indices: Sequence[int]) -> Sheet:
    recording = keys.recording
    ops = recording.document.ops
    first = ops[indices[0]]
    harmful = verdict_of(recording).harmful
    bad = [index for index in indices if index in harmful]
    rows: dict[str, Text] = {
        "health": [Span("harmful NaN or infinity in ", "bad"), keys.ops(bad, 3)] if bad else "",
        "key": joined([key, keys.note]),
        "module": _module(keys, first),
        "source": source_of(first),
    }
    for number, index in enumerate(indices[:PASSES_SHOWN], 1):
        kind = clip(tensor_type(ops[index].dtype, ops[index].shape), 100)
        rows[f"pass {number}"] = joined([keys.op(index), kind, _stats(recording.slot("op", index))])
    if len(indices) > PASSES_SHOWN:
        rows["passes"] = f"{shown(PASSES_SHOWN, len(indices))}; .ops has them all"
    heading = f"Layer {label}: {counted(len(indices), 'pass', 'passes')}"
    return _sheet(heading, rows, _tone(recording, indices))


def param_sheet(keys: Keys, index: int) -> Sheet:
    recording = keys.recording
    param = recording.document.params[index]
    slot = recording.slot("param", index)
    cause = verdict_of(recording).cause
    bad = cause if cause and cause.param == index else param.fault
    changed = f"{when_changed(recording, [index])}; .value is live"
    if index in recording.initial_params and not recording.initial_params[index].missing:
        changed += ", and .initial_value is what the run read"
    tensor = [param.device, counted(prod(param.shape), "value"), byte_size(param.nbytes)]
    tensor += ["trainable" if param.requires_grad else "not trained"]
    tensor += [_shard(recording, param.placements)]
    rows: dict[str, Text] = {
        "health": Span(f"{list(bad.index)} was {bad.value} during capture", "bad") if bad else "",
        "changed": Span(changed, "warn") if slot.changed else "",
        "key": joined([keys.param(index), keys.note]),
        "tensor": joined(tensor),
        "stats": _stats(slot),
        "gradient": _gradient(recording, param.grad) if param.requires_grad else "",
        "tied to": clip(", ".join(param.aliases), 300),
        "used by": keys.ops(recording.users_of[index]),
    }
    kind = "Param" if param.kind == "parameter" else param.kind.capitalize()
    heading = f"{kind} {param.address}: {tensor_type(param.dtype, param.shape)}"
    return _sheet(heading, rows, "bad" if bad else "plain")


def module_sheet(keys: Keys, index: int) -> Sheet:
    recording = keys.recording
    document = recording.document
    module = document.modules[index]
    calls = [document.calls[call] for call in recording.calls_of[index]]
    inside = ops_inside(recording, index)
    params = params_inside(recording, index)
    harmful = verdict_of(recording).harmful
    bad = [op for op in inside if op in harmful]
    ops = [document.ops[op] for op in inside]
    uncounted = sum(FLOPS.of(op) is None for op in ops)
    work = [
        counted(len(calls), "call"),
        counted(len(ops), "op"),
        flop_count(FLOPS.total(ops, calls) or 0),
        f"{counted(uncounted, 'op')} with no FLOP formula" if uncounted else "",
        "train mode" if module.training else "eval mode",
    ]
    weights = sum(prod(document.params[param].shape) for param in params)
    rows: dict[str, Text] = {
        "health": [Span("harmful NaN or infinity in ", "bad"), keys.ops(bad, 3)] if bad else "",
        "key": joined([keys.module(index) if index or keys.root else "(root)", keys.note]),
        "also at": clip(", ".join(module.aliases), 300),
        "work": joined(work),
        "cost": _costs(recording, lambda metric: total_inside(recording, index, metric)),
        "outputs": keys.ops([output for call in calls for output in call.outputs]),
        "ops": keys.ops(inside, 8),
        "parameters": [f"{weights:,} in ", listed(params, keys.param, 6)] if params else "",
    }
    heading = f"Module {module.address or '(root)'}: {module.type}"
    return _sheet(heading, rows, _tone(recording, bad))


def with_picture(sheet: Sheet, slot: Slot) -> Sheet:
    """The sheet with a thumbnail of the whole value below it."""
    if slot.missing:
        return replace(sheet, blocks=[*sheet.blocks, Line(Span("no value to draw", "muted"))])
    drawn = thumbnail(slot.get())
    picture = Picture(f"data:image/png;base64,{b64encode(drawn.png).decode()}", drawn.caption)
    return replace(sheet, blocks=[*sheet.blocks, picture])


def source_of(op: OpRecord) -> Text:
    if op.source is None:
        return ""
    place = clip(op.source.brief, 100)
    return joined([place, Span(clip(op.source.text, 160), "mono") if op.source.text else ""])


def _sheet(heading: str, rows: dict[str, Text], tone: Tone) -> Sheet:
    return Sheet(heading, [Rows([(name, text) for name, text in rows.items() if text])], tone)


def _tone(recording: Recording, indices: Sequence[int]) -> Tone:
    failure = recording.document.failure
    failed = failure is not None and failure.op in indices
    return "bad" if failed or not verdict_of(recording).harmful.isdisjoint(indices) else "plain"


def _health(recording: Recording, op: OpRecord) -> Text:
    """What capture found, which stays known when the value was not kept."""
    verdict = verdict_of(recording)
    if (failure := recording.document.failure) and failure.op == op.index:
        return Span(clip(f"{failure.type}: {failure.message}", 300), "bad")
    if not (found := op.nonfinite):
        return Span("not checked for NaN or infinity", "warn") if op.check == "unchecked" else ""
    cells = nonfinite_text(found)
    if op.index in verdict.quiet:
        return Span(f"{cells}: {verdict.quiet[op.index]}", "muted")
    origin = found.origins[0] if found.origins else op.index
    began = (
        "here"
        if op.index in (origin, *found.origins)
        else f"at {recording.document.ops[origin].label}"
    )
    first = f", first at {list(found.first)}" if found.first else ""
    return Span(clip(f"{cells}{first}; began {began}", 300), "bad")


def call_of(recording: Recording, op: OpRecord) -> Text:
    """The call as it could have been written, with remarks on what kind of call it was."""
    module = recording.module_of(op).address

    def written(arg: Arg) -> str:
        text = arg.text or ""
        if arg.param is not None:
            changed = " (changed since)" if recording.slot("param", arg.param).changed else ""
            address = recording.document.params[arg.param].address
            if len(module) > LONG_ADDRESS and address.startswith(f"{module}."):
                address = f"…{address.removeprefix(module.rpartition('.')[0] + '.')}"
            text = clip(address, 80) + changed
        elif arg.op is not None:
            text = recording.document.ops[arg.op].label
        return clip(text if arg.name[:1].isdigit() else f"{arg.name}={text}", 100)

    if op.kind in ("input", "output"):
        return joined(
            [f"the model's {op.kind}", Span(clip(op.name, 100), "mono") if op.name else ""], " "
        )
    # Torch's Python wrappers pass on private keywords that the caller never wrote.
    given = [arg for arg in op.args if arg.is_tensor or not arg.name.startswith("_")]
    args = ", ".join(map(written, given[:ARGS_SHOWN]))
    remarks = [
        f"arguments {shown(ARGS_SHOWN, len(given))}" if len(given) > ARGS_SHOWN else "",
        clip(op.name, 100) if op.kind == "op" else "",
        "collective" if op.collective else "",
        "in place" if op.mutates is not None else "",
        f"result {op.result + 1} of its call" if op.result else "",
        f"inside {clip(op.autograd_function, 80)}" if op.autograd_function else "",
        Span(f"opaque: {clip(op.name, 100)}", "warn") if op.kind == "opaque" else "",
        Span(f"intervention: {clip(op.intervention, 100)}", "warn") if op.intervention else "",
    ]
    return joined([Span(f"{clip(op.func, 80)}({args})", "mono"), *remarks])


def _module(keys: Keys, op: OpRecord) -> Text:
    index = keys.recording.document.calls[op.call].module
    kind = clip(keys.recording.document.modules[index].type, 80)
    return joined([keys.module(index) if index else "(root)", kind])


def _costs(recording: Recording, value_of: Callable[[Metric], float | None]) -> Text:
    measured = [metric for metric in metrics_of(recording.document) if metric.needs == "profile"]
    known = [(metric, value) for metric in measured if (value := value_of(metric)) is not None]
    return joined(f"{metric.heading} {amount(metric, value)}" for metric, value in known)


def _stats(slot: Slot) -> Text:
    if missing := slot.missing:
        return Span(f"no value: {WHY_MISSING[missing]}", "muted")
    if slot.tensor is not None and slot.tensor.is_meta:
        return Span("no value: it is on the meta device", "muted")
    if (stats := cheap_stats(slot)) is None:
        return Span("values not computed; .stats() computes them", "muted")
    if stats.count == stats.ordinary == 1 and not stats.complex:
        return f"value {stats.min:{'' if isinstance(stats.min, int) else '.6g'}}"
    return str(stats)


def _gradient(recording: Recording, gradient: Gradient | None) -> Text:
    if gradient is None:
        return Span("none reached it", "muted") if recording.document.backward else ""
    spoiled = f"{gradient.nonfinite:,} non-finite" if gradient.nonfinite else ""
    began = "its derivative made the first non-finite gradient" if gradient.began_here else ""
    norm = "" if gradient.norm is None else f"norm {gradient.norm:.4g}"
    return joined([norm, *(Span(text, "bad") for text in (spoiled, began) if text)])


def _shard(recording: Recording, placements: str) -> str:
    rank = recording.document.conditions.rank
    whose = "local part" if rank is None else f"rank {rank}'s part"
    return f"{whose} of {clip(placements, 100)}" if placements else ""
