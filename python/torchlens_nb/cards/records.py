"""The cards of single records: an op, a layer, a parameter, a module. Each has ten rows at most."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import replace
from math import prod

from torchlens_nb.analysis.health import verdict_of
from torchlens_nb.analysis.summary import ops_inside, params_inside
from torchlens_nb.arrays.stats import cheap_stats
from torchlens_nb.arrays.thumbnail import thumbnail
from torchlens_nb.cards.blocks import Line, Picture, Rows, Sheet, Span, Text, Tone, clip, joined
from torchlens_nb.cards.expressions import Keys, listed
from torchlens_nb.cards.numbers import byte_size, counted, flop_count, shown, tensor_type
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Arg, Gradient, OpRecord
from torchlens_nb.records.values import WHY_MISSING, Slot

ARGS_SHOWN = 8
PASSES_SHOWN = 3
# A longer module address is not repeated before each of the module's own parameters.
LONG_ADDRESS = 32


def op_sheet(keys: Keys, index: int) -> Sheet:
    recording = keys.recording
    op = recording.document.ops[index]
    tensor = [op.device, "" if op.layout == "strided" else op.layout, byte_size(op.nbytes)]
    tensor += [flop_count(op.flops) if op.flops else "", _shard(op.placements)]
    has_result = op.kind != "failed"
    rows = {
        "health": _health(recording, op),
        "key": joined([keys.op(index), keys.note]),
        "call": call_of(recording, op),
        "tensor": joined(tensor) if has_result else "",
        "stats": _stats(recording.slot("op", index)),
        "gradient": _gradient(recording, op.grad) if op.requires_grad or op.grad else "",
        "module": _module(keys, op),
        "source": source_of(op),
        "parents": keys.ops(op.parents),
        "children": keys.ops(recording.children[index]),
    }
    kind = f": {tensor_type(op.dtype, op.shape)}" if has_result else ""
    return _sheet(f"Op {op.label}{kind}", rows, _tone(recording, [index]))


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
    at_fault = cause is not None and cause.param == index
    tensor = [param.device, counted(prod(param.shape), "value"), byte_size(param.nbytes)]
    tensor += ["trainable" if param.requires_grad else "not trained", _shard(param.placements)]
    rows: dict[str, Text] = {
        "health": Span(f"{list(cause.index)} was {cause.value} during capture", "bad")
        if cause and at_fault
        else "",
        "changed": Span("changed since capture; .value is live", "warn") if slot.changed else "",
        "key": joined([keys.param(index), keys.note]),
        "tensor": joined(tensor),
        "stats": _stats(slot),
        "gradient": _gradient(recording, param.grad) if param.requires_grad else "",
        "tied to": clip(", ".join(param.aliases), 300),
        "used by": keys.ops(recording.users_of[index]),
    }
    kind = "Param" if param.kind == "parameter" else param.kind.capitalize()
    heading = f"{kind} {param.address}: {tensor_type(param.dtype, param.shape)}"
    return _sheet(heading, rows, "bad" if at_fault else "plain")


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
    uncounted = sum(op.flops is None and op.kind in ("op", "opaque") for op in ops)
    work = [
        counted(len(calls), "call"),
        counted(len(ops), "op"),
        flop_count(sum(op.flops or 0 for op in ops)),
        f"{counted(uncounted, 'op')} with no FLOP formula" if uncounted else "",
        "train mode" if module.training else "eval mode",
    ]
    weights = sum(prod(document.params[param].shape) for param in params)
    rows: dict[str, Text] = {
        "health": [Span("harmful NaN or infinity in ", "bad"), keys.ops(bad, 3)] if bad else "",
        "key": joined([keys.module(index) if index or keys.root else "(root)", keys.note]),
        "also at": clip(", ".join(module.aliases), 300),
        "work": joined(work),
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
    counts = {"NaN": found.nan, "+inf": found.posinf, "-inf": found.neginf}
    cells = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    if op.index in verdict.quiet:
        return Span(f"{cells}: {verdict.quiet[op.index]}", "muted")
    origin = found.origins[0] if found.origins else op.index
    began = (
        "here"
        if op.index in (origin, *found.origins)
        else f"at {recording.document.ops[origin].label}"
    )
    return Span(clip(f"{cells}, first at {list(found.first)}; began {began}", 300), "bad")


def call_of(recording: Recording, op: OpRecord) -> Text:
    """The call as it could have been written, with remarks on what kind of call it was."""
    module = recording.module_of(op).address

    def written(arg: Arg) -> str:
        text = arg.text or ""
        if arg.param is not None:
            changed = " (changed since)" if recording.slot("param", arg.param).changed else ""
            address = recording.document.params[arg.param].address
            if len(module) > LONG_ADDRESS and address.startswith(f"{module}."):
                address = f"…{address.removeprefix(module)}"
            text = clip(address, 80) + changed
        elif arg.op is not None:
            text = recording.document.ops[arg.op].label
        return clip(text if arg.name[:1].isdigit() else f"{arg.name}={text}", 100)

    if op.kind in ("input", "output"):
        return joined(
            [f"the model's {op.kind}", Span(clip(op.name, 100), "mono") if op.name else ""], " "
        )
    args = ", ".join(map(written, op.args[:ARGS_SHOWN]))
    remarks = [
        f"arguments {shown(ARGS_SHOWN, len(op.args))}" if len(op.args) > ARGS_SHOWN else "",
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


def _stats(slot: Slot) -> Text:
    if missing := slot.missing:
        return Span(f"no value: {WHY_MISSING[missing]}", "muted")
    stats = cheap_stats(slot)
    return (
        Span("values not computed; .stats() computes them", "muted")
        if stats is None
        else str(stats)
    )


def _gradient(recording: Recording, gradient: Gradient | None) -> Text:
    if gradient is None:
        return Span("none reached it", "muted") if recording.document.backward else ""
    spoiled = f"{gradient.nonfinite:,} non-finite" if gradient.nonfinite else ""
    began = "its derivative made the first non-finite gradient" if gradient.began_here else ""
    norm = "" if gradient.norm is None else f"norm {gradient.norm:.4g}"
    return joined([norm, *(Span(text, "bad") for text in (spoiled, began) if text)])


def _shard(placements: str) -> str:
    return f"local shard of {clip(placements, 100)}" if placements else ""
