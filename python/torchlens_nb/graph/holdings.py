"""The parameters that each module holds, as the card counts them: read by the run or not."""

from collections import defaultdict
from math import prod

from torchlens_nb.records.recording import Recording


def held_params(recording: Recording, module: int) -> int:
    """The weights of a module and of those below it, tied ones once."""
    document = recording.document
    if module == 0:
        params = document.params
    else:
        below = recording.memo(_by_holder).get(document.modules[module].address, ())
        params = [document.params[index] for index in below]
    return sum(prod(param.shape) for param in params if param.kind == "parameter")


def _by_holder(recording: Recording) -> dict[str, set[int]]:
    held: dict[str, set[int]] = defaultdict(set)
    for module in recording.document.modules:
        for address in (module.address, *module.aliases) if module.params else ():
            while address:
                held[address].update(module.params)
                address = address.rpartition(".")[0]
    return held
