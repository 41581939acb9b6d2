import gc
import json
import weakref

import numpy as np
import torch
from torch import nn

import torchlens_nb as tl

X = torch.linspace(-1, 1, 8).reshape(2, 4)


def two_runs(layers=1):
    return [tl.trace(nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers))), X) for _ in "ab"]


def test_a_tile_of_the_difference_is_after_minus_before():
    before, after = two_runs()
    widget = tl.explore(tl.compare(before, after))
    request = {"type": "array_tile", "target": {"kind": "op", "index": 1}, "side": "difference"}
    reply, (cells,) = widget.answer({**request, "box": [[0, 2, 1], [0, 4, 1]]})
    expected = after[1].out.double() - before[1].out.double()
    assert np.frombuffer(cells, reply["result"]).tolist() == expected.flatten().tolist()
    assert "sideways" in widget.answer({**request, "side": "sideways"})[0]["error"]


def test_a_view_larger_than_a_message_comes_in_pieces():
    widget = tl.explore(tl.compare(*two_runs(100)))
    widget.max_message_bytes = 4096
    text, total = b"", 1
    while len(text) < total:
        reply, (piece,) = widget.answer({"type": "compare_view", "offset": len(text)})
        text, total = text + piece, reply["result"]
    assert total > 4 * 4096
    assert json.loads(text)["partners"] == list(range(102))


def test_closing_lets_go_of_both_runs():
    logs = two_runs()
    widget = tl.explore(tl.compare(*logs))
    held = [weakref.ref(log.recording) for log in logs]
    widget.side = "before"
    del logs
    widget.close()
    gc.collect()
    assert [ref() for ref in held] == [None, None]
