"""Which recorded values lie in the same memory, worked out from the records alone."""

from collections.abc import Sequence
from typing import Literal

from torchlens_nb.records.schema import Arg, OpRecord

# The op or the parameter that first held a block of memory.
Root = tuple[Literal["op", "param"], int]


def memory_roots(ops: Sequence[OpRecord], stop_at: str = "") -> list[Root]:
    """For each op, the value that it is a view of or wrote into, or else the op itself.

    An op whose function is `stop_at` counts as having memory of its own.
    """
    roots: list[Root] = []
    for op in ops:
        shared = op.aliases if op.mutates is None else op.mutates
        if shared is None or op.func == stop_at:
            roots.append(("op", op.index))
        else:
            roots.append(root_of(op.args[shared], roots))
    return roots


def root_of(arg: Arg, roots: Sequence[Root]) -> Root:
    if arg.op is not None:
        return roots[arg.op]
    assert arg.param is not None
    return ("param", arg.param)
