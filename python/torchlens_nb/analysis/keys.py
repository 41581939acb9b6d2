"""What `log[key]` means: indices, labels, module addresses and parameter addresses.

A full label always wins. Every other reading of a key is collected, so that a key with two
meanings can be refused with both named, whatever the model's author called the modules.
"""

import bisect
import difflib
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, SupportsIndex

from torchlens_nb.errors import KeyLookupError
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import ModuleRecord, ParamRecord

# difflib takes about a second for 100,000 candidates, so it only sees alphabetical neighbours.
MAX_COMPARED = 3000


class IndexLookupError(KeyLookupError, IndexError):
    """An index lies outside the trace."""


class KeyTarget(NamedTuple):
    """A record: one op, the passes of a layer, or a position in `document.params`."""

    kind: Literal["op", "layer", "param"]
    indices: tuple[int, ...]
    label: str


@dataclass(frozen=True)
class Addresses:
    """Positions in the document by address, aliases included."""

    modules: dict[str, int]
    params: dict[str, int]


def addresses_of(recording: Recording) -> Addresses:
    return recording.memo(_index_addresses)


def layers_of(recording: Recording) -> dict[str, tuple[int, ...]]:
    """The passes of every layer by its label, in order of first execution."""
    return recording.memo(_index_layers)


def resolve(recording: Recording, key: str | SupportsIndex) -> KeyTarget:
    if not isinstance(key, str):
        return _op(recording, _position(recording, key))
    meanings = meanings_of(recording, key)
    if not meanings:
        raise KeyLookupError(_explain_miss(recording, key))
    if len(meanings) > 1:
        raise KeyLookupError(f"{key!r} is ambiguous: it names {' and '.join(meanings.values())}")
    return next(iter(meanings))


def meanings_of(recording: Recording, key: str) -> dict[KeyTarget, str]:
    """The different records that a key could name, with words that tell them apart."""
    if key in recording.by_label:
        return {_op(recording, recording.by_label[key]): key}
    layer, number = _split_pass(key)
    if target := _pass_of(recording, layers_of(recording).get(layer, ()), layer, number):
        return {target: key}
    return dict({found[:2]: (found, text) for found, text in _read(recording, key)}.values())


def is_key(recording: Recording, key: str | SupportsIndex) -> bool:
    if isinstance(key, str):
        return bool(meanings_of(recording, key))
    return -len(recording.document.ops) <= operator.index(key) < len(recording.document.ops)


def all_keys(recording: Recording) -> list[str]:
    """The keys offered for tab completion."""
    addresses = addresses_of(recording)
    calls = recording.document.calls
    modules = [
        address
        for address, module in addresses.modules.items()
        if address and any(calls[call].outputs for call in recording.calls_of[module])
    ]
    numbered = [recording.call_key(index) for index, call in enumerate(calls) if call.outputs]
    keys = [*layers_of(recording), *recording.by_label, *modules, *numbered, *addresses.params]
    return [key for key in dict.fromkeys(keys) if key]


def no_such(what: str, key: object, candidates: list[str]) -> str:
    """The message for a miss, with the nearest keys."""
    text = str(key)[:200]
    ordered = sorted(candidates)
    start = max(
        0, min(bisect.bisect(ordered, text) - MAX_COMPARED // 2, len(ordered) - MAX_COMPARED)
    )
    likely = ordered[start : start + MAX_COMPARED]
    # A part of a key, such as the end of a long address, is a likelier slip than a typo.
    containing = sorted((key for key in candidates if text in key), key=len)[:4]
    similar = difflib.get_close_matches(text, likely, n=4, cutoff=0.5)
    nearest = list(dict.fromkeys(containing + similar))[:4] or candidates[:4]
    hint = f"; nearest: {', '.join(map(repr, nearest))}" if nearest else ""
    return f"no {what} is named {text!r}{hint}"


def _read(recording: Recording, key: str) -> Iterator[tuple[KeyTarget, str]]:
    """Each meaning of a key that is not a full label, with words that tell it from the others."""
    addresses = addresses_of(recording)
    name, number = _split_pass(key)
    for layer in recording.memo(_index_short_labels).get(name, ()):
        if target := _pass_of(recording, layers_of(recording)[layer], layer, number):
            yield target, f"the op {target.label!r}"
    # A ModuleDict key may itself end in ":2".
    for address, call in dict.fromkeys([(key, None), (name, number)]):
        if address in addresses.modules and (target := _output_of(recording, address, call)):
            first = recording.document.ops[target.indices[0]].label
            yield target, f"the module {address!r} (its output is {first!r})"
    if key in addresses.params:
        index = addresses.params[key]
        record = recording.document.params[index]
        table = "params" if record.kind == "parameter" else "buffers"
        yield KeyTarget("param", (index,), key), f"the {record.kind} log.{table}[{key!r}]"


def _output_of(recording: Recording, address: str, number: int | None) -> KeyTarget | None:
    positions = recording.calls_of[addresses_of(recording).modules[address]]
    calls = [recording.document.calls[position] for position in positions]
    outputs = [call.outputs[0] for call in calls if call.outputs and number in (None, call.number)]
    return _pass_of(recording, tuple(outputs), address, None)


def _pass_of(
    recording: Recording, passes: tuple[int, ...], label: str, number: int | None
) -> KeyTarget | None:
    if number is not None:
        return _op(recording, passes[number - 1]) if 1 <= number <= len(passes) else None
    if len(passes) > 1:
        return KeyTarget("layer", passes, label)
    return _op(recording, passes[0]) if passes else None


def _explain_miss(recording: Recording, key: str) -> str:
    name, number = _split_pass(key)
    module = addresses_of(recording).modules.get(name)
    if module is not None:
        count = len(recording.calls_of[module])
        if not count:
            return f"the module {name!r} was never called; see log.modules[{name!r}]"
        if number is None or 1 <= number <= count:
            return f"the module {key!r} returned no tensor; see log.modules[{name!r}]"
        return f"there is no {key!r}: the calls of {name!r} are numbered 1 to {count}"
    if passes := layers_of(recording).get(name):
        return f"there is no {key!r}: the passes of {name!r} are numbered 1 to {len(passes)}"
    return no_such("op, module or parameter", key, all_keys(recording))


def _position(recording: Recording, key: SupportsIndex) -> int:
    try:
        index = operator.index(key)
    except TypeError:
        raise KeyLookupError(
            f"a key is an index, a label or an address, not a {type(key).__name__}; "
            "log.ops takes a slice and log.find a selector"
        ) from None
    count = len(recording.document.ops)
    if not -count <= index < count:
        raise IndexLookupError(f"there is no op {index}: the trace has {count:,} ops")
    return index % count


def _split_pass(key: str) -> tuple[str, int | None]:
    name, colon, number = key.rpartition(":")
    return (name, int(number)) if colon and number.isdecimal() and len(number) < 12 else (key, None)


def _op(recording: Recording, index: int) -> KeyTarget:
    return KeyTarget("op", (index,), recording.document.ops[index].label)


def _index_addresses(recording: Recording) -> Addresses:
    def positions(records: Sequence[ModuleRecord | ParamRecord]) -> dict[str, int]:
        return {name: i for i, each in enumerate(records) for name in (each.address, *each.aliases)}

    return Addresses(positions(recording.document.modules), positions(recording.document.params))


def _index_layers(recording: Recording) -> dict[str, tuple[int, ...]]:
    layers: dict[str, list[int]] = {}
    for op in recording.document.ops:
        layers.setdefault(op.layer, []).append(op.index)
    return {label: tuple(passes) for label, passes in layers.items()}


def _index_short_labels(recording: Recording) -> dict[str, list[str]]:
    short: dict[str, list[str]] = {}
    for label, passes in layers_of(recording).items():
        if recording.document.ops[passes[0]].kind not in ("input", "output"):
            short.setdefault(label.rpartition("_")[0], []).append(label)
    return short
