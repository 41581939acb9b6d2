"""The user's own name for a trace, so that a copied key runs as it is."""

import itertools
from keyword import iskeyword

from IPython.core.getipython import get_ipython


def user_namespace() -> dict[str, object] | None:
    """None outside IPython, as in marimo or a script."""
    shell = get_ipython()
    return shell.user_ns if shell else None


def variables(namespace: dict[str, object]) -> list[tuple[str, object]]:
    """The names that the user chose, with their values: not IPython's history, nor `_private`."""
    # dict's own method, and no attribute of any value, so that none of the user's code runs.
    return [
        (name, value)
        for name, value in list(dict.items(namespace))
        if type(name) is str and name.isidentifier() and not iskeyword(name)
        if not name.startswith("_") and name not in ("In", "Out")
    ]


def name_of(namespace: dict[str, object], target: object) -> str | None:
    """The shortest name bound to this very object."""
    names = [name for name, value in variables(namespace) if value is target]
    return min(names, key=lambda name: (len(name), name), default=None)


def expression_for(namespace: dict[str, object], target: object) -> str | None:
    """Its name, or else the way to it from a watched run, its fault or its error."""
    if name := name_of(namespace, target):
        return name
    for name, value in variables(namespace):
        # These classes are in a layer that this one may not import.
        if type(value).__module__ == "torchlens_nb.questions.watch.result":
            fault = getattr(value, "fault", value)
            if fault is not None and getattr(fault, "trace", None) is target:
                return f"{name}.trace" if fault is value else f"{name}.fault.trace"
            for at, trace in enumerate(getattr(value, "further", ())):
                if trace is target:
                    return f"{name}.further[{at}]"
    return None


def unused_name(namespace: dict[str, object], stem: str) -> str:
    return next(name for at in itertools.count(1) if (name := f"{stem}_{at}") not in namespace)
