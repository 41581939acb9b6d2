"""`torchlens-nb run`: an unedited training script inside `with tl.watch():`."""

import argparse
import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import torchlens_nb as tl
from torchlens_nb.cli.outputs import check_outputs, say
from torchlens_nb.cli.script import once_torch_is_imported, run_as_main, script_frames
from torchlens_nb.errors import TorchLensError, UsageError

if TYPE_CHECKING:
    from torchlens_nb.questions.watch.result import Run


class _Refused(BaseException):
    """The watch cannot begin. It passes through the script, whose `except` must not take it."""


def run_script(arguments: argparse.Namespace) -> int:
    words = arguments.script[arguments.script[:1] == ["--"] :]
    if not words:
        raise UsageError("run needs a script, or -m and a module")
    if not (arguments.is_module or Path(words[0]).is_file()):
        raise UsageError(f"there is no file {words[0]}")
    save, report = (path and _own_path(path) for path in (arguments.save, arguments.output))
    check_outputs([save, report], words[:1])
    facts = _take_stdout() if arguments.json else None
    process = os.getpid()

    with ExitStack() as silences:
        run, error = _watched(words, arguments, save, silences)
        status = _status(error)
        # A child that the script forked ends here too, and the files are not its to write.
        if run is not None and os.getpid() == process:
            if facts is not None:
                with open(facts, "w", encoding="ascii") as stdout:
                    stdout.write(json.dumps(run.to_dict(), indent=2) + "\n")
            try:
                if report:
                    say(f"Wrote {tl.export.html(run, report)}")
                if error is None:
                    from torchlens_nb.cli.silenced import check_codes

                    check_codes(arguments.silence, [run])
            except TorchLensError as failure:
                say(f"torchlens-nb: error: {failure}")
                status = status or 2
            status = status or int(arguments.check and not run.passed)
    if isinstance(error, KeyboardInterrupt):
        # Python then ends by the signal, which is what makes a shell stop its loop. The traceback
        # has been shown.
        sys.excepthook = lambda *_: None
        raise error
    return status


def _watched(
    words: list[str], arguments: argparse.Namespace, save: str | None, silences: ExitStack
) -> "tuple[Run | None, BaseException | None]":
    """The run, and what ended the script if it did not reach its last line."""
    run, watching = None, ExitStack()

    def start() -> None:
        nonlocal run
        try:
            from torchlens_nb.cli.silenced import silenced

            silences.enter_context(silenced(arguments.silence))
            run = watching.enter_context(tl.watch(path=save))
        except TorchLensError as error:
            raise _Refused(error) from None

    try:
        with watching:
            try:
                with once_torch_is_imported(start):
                    run_as_main(words[0], words[1:], is_module=arguments.is_module)
            except SystemExit as error:
                if error.code not in (None, 0):
                    raise
            if run is None and (save or arguments.output or arguments.json or arguments.check):
                start()
            elif run is None:
                say("torchlens-nb: nothing was watched, since the script did not import torch")
    except _Refused as refused:
        raise refused.args[0] from None
    except BaseException as error:
        if isinstance(error, ImportError) and script_frames(error) is None:
            raise UsageError(str(error)) from None
        return run, error
    return run, None


def _status(error: BaseException | None) -> int:
    """Shows the error as Python would, and gives the exit status that Python would."""
    if error is None:
        return 0
    if not isinstance(error, SystemExit):
        frames = script_frames(error)
        sys.excepthook(type(error), error.with_traceback(frames), frames)
    elif isinstance(error.code, int):
        return error.code
    else:
        say(str(error.code))
    return 1


def _own_path(path: str) -> str:
    """A path that stays right when the script changes its folder, and that no other rank has."""
    target = Path(path).expanduser().absolute()
    if "{rank}" not in path and os.environ.get("RANK", "0") != "0":
        target = target.with_stem(f"{target.stem}-rank{{rank}}")
    return str(target)


def _take_stdout() -> int:
    """Sends all that the process and its children print to stderr, and gives the real stdout."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    return kept
