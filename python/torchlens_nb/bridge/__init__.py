"""Adapters for treescope and TorchLens."""

from importlib import import_module
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    # So that `tl.bridge.treescope` works, yet treescope is imported only when it is asked for.
    if name in ("treescope", "torchlens"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
