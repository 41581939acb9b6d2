"""The widget's state and its replies, without a browser."""

import gc
import json
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchlens_nb as tl
from tests.graph.models import stack
from torchlens_nb.explorer.widget import Explorer

SCOPE = {"type": "graph_scope", "scope": "0"}


@pytest.fixture(scope="module")
def log():
    return stack()


@pytest.fixture(scope="module")
def widget(log):
    return tl.explore(log)


def test_opening_costs_the_same_for_any_depth(widget):
    shallow, deep = (json.dumps(it.opening) for it in (widget, tl.explore(stack(200))))
    assert len(deep) < 1.1 * len(shallow) < 4000


@pytest.mark.parametrize(
    ("pick", "selected"),
    [
        (lambda log: log, ""),
        (lambda log: log["relu_2"], "relu_2_11"),
        (lambda log: log.modules["h.2"], "h.2"),
        (lambda log: log["head.weight"], "head.weight"),
    ],
)
def test_it_opens_on_what_it_was_given(log, pick, selected):
    assert tl.explore(pick(log)).selected == selected


def test_selected_takes_any_key_and_keeps_its_value_on_a_miss(log):
    widget = tl.explore(log)
    widget.selected = "relu_2"
    with pytest.raises(tl.TorchLensError, match="head"):
        widget.selected = "haed"
    assert widget.selected == "relu_2_11"


def test_a_model_is_refused_with_advice():
    with pytest.raises(tl.TorchLensError, match="not a ReLU; trace it first"):
        tl.explore(torch.nn.ReLU())


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (None, "unknown request None"),
        ({"type": "graph_poem"}, "graph_poem"),
        ({"type": "graph_scope"}, "missing required field `scope`"),
        ({"type": "graph_scope", "scope": "77/1"}, "no scope '77/1'"),
        ({"type": "graph_details", "kind": "op", "index": -1}, ">= 0"),
        ({"type": "graph_details", "kind": "op", "index": 999}, "no op 999"),
        ({"type": "graph_find", "key": 999}, "no op 999"),
        ({"type": "graph_search", "query": "x" * 9999, "position": 0}, "length <= 2000"),
    ],
)
def test_a_bad_request_gets_its_cause(widget, request_, cause):
    reply, buffers = widget.answer(request_)
    assert cause in reply["error"]
    assert not buffers


@given(
    st.sampled_from(["scope", "find", "details", "search", "cone"]),
    st.fixed_dictionaries(
        {
            **dict.fromkeys(["scope", "query"], st.text("0123/:is ")),
            **dict.fromkeys(["key", "index", "position", "start", "stop"], st.integers(-2, 99)),
            "kind": st.sampled_from(["op", "call", "param"]),
            "upstream": st.booleans(),
        }
    ),
)
def test_no_request_meets_an_internal_error(widget, kind, fields):
    reply, _ = widget.answer({"type": f"graph_{kind}", **fields})
    assert "Error" not in reply.get("error", "").removeprefix("ValidationError")
    json.dumps(reply, allow_nan=False)


def test_an_answer_over_the_budget_is_refused(log):
    reply, _ = tl.explore(log, max_message_bytes=1000).answer(SCOPE)
    assert "over the transfer budget of 1,000" in reply["error"]
    assert tl.explore(log, max_message_bytes=1 << 30).max_message_bytes == 1 << 20


def test_a_batch_is_answered_in_messages_that_fit_the_budget(log):
    widget, sent = tl.explore(log, max_message_bytes=4000), []
    widget.send = lambda content, buffers: sent.append((content, buffers))
    tile = {
        "type": "array_tile",
        "target": {"kind": "op", "index": 0},
        "box": [[0, 3, 1], [0, 2, 1]],
    }
    batch = [{"id": at, "request": request} for at, request in enumerate([SCOPE, tile, None] * 3)]
    widget._handle_custom_msg({"batch": batch}, [])
    entries = [entry for content, _ in sent for entry in content["batch"]]
    assert [(it["id"], "error" in it) for it in entries] == [(at, at % 3 == 2) for at in range(9)]
    for content, buffers in sent:
        assert len(json.dumps(content)) + sum(map(len, buffers)) < 4000
        count = sum(entry["buffers"] for entry in content["batch"])
        assert buffers == [log[0].out.numpy().tobytes()] * count


def test_it_keeps_the_trace_until_it_is_closed():
    widget = tl.explore(stack())
    recording = weakref.ref(widget.recording)
    gc.collect()
    assert "result" in widget.answer(SCOPE)[0]
    widget.close()
    assert recording() is None


def test_a_weak_explorer_says_when_its_trace_is_gone():
    log = stack()
    widget = Explorer(log.recording, weak=True)
    assert "result" in widget.answer(SCOPE)[0]
    del log
    gc.collect()
    assert "no longer in memory" in widget.answer(SCOPE)[0]["error"]
