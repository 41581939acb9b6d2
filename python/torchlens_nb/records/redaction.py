"""Hides the arguments that are data, or that look like a path or a credential."""

import re
from functools import cache

from msgspec.structs import replace

from torchlens_nb.records.read_numbers import NUMBER, quoting_ops
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Arg, Document, OpRecord

REDACTED = "<redacted>"
# The ops whose name is a path into what the model took or returned.
ENDS = ("input", "output")
# Their argument is the very data of a tensor, such as token ids.
_FROM_DATA = frozenset({"as_tensor", "asarray", "new_tensor", "tensor"})

_PRIVATE = re.compile(
    r"""
    (?:^|[\s'"=(\[,:])(?:~\w*|\.{1,2}|\$\w+)?/[^\s/'"]       # /home/me, ~/x, ./x, $HOME/x
    | \b[a-z]:[\\/] | \\\\[\w.-]+\\                          # C:\Users, \\server\share
    | \w:// | \bPure\w*Path\( | \b(?:Posix|Windows)Path\(
    | ['"][^'"]*[\w.-][/\\]+[\w.-]                           # a relative path, in a string
    | \w\.(?:pt|pth|ckpt|bin|safetensors|onnx|np[yz]|pkl|h5|jsonl?|ya?ml|csv|txt|pem|env)['"]
    | (?:^|[\s'"=:])(?:hf_|gh[opsu]_|github_pat_|glpat-|sk-|xox[a-z]-|akia|aiza|eyj)[\w-]{8}
    | \bbearer\s | -----begin\s
    | (?:passw(?:or)?d|secret|token|api[_-]?key|credentials?)['"]?\s*[=:]\s*(?:['"]\w|[a-z])
    | ['"](?=[a-z+=]*\d)(?=[\d+=]*[a-z])[a-z\d+=]{32,}['"]   # a long random string
    """,
    re.IGNORECASE | re.VERBOSE,
)
_PRIVATE_NAME = re.compile(
    r"passw(?:or)?d|secret|credential|(?:api|access|private)[_-]?key|(?:^|[\W_])(?:auth|token)\W*$",
    re.IGNORECASE,
)
_PLAIN_STEP = r"\.\w+(?=[.\[]|$)|\['[^\W\d]\w*'\]|\[(?:\d{1,4}|…)\]"
_QUOTED_STEP = r"""\['(?:[^'\\]|\\.)*'\]|\["(?:[^"\\]|\\.)*"\]"""
_PLAIN_PATH = re.compile(rf"\w*(?:{_PLAIN_STEP})*")


def looks_private(text: str, name: str = "") -> bool:
    """Whether a value, written as Python writes it, looks like a path or a credential."""
    quoted = "'" in text or '"' in text
    return bool(_PRIVATE.search(text) or (quoted and _PRIVATE_NAME.search(name)))


def without_data_keys(path: str) -> str:
    """A path such as `rows['ann@example.com'][0]` with `[…]` for each key that may be data.

    Identifiers stay, and so do short numbers, which are positions.
    """
    if _PLAIN_PATH.fullmatch(path):
        return path
    if not (head := re.match(r"\.?\w*(?:\.\w+)*(?=\[)", path)):
        return "…"
    steps = re.findall(rf"{_PLAIN_STEP}|{_QUOTED_STEP}|.+", path[head.end() :], re.DOTALL)
    return head[0] + "".join(step if re.fullmatch(_PLAIN_STEP, step) else "[…]" for step in steps)


def sentence_without_keys(text: str) -> str:
    """The same for the quoted keys in a sentence, when the paths that it may name are not known."""
    return re.sub(_QUOTED_STEP, lambda step: without_data_keys(step[0]), text)


def redacted(recording: Recording) -> Document:
    """The document with `REDACTED` for each literal that a snapshot must not hold."""
    document, quoting = recording.document, quoting_ops(recording)

    # Large models repeat the same few arguments.
    @cache
    def hide(text: str, name: str = "", numbers: bool = False) -> str:
        return REDACTED if (numbers and NUMBER.search(text)) or looks_private(text, name) else text

    @cache
    def hide_path(path: str) -> str:
        return hide(path) if without_data_keys(path) == path else REDACTED

    def argument(op: OpRecord, arg: Arg) -> Arg:
        text = arg.text and hide(arg.text, arg.name, op.index in quoting)
        if text and op.func in _FROM_DATA and text[0] in "[(":
            text = REDACTED
        return replace(arg, name=hide_path(arg.name), text=text)

    ops = [
        replace(
            op,
            args=tuple(argument(op, arg) for arg in op.args),
            name=hide(op.name, "", op.index in quoting)
            if op.kind not in ENDS
            else hide_path(op.name),
            intervention=hide(op.intervention),
        )
        for op in document.ops
    ]
    # The message may quote data, and paths too.
    failure = document.failure and replace(document.failure, message=REDACTED)
    return replace(document, name=hide(document.name), ops=ops, failure=failure)
