"""Sound and unsound snapshot files, for Python and the viewer.

Each is an edit of the kept file of format 1. An unsound one comes with words that its refusal must
contain.
"""

import json
import re
from pathlib import Path

KEPT = Path(__file__).parent / "samples" / "snapshot-1.lens.json"
TEXT = KEPT.read_text("utf-8")
BASE = json.loads(TEXT)
VIEW, THREAD = BASE["notes"]["views"][0], BASE["notes"]["threads"][0]
GONE = object()


def edit(*changes):
    """The file with each `path, value` pair applied, where a path is like "notes.views.0.id"."""
    data = json.loads(TEXT)
    for path, value in zip(changes[::2], changes[1::2], strict=True):
        *way, last = (int(step) if step.isdigit() else step for step in path.split("."))
        owner = data
        for step in way:
            owner = owner[step]
        if value is GONE:
            del owner[last]
        else:
            owner[last] = value
    return json.dumps(data).encode()


def copies(note, count, prefix):
    return [note | {"id": f"{prefix}{number}"} for number in range(count)]


def nested_calls(levels):
    calls = BASE["document"]["calls"]
    parents = [0, *range(len(calls), len(calls) + levels - 1)]
    extra = [
        {"module": 0, "parent": parent, "number": 2, "start": 0, "stop": 0} for parent in parents
    ]
    return edit("document.calls", calls + extra)


def many_ops(count):
    ops = BASE["document"]["ops"]
    extra = [{"index": i, "label": f"{i}", "func": "", "call": 0} for i in range(len(ops), count)]
    return edit("document.ops", ops + extra)


def nested_json(levels):
    return edit("extra", json.loads("[" * (levels - 1) + "]" * (levels - 1)))


def with_text(text):
    return edit("notes.threads.0.messages.0.text", text)


INDENTED = json.dumps(json.loads(with_text("Größe → 🙂")), indent=4, ensure_ascii=False) + "\n"
MESSAGES = THREAD["messages"]

SOUND = {
    "as written": TEXT.encode(),
    "indented": INDENTED.encode(),
    "CRLF": INDENTED.replace("\n", "\r\n").encode(),
    "byte-order mark": INDENTED.encode("utf-8-sig"),
    "UTF-16": INDENTED.encode("utf-16"),
    "sorted keys": json.dumps(BASE, sort_keys=True).encode(),
    "unknown field": edit("comment", "hello"),
    "no notes": edit("notes", {}),
    "unsafe words as text": with_text('"__proto__": </script>'),
    "lost anchor": edit(
        "notes.threads.0.anchor", {"kind": "op", "key": "gone_1_1", "status": "target missing"}
    ),
    "notes at every limit": edit(
        "notes",
        {
            "views": copies(VIEW | {"note": "🙂" * 4000}, 50, "v"),
            "steps": copies(VIEW, 50, "s"),
            "threads": copies(THREAD | {"messages": MESSAGES * 5}, 200, "t"),
        },
    ),
    "64 levels of modules": nested_calls(64),
    "64 levels of JSON": nested_json(64),
}

EDGE, BOX = "overview.scopes.0.edges.0", "overview.scopes.0.nodes.1"
CAMERA, ANCHOR = "notes.views.0.camera", "notes.threads.0.anchor"
SCOPES = BASE["scopes"]

UNSOUND = {
    "empty": (b"", "not valid JSON"),
    "cut short": (TEXT[:-40].encode(), "not valid JSON"),
    "Latin-1": (INDENTED.encode("latin-1", "ignore"), "not valid JSON"),
    "a list": (b"[1]", "not a snapshot"),
    "null": (b"null", "not a snapshot"),
    "a notebook": (b'{"cells": [], "nbformat": 4}', "not a snapshot"),
    "another tool's graph": (b'{"format": "tensorviz.graph"}', "of the format 'tensorviz.graph'"),
    "newer format": (edit("format", "torchlens_nb.snapshot/2"), "unsupported version"),
    "newer document": (edit("document.schema", "torchlens_nb/2"), "unsupported version"),
    "missing field": (edit("document.ops.1.label", GONE), "missing required field `label`"),
    "wrong type": (edit("document.ops.1.shape", "2x4"), "$.document.ops[1].shape"),
    "fractional id": (edit("document.ops.1.call", 0.5), "$.document.ops[1].call"),
    "unknown kind": (edit("document.ops.1.kind", "magic"), "$.document.ops[1].kind"),
    "__proto__": (edit("notes.views.0.__proto__", {"polluted": 1}), "unsafe key __proto__"),
    "escaped __proto__": (b'{"\\u005f_proto__": 1,' + edit()[1:], "unsafe key __proto__"),
    "constructor": (edit("extra", [{"constructor": 1}]), "unsafe key constructor"),
    "op id": (edit("document.ops.2.index", 1), "op 2 has the id 1"),
    "duplicate label": (edit("document.ops.2.label", "input_1"), "duplicate op label: input_1"),
    "duplicate module": (edit("document.modules.2.address", "block"), "duplicate module address"),
    "unknown parent": (edit("document.ops.2.parents", [99]), "op 2 refers to op 99"),
    "negative parent": (edit("document.ops.2.args.0.op", -1), "op 2 refers to op -1"),
    "unknown parameter": (edit("document.ops.1.args.1.param", 99), "refers to parameter 99"),
    "unknown call": (edit("document.ops.1.call", 99), "op 1 refers to call 99"),
    "unknown operand": (edit("document.ops.1.mutates", 9), "op 1 refers to argument 9"),
    "cycle of ops": (edit("document.ops.1.parents", [2]), "op 1 is in a cycle"),
    "op feeds itself": (edit("document.ops.2.args.0.op", 2), "op 2 is in a cycle"),
    "no calls": (edit("document.calls", []), "the first call must be the root"),
    "second root": (edit("document.calls.1.parent", None), "call 1 has no parent"),
    "unknown parent call": (edit("document.calls.1.parent", 99), "refers to parent call 99"),
    "cycle of calls": (edit("document.calls.1.parent", 2), "call 1 is in a cycle"),
    "call past the end": (edit("document.calls.1.stop", 99), "call 1 spans ops"),
    "unknown failed op": (
        edit("document.failure", {"type": "E", "message": "", "op": 99}),
        "the failure refers to op 99",
    ),
    "edge end": (edit(f"{EDGE}.target", 99), "refers to node 99"),
    "edge reader": (edit(f"{EDGE}.consumer", 99), "refers to op 99"),
    "invented edge": (edit(f"{EDGE}.consumer", 6), "not connected"),
    "node past the end": (edit(f"{BOX}.stop", 99), "spans ops that do not exist"),
    "cycle of scopes": (edit(f"{BOX}.scope", "0"), "scope 0 is missing, or is in a cycle"),
    "orphan scope": (
        edit("scopes", [*SCOPES, {"id": "x", "nodes": [], "edges": []}]),
        "scope x has no parent",
    ),
    "duplicate scope": (edit("scopes", SCOPES + BASE["overview"]["scopes"]), "duplicate scope: 0"),
    "far camera": (edit(f"{CAMERA}.x", 1e30), "$.notes.views[0].camera.x"),
    "infinite camera": (
        re.sub(rb'"y": [\d.]+', b'"y": 1e999', edit(), count=1),
        "$.notes.views[0].camera.y",
    ),
    "NaN camera": (edit(f"{CAMERA}.x", float("nan")), "not valid JSON"),
    "no zoom": (edit(f"{CAMERA}.zoom", 0), "$.notes.views[0].camera.zoom"),
    "duplicate note": (edit("notes.steps.0.id", "inside"), "duplicate note id: inside"),
    "unknown opening": (edit("notes.opening", "first"), "opening view first does not exist"),
    "unknown target": (edit(f"{ANCHOR}.key", "gone_1_1"), "the op gone_1_1, which does not"),
    "fold as target": (edit("notes.views.0.open.0.key", "a..b"), "the call a..b, which does not"),
    "note on no edge": (edit("notes.threads.2.anchor.source", "input_1"), "the edge input_1 →"),
    "empty thread": (edit("notes.threads.0.messages", []), "$.notes.threads[0].messages"),
    "51 views": (edit("notes.views", copies(VIEW, 51, "v")), "51 views, past the limit of 50"),
    "51 steps": (edit("notes.steps", copies(VIEW, 51, "s")), "51 steps, past the limit of 50"),
    "201 threads": (edit("notes.threads", copies(THREAD, 201, "t")), "201 threads, past"),
    "1,001 messages": (edit("notes.threads.0.messages", MESSAGES * 998), "1,001 messages, past"),
    "4,001 characters": (with_text("x" * 4001), "4,001 characters, past the limit of 4,000"),
    "65 levels of modules": (nested_calls(65), "65 levels of modules, past the limit of 64"),
    "65 levels of JSON": (nested_json(65), "limit of 64 levels"),
    "bottomless JSON": (
        b'{"extra": ' + b"[" * 10**5 + b"]" * 10**5 + b"," + edit()[1:],
        "limit of 64 levels",
    ),
    "200,001 ops": (lambda: many_ops(200_001), "200,001 ops, past the limit of 200,000"),
    "96 MiB and a byte": (lambda: edit().ljust((96 << 20) + 1), "past the limit of 96 MiB"),
}
# These cannot harm a page, so the viewer does not look for them.
LEFT_TO_PYTHON = {
    *("duplicate module", "unknown operand", "unknown failed op", "edge reader", "invented edge"),
    *("orphan scope", "duplicate scope", "unknown opening", "unknown target", "fold as target"),
    "note on no edge",
}


def write_case(folder, content):
    """The large cases are functions, so that they are built only when they are used."""
    path = folder / "case.lens.json"
    path.write_bytes(content() if callable(content) else content)
    return path
