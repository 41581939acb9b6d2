"""See inside any PyTorch model from a notebook cell.

Each public name is imported when first used, so that a training script which only traces never
loads the notebook stack.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torchlens_nb.records.version import __version__

if TYPE_CHECKING:
    from torchlens_nb import export, options, testing
    from torchlens_nb.api.explore import explore
    from torchlens_nb.bridge.torchlens import from_torchlens
    from torchlens_nb.capture.actions import add, mean_ablate, replace_with, scale, zero_ablate
    from torchlens_nb.capture.interventions import when
    from torchlens_nb.errors import (
        FileFormatError,
        KeyLookupError,
        SpillError,
        TorchLensError,
        TorchLensWarning,
        TorchVersionError,
        UsageError,
        ValueUnavailableError,
    )
    from torchlens_nb.extension import load_ipython_extension, unload_ipython_extension
    from torchlens_nb.questions.check.call import check
    from torchlens_nb.questions.compare.call import compare
    from torchlens_nb.questions.compare.result import Comparison
    from torchlens_nb.questions.explain.call import explain
    from torchlens_nb.questions.load import load
    from torchlens_nb.questions.profile.call import profile
    from torchlens_nb.questions.sweep.call import sweep
    from torchlens_nb.questions.sweep.collect import collect
    from torchlens_nb.questions.sweep.result import Sweep
    from torchlens_nb.questions.watch.call import watch
    from torchlens_nb.questions.watch.result import Run, TrainingFault
    from torchlens_nb.records.selectors import (
        Selector,
        func,
        in_module,
        label,
        module,
        module_input,
        where,
    )
    from torchlens_nb.results.assessments import Health, Summary, Verification
    from torchlens_nb.results.finding import Finding, Findings
    from torchlens_nb.results.module import Module
    from torchlens_nb.results.op import Layer, Op
    from torchlens_nb.results.param import Param
    from torchlens_nb.results.trace import Trace
    from torchlens_nb.results.tracing import record, trace
    from torchlens_nb.results.user_rules import rule
    from torchlens_nb.rules.silencing import silence

_HOMES = {
    "rules.silencing": "silence",
    "results.user_rules": "rule",
    "results.tracing": "record trace",
    "questions.check.call": "check",
    "questions.sweep.collect": "collect",
    "questions.compare.call": "compare",
    "questions.explain.call": "explain",
    "api.explore": "explore",
    "questions.load": "load",
    "questions.profile.call": "profile",
    "questions.sweep.call": "sweep",
    "questions.watch.call": "watch",
    "bridge.torchlens": "from_torchlens",
    "capture.actions": "add mean_ablate replace_with scale zero_ablate",
    "capture.interventions": "when",
    "extension": "load_ipython_extension unload_ipython_extension",
    "results.finding": "Finding Findings",
    "results.assessments": "Health Summary Verification",
    "results.module": "Module",
    "results.op": "Layer Op",
    "results.param": "Param",
    "questions.compare.result": "Comparison",
    "questions.sweep.result": "Sweep",
    "questions.watch.result": "Run TrainingFault",
    "results.trace": "Trace",
    "errors": "FileFormatError KeyLookupError SpillError TorchLensError TorchLensWarning "
    "TorchVersionError UsageError ValueUnavailableError",
    "records.selectors": "Selector func in_module label module module_input where",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}

__all__ = [
    "Comparison",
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
    "rule",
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
