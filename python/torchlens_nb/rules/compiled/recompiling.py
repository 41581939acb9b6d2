"""The rule `recompiling`: a guard of `torch.compile` keeps failing, so the code is compiled anew.

Each compilation costs seconds, and after a few torch gives up and runs the function eagerly. A few
are healthy: a second shape, eval mode, a short last batch, a handful of buckets, or one for each
block in the first step. So the rule fires when torch's own limit is reached, or when one guard has
failed as often as the default limit allows, over several steps.

Dynamo keeps the reason for each recompilation. Reading that list changes nothing and costs about
a microsecond.
"""

import re
from collections import Counter
from pathlib import PurePath
from types import CodeType

from torchlens_nb.internals.compiler import GUARD_FAILURES, guard_failures, recompile_limit
from torchlens_nb.internals.torch_private import compiler_is_loaded
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.wording import counted
from torchlens_nb.rules.registry import define

RULE = define(
    "recompiling",
    "experiment",
    "Compiled code is compiled again and again",
    "keep a number that changes in a tensor or a buffer, or move that code out of what is compiled",
    order=95,
)
_FOR_SHAPES = "pad to a few lengths, or compile with dynamic=True"

DEFAULT_LIMIT = 8
# The first call may meet a new shape, and the second a state that the first has set up.
CALLS = 3

_NUMBER = re.compile(r"(?<![\w\[])-?\d[\d.e+-]*")
_IN_COMMENT = re.compile(r"# (\S+):(\d+) in ")
_IN_STACK = re.compile(r'File "(.+)", line (\d+)')


class Recompilations:
    """Call `poll` after each step or call. With `same_input`, no later call should recompile."""

    def __init__(self, *, same_input: bool = False) -> None:
        self._often = CALLS if same_input else DEFAULT_LIMIT
        self._before = {code: len(reasons) for code, reasons in guard_failures().items()}
        self._read = dict(self._before)
        self._calls: Counter[CodeType] = Counter()
        self._found = False

    @property
    def not_checked(self) -> str:
        """Why no recompilation could have been seen, or "" if it could."""
        is_blind = compiler_is_loaded() and not GUARD_FAILURES.holds()
        return f"this torch has changed {GUARD_FAILURES.what}" if is_blind else ""

    def poll(self, step: int | None = None) -> FindingRecord | None:
        """The finding, the first time that there is one."""
        for code, reasons in () if self._found else list(guard_failures().items()):
            if len(reasons) != self._read.get(code, 0):
                if len(reasons) < self._read.get(code, 0):
                    # `torch.compiler.reset()` has emptied the list.
                    self._before[code] = 0
                self._read[code] = len(reasons)
                self._calls[code] += 1
                if reasons and (finding := self._judge(code, reasons, step)):
                    self._found = True
                    return finding
        return None

    def _judge(self, code: CodeType, reasons: list[str], step: int | None) -> FindingRecord | None:
        # A reason starts with the version that it is about, and the first version gives one at
        # every recompilation.
        recompiled = max(Counter(reason.partition(": ")[0] for reason in reasons).values())
        own = reasons[self._before.get(code, 0) :]
        kinds = [(reason.partition(": ")[0], _NUMBER.sub("", _guard(reason))) for reason in own]
        kind, failed = Counter(kinds).most_common(1)[0]
        limit = recompile_limit()
        if recompiled < limit and (failed < self._often or self._calls[code] < CALLS):
            return None
        reason = next(it for it, each in zip(own, kinds, strict=True) if each == kind)
        lines = _IN_COMMENT.findall(reason) or _IN_STACK.findall(reason)
        file, line = lines[-1] if lines else (code.co_filename, code.co_firstlineno)
        ending = f"; past {limit} versions torch runs it eagerly" if recompiled >= limit else ""
        return RULE.finding(
            advice=_FOR_SHAPES if re.search(r"size|stride|shape", _guard(reason)) else "",
            place=f"{PurePath(file).name}:{line}",
            evidence=f"The guard `{_guard(reason)}` failed {counted(failed, 'time')}{ending}",
            numbers={"failures": failed, "line": int(line)},
            step=step,
        )


def _guard(reason: str) -> str:
    return reason.partition(": ")[2].partition("\n")[0].partition("  #")[0].strip()
