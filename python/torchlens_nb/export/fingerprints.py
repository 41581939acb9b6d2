"""The matcher's surest key for each op, stored so that the viewer only has to test equality.

It is made from the snapshot's own records, so it gives away nothing more. Unlike `Side.lineage`,
it is the same in every process.
"""

from hashlib import blake2b

from torchlens_nb.analysis.matching.side import literals, stem
from torchlens_nb.records.schema import Document


def fingerprints_of(document: Document) -> list[str]:
    """For each op, a short hash of everything that was computed on the way to it."""
    names = [stem(param.address) if param.kind != "constant" else "" for param in document.params]
    found: list[str] = []
    for op in document.ops:
        tensors = (arg for arg in op.args if arg.is_tensor)
        operands = [names[arg.param or 0] if arg.op is None else found[arg.op] for arg in tensors]
        text = repr((op.func, op.result, op.name, literals(op), operands))
        found.append(blake2b(text.encode(), digest_size=6).hexdigest())
    return found
