"""The IPython extension: magics, root names, and the explorer below the card.

Unloading undoes each step of loading, so the two can alternate any number of times.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from torchlens_nb.explorer.names import expression_for
from torchlens_nb.extension.cell import await_the_magic
from torchlens_nb.extension.completion import complete
from torchlens_nb.extension.magics import TorchLens, drop_refused_settings
from torchlens_nb.extension.shown_cards import PARTS_OF_A_TRACE
from torchlens_nb.results import base
from torchlens_nb.results.trace import Trace

_loaded: dict[InteractiveShell, ExitStack] = {}


def load_ipython_extension(shell: Any) -> None:
    unload_ipython_extension(shell)
    undo = _loaded[shell] = ExitStack()

    drop_refused_settings(shell)
    magics = TorchLens(shell)
    undo.callback(shell.configurables.remove, magics)
    undo.callback(_turn_bridge_off, magics)

    shell.register_magics(magics)
    undo.callback(shell.magics_manager.registry.pop, TorchLens.__name__, None)
    for kind in ("line", "cell"):
        undo.callback(shell.magics_manager.magics[kind].pop, "torchlens", None)

    shell.set_hook("complete_command", complete, str_key="%torchlens")
    undo.callback(shell.strdispatchers["complete_command"].strs.pop, "%torchlens", None)

    transformer = partial(await_the_magic, shell)
    shell.input_transformers_post.append(transformer)
    undo.callback(shell.input_transformers_post.remove, transformer)

    shell.events.register("post_run_cell", magics.after_cell)
    undo.callback(shell.events.unregister, "post_run_cell", magics.after_cell)

    formatter = shell.display_formatter.ipython_display_formatter
    formatter.for_type(Trace, magics.show)
    undo.callback(formatter.pop, Trace, None)
    for part in PARTS_OF_A_TRACE:
        formatter.for_type(part, magics.cards.show_part)
        undo.callback(formatter.pop, part, None)

    base.root_resolver = lambda trace: expression_for(shell.user_ns, trace)
    undo.callback(setattr, base, "root_resolver", None)

    base.explorer_settings = magics.explorer_settings
    undo.callback(setattr, base, "explorer_settings", dict)


def unload_ipython_extension(shell: InteractiveShell) -> None:
    if undo := _loaded.pop(shell, None):
        undo.close()


def _turn_bridge_off(magics: TorchLens) -> None:
    if magics.turned_bridge_on:
        from torchlens_nb.bridge import treescope as bridge

        bridge.unregister()
