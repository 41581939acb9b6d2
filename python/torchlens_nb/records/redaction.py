"""The marker that a snapshot leaves where an argument looked like a path or a credential."""

import re

REDACTED = "<redacted>"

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


def looks_private(text: str, name: str = "") -> bool:
    """Whether a value, written as Python writes it, looks like a path or a credential."""
    quoted = "'" in text or '"' in text
    return bool(_PRIVATE.search(text) or (quoted and _PRIVATE_NAME.search(name)))
