"""The matcher's surest keys, stored in a snapshot so that the viewer only has to test equality.

They are made from the snapshot's own records, so they give away nothing more. Unlike the matcher's
hashes they are the same in every process.
"""

from hashlib import blake2b

from msgspec import Struct

from torchlens_nb.analysis.compare.side import Side, literals, stem
from torchlens_nb.records.recording import Recording


class Fingerprints(Struct):
    """Short hashes that are equal, in two snapshots, for records that do the same thing."""

    # Of each op, with everything that was computed on the way to it.
    ops: list[str]
    # Of each module call: its name without positions, its class, its ops and its weights' shapes.
    calls: list[str]


def fingerprints_of(recording: Recording) -> Fingerprints:
    side = Side(recording)
    names = [stem(param.address) if param.kind != "constant" else "" for param in side.params]
    ops: list[str] = []
    alone: list[str] = []
    for op in side.ops:
        tensors = [arg for arg in op.args if arg.is_tensor]
        operands = [names[arg.param or 0] if arg.op is None else ops[arg.op] for arg in tensors]
        shapes = [side.params[arg.param].shape for arg in tensors if arg.param is not None]
        ops.append(_digest(op.func, op.result, op.name, literals(op), operands))
        alone.append(_digest(op.func, literals(op), shapes))
    calls = [
        _digest(stem(side.name(index)), side.module(index).type, alone[call.start : call.stop])
        for index, call in enumerate(side.calls)
    ]
    return Fingerprints(ops, calls)


def _digest(*parts: object) -> str:
    return blake2b(repr(parts).encode(), digest_size=6).hexdigest()
