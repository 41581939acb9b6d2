"""The rule `unregistered`: trainable weights ran that `parameters()` does not list.

No optimizer trains them, and no checkpoint holds them.
"""

from collections.abc import Iterator
from math import prod

from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.wording import counted
from torchlens_nb.rules.inspection import (
    Inspection,
)
from torchlens_nb.rules.registry import define

RULE = define(
    "unregistered",
    "trace",
    "Layers ran that the model does not own",
    "make them in __init__, and keep them in an nn.ModuleList, nn.ModuleDict or nn.ParameterList "
    "in place of a plain list or dict",
    order=10,
)


@RULE.implement
def unregistered(look: Inspection) -> Iterator[FindingRecord]:
    params = look.usage.unregistered
    if params:
        calls = (
            look.document.calls[call]
            for module, calls in zip(look.document.modules, look.recording.calls_of, strict=True)
            if not set(params).isdisjoint(module.params)
            for call in calls[:1]
        )
        read = {op for index in params for op in look.recording.users_of[index][:1]}
        users = sorted(read or {call.start for call in calls if call.start < call.stop})
        weights = sum(prod(look.params[index].shape) for index in params)
        yield look.finding(
            RULE,
            ops=[look.ops[index] for index in users],
            params=params,
            evidence=f"parameters(), state_dict() and to() miss "
            f"{counted(weights, 'trainable weight')}, in {look.owners(params)}",
            weights=weights,
        )
