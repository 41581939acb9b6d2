"""The bridge against real treescope. test_real_packages.py runs this file again on 0.1.10."""

import os
from importlib.metadata import version

import IPython.display
import pytest
import torch
import treescope
from torch import nn
from treescope.type_registries import TREESCOPE_HANDLER_REGISTRY as REGISTRY

import torchlens_nb as tl
from torchlens_nb.arrays.layouts import Strided
from torchlens_nb.bridge import treescope as bridge
from torchlens_nb.bridge import treescope_arrays
from torchlens_nb.results.op import Op

RICH_BOX = "Rich HTML representation"
VERSION = os.environ.get("EXPECTED_TREESCOPE") or version("treescope")


def html_of(value):
    return treescope.render_to_html(value, compressed=False)


def theirs(node, path, subtree_renderer):
    return NotImplemented


@pytest.fixture(scope="module")
def log():
    shared = nn.Linear(4, 4)
    return tl.trace(
        nn.Sequential(*[shared] * 4, *(nn.ReLU() for _ in range(300))), torch.ones(2, 4)
    )


@pytest.fixture(autouse=True)
def registered():
    bridge.register()
    yield
    bridge.unregister()


@pytest.fixture
def display(monkeypatch):
    """`bridge.display`, returning the HTML of what it shows."""

    def display(obj, **options):
        shown = []
        monkeypatch.setattr(IPython.display, "display", shown.append)
        bridge.display(obj, **options)
        return treescope.lowering.render_to_html_as_root(shown[0].treescope_part)

    return display


def test_status_reports_what_this_version_can_do():
    status = bridge.status()
    assert (status.version, status.suppressing) == (VERSION, True)
    # 0.1.10 reads the names of a tensor's axes, which torch no longer has.
    fails = VERSION == "0.1.10" and not hasattr(torch.Tensor, "names")
    assert status.tensors == ("numpy" if fails else "native")
    assert "Trace" in status.handlers


def test_registering_twice_and_unregistering_leaves_treescope_as_it_was():
    bridge.unregister()
    bridge.status()
    before = dict(REGISTRY), list(treescope.active_renderer.get().wrapper_hooks)
    bridge.register()
    bridge.register()
    assert REGISTRY[torch.Tensor] is before[0][torch.Tensor]
    bridge.unregister()
    assert before == (REGISTRY, treescope.active_renderer.get().wrapper_hooks)


def test_a_slot_that_someone_else_holds_is_theirs(log, monkeypatch):
    monkeypatch.setitem(REGISTRY, Op, theirs)
    assert RICH_BOX in html_of([log[1]])
    bridge.unregister()
    with pytest.raises(bridge.TreescopeConflictError, match="already renders Op"):
        bridge.register()
    assert REGISTRY[Op] is theirs
    assert not bridge.status().registered


def test_a_nested_trace_is_a_small_summary_whose_keys_evaluate(log):
    runs = {"run": [log]}
    html = html_of(runs)
    assert len(html) - len(html_of({"run": [0]})) < 12_000
    assert RICH_BOX not in html
    assert "Healthy" in html
    assert "shown 12 of 306" in html
    assert "[&#x27;run&#x27;][0][&#x27;output_1&#x27;]" in html
    assert runs["run"][0]["output_1"].is_output


def test_a_card_is_never_doubled_and_never_missing(log):
    for record in (log[1], log["linear_1"], log.params["0.weight"], log.modules["0"], log.health):
        assert RICH_BOX not in html_of([record])
    assert "PROOF" in html_of(log)
    assert RICH_BOX not in html_of(log)
    assert RICH_BOX in html_of([log.summary()])
    assert RICH_BOX in html_of([log, IPython.display.HTML("<b>other</b>")])
    with tl.record() as unfinished:
        assert "still being recorded" in html_of([unfinished])


def test_disabled_gives_treescopes_own_rendering(log):
    with bridge.disabled():
        with bridge.disabled():
            assert not bridge.status().suppressing
        assert RICH_BOX in html_of([log])
    assert RICH_BOX not in html_of([log])


def test_names_stay_text():
    log = tl.trace(type("<img src=x>", (nn.ReLU,), {})(), torch.ones(1))
    assert "&lt;img src=x&gt;" in html_of([log])
    assert "<img src=x>" not in html_of([log])


def test_display_hands_treescope_the_real_edges():
    value = torch.arange(100 * 3).reshape(100, 3)
    edges = treescope_arrays._Edges(Strided(value), 100)
    data, valid = edges.get_array_data_with_truncation(edges, None, (2, None))
    assert data[valid].tolist() == value[[0, 1, 98, 99]].flatten().tolist()
    assert not valid[2].any()


@pytest.mark.parametrize("shape", [(10**12,), (10**6, 10**6), (11,) * 5, (1, 12, 1024, 1024)])
def test_display_reads_no_more_than_its_budget(display, monkeypatch, shape):
    blocks, read = [], Strided.read
    monkeypatch.setattr(Strided, "read", lambda *args: blocks.append(read(*args)) or blocks[-1])
    html = display(torch.ones((), dtype=torch.bfloat16).expand(shape), max_cells=2000)
    cells = sum(block.numel() for block in blocks)
    assert 0 < cells <= 2000
    assert f"shown {cells:,} of" in html


@pytest.mark.parametrize(
    "value",
    [
        torch.tensor(1.5, requires_grad=True),
        torch.tensor([True, False]),
        torch.tensor([1j, torch.nan]),
        torch.eye(3).to_sparse(),
        torch.eye(3).to(torch.float8_e4m3fn),
    ],
)
def test_display_draws_every_kind_of_tensor(display, value):
    assert "arrayviz" in display(value)


def test_display_of_records_and_of_what_cannot_be_drawn(display, log):
    assert "arrayviz" in display(log.params["0.weight"])
    assert "shown 3 of 4 passes" in display(log["linear_1"])
    unsaved = tl.trace(nn.ReLU(), torch.ones(2), save=tl.func("none"))["relu_1"]
    assert "it was not saved" in display(unsaved)
    assert "has no cells" in display(torch.ones(0, 3))
    assert "more than 10,000 cells" in display(torch.ones(()).expand((2,) * 20))


def test_when_nothing_draws_the_card_says_why_and_one_warning_is_given(display, log, monkeypatch):
    monkeypatch.setattr(treescope, "render_array", lambda *args, **options: 1 / 0)
    monkeypatch.setattr(treescope_arrays, "probe", treescope_arrays.probe.__wrapped__)
    with pytest.warns(UserWarning, match="treescope_bridge_degraded") as caught:
        shown = [display(log[1]), display(log[2])]
    assert [warning.message.code for warning in caught] == ["treescope_bridge_degraded"]
    assert "not drawn: division by zero" in shown[1]
    assert "linear_1_1:2" in shown[1]
