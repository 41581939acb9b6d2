"""The user's own name for a trace, so that a copied key runs as it is."""

from keyword import iskeyword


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
