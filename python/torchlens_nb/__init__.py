"""See inside any PyTorch model from a notebook cell.

Each public name is imported when first used, so that a training script which only traces never
loads the notebook stack.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torchlens_nb.records.version import __version__

if TYPE_CHECKING:
    from torchlens_nb import export, options, testing
    from torchlens_nb.analysis.findings.silencing import silence
    from torchlens_nb.api.capture import record, trace
    from torchlens_nb.api.check import check
    from torchlens_nb.api.collect import collect
    from torchlens_nb.api.compare import compare
    from torchlens_nb.api.explain import explain
    from torchlens_nb.api.explore import explore
    from torchlens_nb.api.load import load
    from torchlens_nb.api.profile import profile
    from torchlens_nb.api.sweep import sweep
    from torchlens_nb.api.watch import watch
    from torchlens_nb.bridge.torchlens import from_torchlens
    from torchlens_nb.capture.actions import add, mean_ablate, replace_with, scale, zero_ablate
    from torchlens_nb.capture.interventions import when
    from torchlens_nb.extension import load_ipython_extension, unload_ipython_extension
    from torchlens_nb.handles.assessments import Health, Summary, Verification
    from torchlens_nb.handles.finding import Finding, Findings
    from torchlens_nb.handles.module import Module
    from torchlens_nb.handles.op import Layer, Op
    from torchlens_nb.handles.param import Param
    from torchlens_nb.handles.run import Run, TrainingFault
    from torchlens_nb.handles.sweep import Sweep
    from torchlens_nb.handles.trace import Trace
    from torchlens_nb.records.errors import (
        FileFormatError,
        KeyLookupError,
        SpillError,
        TorchLensError,
        TorchLensWarning,
        TorchVersionError,
        UsageError,
        ValueUnavailableError,
    )
    from torchlens_nb.records.selectors import (
        Selector,
        func,
        in_module,
        label,
        module,
        module_input,
        where,
    )

_HOMES = {
    "analysis.findings.silencing": "silence",
    "api.capture": "record trace",
    "api.check": "check",
    "api.collect": "collect",
    "api.compare": "compare",
    "api.explain": "explain",
    "api.explore": "explore",
    "api.load": "load",
    "api.profile": "profile",
    "api.sweep": "sweep",
    "api.watch": "watch",
    "bridge.torchlens": "from_torchlens",
    "capture.actions": "add mean_ablate replace_with scale zero_ablate",
    "capture.interventions": "when",
    "extension": "load_ipython_extension unload_ipython_extension",
    "handles.finding": "Finding Findings",
    "handles.assessments": "Health Summary Verification",
    "handles.module": "Module",
    "handles.op": "Layer Op",
    "handles.param": "Param",
    "handles.sweep": "Sweep",
    "handles.run": "Run TrainingFault",
    "handles.trace": "Trace",
    "records.errors": "FileFormatError KeyLookupError SpillError TorchLensError TorchLensWarning "
    "TorchVersionError UsageError ValueUnavailableError",
    "records.selectors": "Selector func in_module label module module_input where",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}

__all__ = [
    "FileFormatError",
    "Finding",
    "Findings",
    "Health",
    "KeyLookupError",
    "Layer",
    "Module",
    "Op",
    "Param",
    "Run",
    "Selector",
    "SpillError",
    "Summary",
    "Sweep",
    "TorchLensError",
    "TorchLensWarning",
    "TorchVersionError",
    "Trace",
    "TrainingFault",
    "UsageError",
    "ValueUnavailableError",
    "Verification",
    "__version__",
    "add",
    "check",
    "collect",
    "compare",
    "explain",
    "explore",
    "export",
    "from_torchlens",
    "func",
    "in_module",
    "label",
    "load",
    "load_ipython_extension",
    "mean_ablate",
    "module",
    "module_input",
    "options",
    "profile",
    "record",
    "replace_with",
    "scale",
    "silence",
    "sweep",
    "testing",
    "trace",
    "unload_ipython_extension",
    "watch",
    "when",
    "where",
    "zero_ablate",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in ("bridge", "export", "options", "testing"):
        return import_module(f"{__name__}.{name}")
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
