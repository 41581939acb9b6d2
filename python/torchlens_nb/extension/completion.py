"""Tab completion for `%torchlens`."""

from IPython.core.completer import (
    CompletionContext,
    SimpleCompletion,
    SimpleMatcherResult,
    context_matcher,
)
from IPython.core.getipython import get_ipython

from torchlens_nb.extension.names import variables
from torchlens_nb.handles.trace import Trace

COMMANDS = ("explore", "report", "status", "treescope")
SWITCHES = ("on", "off", "status")
REPORT_FLAGS = ("--arrays", "--graph", "--output", "--share-safe")


@context_matcher(identifier="torchlens_nb")  # type: ignore[untyped-decorator]
def complete(context: CompletionContext) -> SimpleMatcherResult:
    words = context.text_until_cursor.removesuffix(context.token).split()
    options: list[str] = []
    match words:
        case ["%torchlens"]:
            options += COMMANDS
        case ["%torchlens", "treescope"]:
            options += SWITCHES
        case ["%torchlens", "report", *_] if context.token.startswith("-"):
            options += REPORT_FLAGS
        case ["%torchlens", "explore" | "report"] if shell := get_ipython():
            options += [name for name, value in variables(shell.user_ns) if type(value) is Trace]
    found = [
        SimpleCompletion(word, type="keyword") for word in options if word.startswith(context.token)
    ]
    return {"completions": found, "suppress": bool(found)}
