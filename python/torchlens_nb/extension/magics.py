"""`%torchlens`, `%%torchlens` and the settings under `%config TorchLens`.

The widget, the report and treescope are imported by the command that needs them, so that loading
the extension costs no more than importing torch.
"""

import argparse
import shlex
import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from keyword import iskeyword
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult, InteractiveShell
from IPython.core.magic import (
    Magics,
    cell_magic,
    line_magic,
    magics_class,
    no_var_expand,
)
from IPython.display import display
from traitlets import Bool, Int, TraitError
from traitlets.config.loader import DeferredConfig

from torchlens_nb.cards.reminder import new_reminder, reminder_html
from torchlens_nb.errors import TorchLensError
from torchlens_nb.explorer.names import name_of, variables
from torchlens_nb.extension.cell import RecordedCell
from torchlens_nb.extension.completion import COMMANDS, SWITCHES
from torchlens_nb.extension.history import OutputHistory
from torchlens_nb.extension.replaced_notes import ReplacedNotes
from torchlens_nb.extension.shown_cards import ShownCards
from torchlens_nb.records.version import __version__
from torchlens_nb.results.base import Result
from torchlens_nb.results.trace import Trace
from torchlens_nb.results.tracing import record

USAGE = "%torchlens explore [TRACE] | report [TRACE] [PATH] | status | treescope on|off|status"
MAX_CAUSES = 20


@magics_class
class TorchLens(Magics):
    """The state of the extension in one shell."""

    # IPython's own annotations allow for a shell that is still starting.
    shell: Any

    auto_explore = Bool(True, help="Show the explorer below the card of a trace.").tag(config=True)
    height = Int(620, min=200, max=4000, help="The explorer's height in pixels.").tag(config=True)
    max_message_bytes = Int(
        1 << 20,
        min=1 << 16,
        max=1 << 20,
        help="The most that one message to the explorer may hold.",
    ).tag(config=True)
    forget_replaced = Bool(
        True, help="Take a trace out of Out[n] once it has been replaced, to free its tensors."
    ).tag(config=True)

    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self.history = OutputHistory(shell)
        self.cards = ShownCards(shell)
        self.replaced_notes = ReplacedNotes()
        # Traces that a bare command may mean although they have no name.
        self.seen: weakref.WeakSet[Trace] = weakref.WeakSet()
        # Keeps a failed capture while the user is typing commands about it, mistyped ones too.
        self.failure: Trace | None = None
        self.turned_bridge_on = False

    @line_magic("torchlens")  # type: ignore[arg-type]
    @no_var_expand
    def command(self, line: str) -> None:
        """Look inside a trace.

        %torchlens explore [TRACE]
            Open the explorer on a trace, an op or a tensor.

        %torchlens report [TRACE] [PATH] [--share-safe] [--arrays POLICY] [--graph POLICY]
            Write a trace or any other result as one offline HTML file, by default NAME.html.

        %torchlens treescope on | off | status
            Let treescope render traces that lie inside dicts and lists.

        %torchlens status
            List the settings, and the results that have names.

        TRACE is a Python expression. Without it the newest trace is meant, which may be that of a
        capture that has just failed. `%config TorchLens` lists the settings.
        """
        command, rest = _first_word(line)
        if command not in COMMANDS:
            raise UsageError(USAGE)
        try:
            getattr(self, f"_{command}")(rest)
        except (TorchLensError, OSError) as error:
            raise _one_line(error) from None

    @cell_magic("torchlens")  # type: ignore[arg-type]
    @no_var_expand
    def record_cell(self, line: str, cell: str) -> Any:
        """Record or watch everything that the cell runs, and bind the result to NAME.

        %%torchlens NAME [ARGUMENTS]
            Record a trace. ARGUMENTS are those of `tl.record`, as in `model, save="none"`.

        %%torchlens NAME --watch [ARGUMENTS]
            Watch a training loop. ARGUMENTS are those of `tl.watch`, as in `path="run.tl"`.

        NAME is bound also when the cell fails.
        """
        __tracebackhide__ = True
        name, arguments = _first_word(line)
        flag, after_flag = _first_word(arguments)
        if not name.isidentifier() or iskeyword(name) or (flag[:2] == "--" and flag != "--watch"):
            raise UsageError("%%torchlens NAME [--watch] [ARGUMENTS], where NAME is a variable")
        begin: Callable[..., AbstractContextManager[Result]] = record
        if flag == "--watch":
            from torchlens_nb.questions.watch.call import watch

            begin, arguments = watch, after_flag
        args, kwargs = self._evaluate(f"(lambda *a, **k: (a, k))({arguments}\n)", arguments)
        try:
            recorder = begin(*args, **kwargs)
        except (TorchLensError, TypeError) as error:
            raise _one_line(error) from None
        body = RecordedCell(self.shell, cell, name, recorder)
        return body.run_awaiting() if body.awaits else body.run()

    @property
    def draws_html(self) -> bool:
        """False in a terminal."""
        return "text/html" in self.shell.display_formatter.active_types

    def explorer_settings(self) -> dict[str, Any]:
        return {"height": self.height, "max_message_bytes": self.max_message_bytes}

    def show(self, trace: Trace) -> None:
        """Shows the card and the explorer. Apart, because the card must outlive the widget."""
        self.seen.add(trace)
        if not (self.draws_html and trace.is_filled):
            # This is how a formatter hands the object on to the others.
            raise NotImplementedError
        if self.auto_explore:
            self._show_with_explorer(trace)
        else:
            self.cards.show(trace.card(), trace)

    def after_cell(self, result: ExecutionResult | None) -> None:
        if result is None:
            return
        if not ((result.info and result.info.raw_cell) or "").lstrip().startswith("%torchlens"):
            self.failure = None
        if failure := _partial_log(result.error_in_exec):
            self.failure = failure
            self.seen.add(failure)
            if self.auto_explore and self.draws_html:
                self._show_with_explorer(failure, after=result.info)
            else:
                self.cards.show(failure.card(), failure)
        self.replaced_notes.after_cell(variables(self.shell.user_ns))
        if self.forget_replaced:
            self.history.after_cell(result)
        # Last, since the history may just have let go of a trace.
        self.cards.after_cell(result)

    def _show_with_explorer(self, trace: Trace, after: ExecutionInfo | None = None) -> None:
        """`after` is the run of the cell to which they belong, when that has just ended."""
        reminder = new_reminder()
        self.cards.show(trace.card(), trace, reminder_html(reminder))
        try:
            from torchlens_nb.explorer.widget import Explorer

            settings = self.explorer_settings()
            widget = Explorer(
                trace.recording, subject=trace, weak=True, reminder=reminder, **settings
            )
            widget.show()
            if after:
                widget.follower.belongs_to(after)
        except Exception as error:
            print(f"explorer unavailable: {error}")

    def _explore(self, expression: str) -> None:
        target = self._target(expression)
        if not self.draws_html:
            print(
                f"{target}\nThe explorer needs a notebook; %torchlens report writes it to a file."
            )
            return
        from torchlens_nb.api.explore import explore

        display(explore(target))

    def _report(self, line: str) -> None:
        from torchlens_nb.api.export import html
        from torchlens_nb.export.options import HtmlReportOptions

        parser = _Parser(add_help=False, argument_default=argparse.SUPPRESS)
        parser.add_argument("words", nargs="*", default=[])
        parser.add_argument("-o", "--output")
        parser.add_argument("--share-safe", action="store_true")
        parser.add_argument("--arrays")
        parser.add_argument("--graph")
        try:
            # POSIX rules would strip the quotes of `runs['a']` and the backslashes of a path.
            given = vars(parser.parse_intermixed_args(shlex.split(line, posix=False)))
        except ValueError as error:
            parser.error(str(error))
        words, path = given.pop("words"), given.pop("output", None)
        if path is None and words and (len(words) > 1 or words[0].rstrip("'\"").endswith(".html")):
            path = words.pop()
        target = self._target(" ".join(words))
        path = path or f"{name_of(self.shell.user_ns, target) or 'trace'}.html"
        options = HtmlReportOptions(share_safe=given.pop("share_safe", False))
        written = html(target, path.strip("'\""), options=options, **given)
        print(f"Wrote {written}")

    def _status(self, rest: str) -> None:
        if rest:
            raise UsageError("%torchlens status takes no arguments")
        print(f"torchlens_nb {__version__}")
        for setting in self.class_own_traits():
            print(f"  TorchLens.{setting} = {getattr(self, setting)}")
        for name, value in variables(self.shell.user_ns):
            if issubclass(type(value), Result):
                print(f"{name}: {value!r}")

    def _treescope(self, switch: str) -> None:
        if switch not in SWITCHES:
            raise UsageError("%torchlens treescope on | off | status")
        from torchlens_nb.bridge import treescope as bridge

        if switch == "on" and not bridge.status().registered:
            bridge.register()
            self.turned_bridge_on = True
        elif switch == "off":
            bridge.unregister()
            self.turned_bridge_on = False
        print(bridge.status())

    def _target(self, expression: str) -> Any:
        if expression:
            return self._evaluate(expression, expression)
        named = [value for _, value in variables(self.shell.user_ns) if type(value) is Trace]
        if not (traces := [*named, *self.seen]):
            raise UsageError("there is no trace yet; make one with log = tl.trace(model, x)")
        return max(traces, key=lambda trace: trace.serial)

    def _evaluate(self, code: str, written: str) -> Any:
        try:
            return self.shell.ev(code)
        except Exception as error:
            raise _one_line(f"cannot evaluate {written}: {type(error).__name__}: {error}") from None


def drop_refused_settings(shell: InteractiveShell) -> None:
    """`%config` leaves a value in the shell's configuration even after we have refused it."""
    settings = shell.config.get("TorchLens", {})
    # It checks values as the real one will, without being registered with the shell.
    probe = TorchLens.__new__(TorchLens)
    for name, trait in TorchLens.class_traits(config=True).items():
        if name not in settings:
            continue
        value = settings[name]
        try:
            # A value from the command line is still text.
            is_text = isinstance(value, DeferredConfig)
            setattr(probe, name, value.get_value(trait) if is_text else value)
        except (TraitError, ValueError):
            del settings[name]
            print(f"TorchLens.{name} cannot be {value!r}, so it has its default.", file=sys.stderr)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see %torchlens?")


def _first_word(line: str) -> tuple[str, str]:
    first, rest = [*line.strip().split(maxsplit=1), "", ""][:2]
    return first, rest


def _one_line(error: object) -> UsageError:
    return UsageError(" ".join(str(error).split()))


def _partial_log(error: BaseException | None) -> Trace | None:
    """The failed capture behind an exception, also when other code has wrapped that in its own."""
    for _ in range(MAX_CAUSES):
        if error is None:
            break
        if isinstance(found := vars(error).get("partial_log"), Trace):
            return found
        error = error.__cause__ or error.__context__
    return None
