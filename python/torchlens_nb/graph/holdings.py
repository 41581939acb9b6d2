"""The parameters that each module holds, as the card counts them: read by the run or not."""

from bisect import bisect_left

from torchlens_nb.graph.columns import columns_of
from torchlens_nb.records.recording import Recording


def held_params(recording: Recording, module: int) -> int:
    """The weights of a module and of those below it, tied ones once."""
    sizes, modules = columns_of(recording).sizes, recording.document.modules
    if module == 0:
        return int(sizes.sum())
    addresses, address = recording.memo(_sorted_addresses), modules[module].address
    # "/" follows "." among the characters, so the addresses below this one lie between the two.
    start, stop = (bisect_left(addresses, (address + end, 0)) for end in "./")
    inside = [module, *(index for _, index in addresses[start:stop])]
    return int(sizes[list({param for index in inside for param in modules[index].params})].sum())


def _sorted_addresses(recording: Recording) -> list[tuple[str, int]]:
    modules = enumerate(recording.document.modules)
    return sorted(
        (address, index)
        for index, module in modules
        if module.params
        for address in (module.address, *module.aliases)
    )
