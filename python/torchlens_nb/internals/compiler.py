"""What Dynamo knows of the code that it has compiled. Nothing here is the first to import it."""

import sys
from types import CodeType

from torchlens_nb.internals.torch_private import COMPILER


def guard_failures() -> dict[CodeType, list[str]]:
    """By function: at each recompilation, why each of its earlier versions could not be used."""
    return getattr(sys.modules.get(COMPILER), "guard_failures", {})


def recompile_limit() -> int:
    """How many versions of one function torch compiles before it runs the function eagerly."""
    return int(sys.modules[COMPILER].config.cache_size_limit)
