"""Files that work without a kernel: the report, the snapshot and the saved trace.

This package is also `tl.export`. Its three functions take handles, so they live in the API layer
and are looked up there on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchlens_nb.api.export import html, snapshot, svg

__all__ = ["html", "snapshot", "svg"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("torchlens_nb.api.export"), name)


def __dir__() -> list[str]:
    return __all__
