"""The extension in a real IPython shell."""

import gc
import sys
import weakref

import pytest
from IPython.core.completer import provisionalcompleter
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config

from tests.cards.samples import keys_in, words
from torchlens_nb.results import base

WIDGET = "application/vnd.jupyter.widget-view+json"
FAIL = "tl.trace(nn.Linear(3, 2), torch.ones(4))"


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    run(shell, "import torch, torchlens_nb as tl; from torch import nn")
    run(shell, "from tests.cards.samples import loop\n%load_ext torchlens_nb")
    yield shell
    shell.extension_manager.unload_extension("torchlens_nb")
    shell.cleanup()
    InteractiveShell.clear_instance()


@pytest.fixture
def explorers(monkeypatch):
    """The widgets made during the test."""
    from torchlens_nb.explorer.widget import Explorer

    made = []
    original = Explorer.open
    monkeypatch.setattr(Explorer, "open", lambda self: (made.append(self), original(self)))
    yield made
    for widget in made:
        widget.close()


def run(shell, cell, *, raises=False):
    displayhook = shell.display_trap.hook
    with capture_output() as captured:
        sys.displayhook = displayhook
        result = shell.run_cell(cell, store_history=True)
    assert result.success != raises, captured.stdout + captured.stderr
    # An update rewrites the card of an earlier cell.
    captured._outputs[:] = [output for output in captured._outputs if not output.get("update")]
    return captured


def footprint(shell):
    formatter = shell.display_formatter.ipython_display_formatter
    return (
        {kind: sorted(magics) for kind, magics in shell.magics_manager.magics.items()},
        sorted(shell.magics_manager.registry),
        {event: len(callbacks) for event, callbacks in shell.events.callbacks.items()},
        [type(configurable).__name__ for configurable in shell.configurables],
        list(formatter.type_printers),
        list(shell.strdispatchers["complete_command"].strs),
        base.root_resolver is None,
        base.explorer_settings(),
    )


def test_loading_and_unloading_are_repeatable_and_leave_nothing(shell):
    from torchlens_nb.bridge import treescope as bridge

    loaded = footprint(shell)
    run(shell, "%unload_ext torchlens_nb")
    unloaded = footprint(shell)
    assert "torchlens" not in str(unloaded).lower()
    assert all(before != after for before, after in zip(loaded, unloaded, strict=True))
    for _ in range(2):
        run(shell, "%load_ext torchlens_nb\n%reload_ext torchlens_nb\n%load_ext torchlens_nb")
        assert footprint(shell) == loaded
        assert "the bridge is on" in run(shell, "%torchlens treescope on").stdout
        run(shell, "%unload_ext torchlens_nb")
        assert footprint(shell) == unloaded
        assert not bridge.status().registered


def test_the_explorer_is_a_second_output_that_follows_the_settings(shell, explorers):
    run(shell, "%config TorchLens.height = 300\n%config TorchLens.max_message_bytes = 100_000")
    card, widget = run(shell, "log = loop()\nlog").outputs
    assert "log['add_1_3']" in keys_in(card.data["text/html"])
    assert WIDGET in widget.data
    (explorer,) = explorers
    assert (explorer.height, explorer.max_message_bytes, explorer.root) == (300, 100_000, "log")
    run(shell, "%torchlens explore log\ntl.explore(log); tl.explore(log, height=400);")
    assert [explorer.height for explorer in explorers] == [300, 300, 300, 400]
    run(shell, "%config TorchLens.auto_explore = False")
    (card,) = run(shell, "display(log)").outputs
    assert words(card.data["text/html"]).startswith("Healthy")


@pytest.mark.parametrize("cell", ["log = loop()\nlog", "loop()", "log = loop()\nlog[1]"])
def test_running_a_cell_again_frees_the_earlier_trace(shell, cell):
    recordings = []
    for _ in range(3):
        run(shell, cell)
        recordings.append(weakref.ref(shell.user_ns["_"].recording))
    gc.collect()
    assert [recording() is not None for recording in recordings] == [False, False, True]
    run(shell, "41 + 1")
    assert shell.user_ns["_"] == 42


def test_history_keeps_what_has_not_been_replaced(shell):
    run(shell, "loop(1)")
    run(shell, "loop(2)")
    run(shell, "%config TorchLens.forget_replaced = False")
    run(shell, "loop(2)")
    assert [len(trace) for trace in shell.user_ns["Out"].values()] == [6, 8, 8]


def test_the_root_is_the_shortest_name_that_the_user_chose(shell):
    run(
        shell,
        """
class Trap:
    def __eq__(self, other): raise SystemExit
    def __getattribute__(self, name): raise SystemExit
trap = Trap()
longer = run = _x = loop()
a = loop()
""",
    )
    op = shell.user_ns["run"]["add_1"]
    assert keys_in(op.card())[0] == "run['add_1_3']"
    assert keys_in(op.card(root="mine"))[0] == "mine['add_1_3']"
    run(shell, "del longer, run")
    assert "add_1_3 · bare keys: no variable holds this trace" in str(op)


@pytest.mark.parametrize(
    "cell", [FAIL, f"try: {FAIL}\nexcept RuntimeError as error: raise ValueError from error"]
)
def test_a_failed_capture_shows_its_card_and_a_bare_explore_opens_it(shell, explorers, cell):
    run(shell, "older = loop()")
    card, widget = run(shell, cell, raises=True).outputs
    assert WIDGET in widget.data
    assert words(card.data["text/html"]).startswith("Failed: RuntimeError at linear_1_1")
    run(shell, "%torchlens explor", raises=True)
    gc.collect()
    assert WIDGET in run(shell, "%torchlens explore").outputs[0].data
    assert explorers[-1].recording.document.outcome == "failed"
    run(shell, "newer = loop(3)\n%torchlens explore")
    assert explorers[-1].recording is shell.user_ns["newer"].recording
    assert run(shell, "1 / 0", raises=True).outputs == []


def test_the_cell_magic_records_the_cell(shell):
    run(shell, "net = nn.Sequential(nn.Linear(2, 2)); x = torch.ones(2)")
    shown = run(shell, "%%torchlens log\nh = net(x)\nh.tanh()")
    log = shell.user_ns["log"]
    assert "log['tanh_1_2']" in shown.outputs[0].data["text/html"]
    assert log["linear_1"].module == "Sequential.0"
    assert log["tanh_1"].source.text == "h.tanh()"
    assert log["tanh_1"].source.brief == f"In[{len(shell.user_ns['In']) - 1}]:3"
    assert log.output.equal(shell.user_ns["h"].tanh())

    run(shell, '%%torchlens log net, save=tl.func("tanh")\nnet(x).tanh();')
    log = shell.user_ns["log"]
    assert (log["linear_1"].module, log["linear_1"].has_saved_activation) == ("0", False)

    card, _ = run(shell, "%%torchlens broken\nnet(torch.ones(5))", raises=True).outputs
    assert shell.user_ns["broken"].outcome == "failed"
    assert "broken['linear_1_2']" in card.data["text/html"]


def test_the_cell_magic_watches_the_cell(shell, tmp_path):
    body = """
net = nn.Sequential(nn.Linear(4, 3), nn.Softmax(-1))
optimizer = torch.optim.SGD(net.parameters(), 0.1)
for x in torch.randn(5, 16, 4):
    optimizer.zero_grad()
    nn.functional.cross_entropy(net(x), x[:, :3].argmax(1)).backward()
    optimizer.step()
"""
    run(shell, f"%%torchlens watched --watch{body}40 + 2")
    watched = shell.user_ns["watched"]
    assert (watched.steps, shell.user_ns["_"]) == (5, 42)
    assert [finding.code for finding in watched.findings] == ["double_softmax"]
    assert watched.findings[0].op.source.brief == f"In[{len(shell.user_ns['In']) - 1}]:6"
    assert "watched: <Run" in run(shell, "%torchlens status").stdout
    run(shell, "%torchlens report watched")
    assert "double_softmax" in (tmp_path / "watched.html").read_text("utf-8")

    run(shell, f'%%torchlens ended --watch path="run.tl"{body}1 / 0', raises=True)
    assert (shell.user_ns["ended"].crashed, (tmp_path / "run.tl").exists()) == (True, True)


def test_report_and_status(shell, tmp_path):
    run(shell, "log = loop(); runs = {'a b': loop(3)}")
    assert "log.html" in run(shell, "%torchlens report log").stdout
    run(shell, "%torchlens report runs['a b'] \"my run.html\" --share-safe")
    run(shell, "%torchlens report newest.html")
    assert "relu_1_2:3" not in (tmp_path / "log.html").read_text()
    assert "relu_1_2:3" in (tmp_path / "my run.html").read_text()
    assert "every embedded value stripped" in (tmp_path / "my run.html").read_text()
    assert (tmp_path / "newest.html").exists()
    status = run(shell, "%torchlens status").stdout
    assert "TorchLens.height = 620" in status
    assert "log: <Trace of Loop, 8 ops. Healthy" in status


def test_usage_errors_are_one_line(shell):
    mistakes = {
        "%torchlens": "explore [TRACE]",
        "%torchlens explore": "no trace yet",
        "%torchlens explore nothing": "NameError",
        "%torchlens explore 3": "int",
        "%torchlens report 3": "int",
        "%torchlens report --fast": "--fast",
        "%torchlens report 'open": "quotation",
        "%torchlens report loop() --graph round": "round",
        "%torchlens status now": "no arguments",
        "%torchlens treescope": "on | off | status",
        "%%torchlens\n1": "NAME",
        "%%torchlens class\n1": "NAME",
        "%%torchlens run --wach\n1": "--watch",
        "%%torchlens log 3\n1": "takes modules",
        "%%torchlens log save='most'\n1": "most",
    }
    for cell, expected in mistakes.items():
        (line,) = run(shell, cell, raises=True).stderr.splitlines()
        assert line.startswith("UsageError")
        assert expected in line


def test_a_refusal_shows_the_users_frames_alone(shell):
    run(shell, "def write(log):\n    tl.export.html(log, graph='round')")
    shown = run(shell, "write(loop())", raises=True).stdout
    assert ("UsageError" in shown, "round" in shown, "write" in shown) == (True, True, True)
    assert "torchlens_nb" not in shown
    assert sys.last_traceback.tb_next.tb_next.tb_next.tb_frame.f_code.co_name == "html"


def test_help_and_completion(shell):
    def completions(line):
        with provisionalcompleter():
            return [found.text for found in shell.Completer.completions(line, len(line))]

    run(shell, "log = loop(); lot = 3")
    shell.Completer.use_jedi = False
    assert completions("%torchlens ex") == ["explore"]
    assert completions("%torchlens treescope o") == ["off", "on"]
    assert completions("%torchlens explore lo") == ["log"]
    assert completions("%torchlens report log --sh") == ["--share-safe"]
    assert completions("log['fc.w") == ["fc.weight"]
    assert "%torchlens report [TRACE]" in shell.object_inspect("%torchlens")["docstring"]
    assert "%%torchlens NAME" in shell.object_inspect("%%torchlens")["docstring"]


def test_a_terminal_gets_text(shell, explorers):
    shell.display_formatter.active_types = ["text/plain"]
    assert "PROOF" in run(shell, "log = loop()\nlog").stdout
    assert "needs a notebook" in run(shell, "%torchlens explore").stdout
    assert "PROOF" in run(shell, FAIL, raises=True).outputs[0].data["text/plain"]
    assert explorers == []
