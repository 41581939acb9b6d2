"""Which explorers are closed when cells run again, in a real IPython shell."""

import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config

MAKE = "_made.append(tl.explore(torch.ones(2)))"


@pytest.fixture
def still_open(tmp_path, monkeypatch):
    """Runs cells, each an id and a source, and says which of the explorers made are still open."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.run_cell("import ipywidgets, torch, torchlens_nb as tl; _made = []")
    made = shell.user_ns["_made"]

    def still_open(cells):
        for cell_id, source in cells:
            with capture_output() as captured:
                shell.run_cell(source, cell_id=cell_id).raise_error()
            assert "Error" not in captured.stdout + captured.stderr
        return [widget.comm is not None for widget in made]

    yield still_open
    for widget in made:
        widget.close()
    assert not shell.events.callbacks["post_run_cell"]
    InteractiveShell.clear_instance()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([("a", MAKE), ("b", MAKE), ("a", f"{MAKE} # edited")], [False, True, True]),
        ([("a", MAKE), ("b", "display(_made[0])"), ("a", "1")], [True]),
        ([("a", MAKE), ("b", "display(_made[0])"), ("a", "1"), ("b", "2")], [False]),
        ([("a", MAKE), ("b", "kept = {'x': [_made[0]]}"), ("a", "1")], [True]),
        ([("a", MAKE), ("b", "box = ipywidgets.VBox(_made)"), ("a", "1")], [True]),
        ([("a", f"{MAKE}; w = _made[0]"), ("a", "1"), ("b", "del w")], [False]),
        ([(None, MAKE), (None, MAKE), (None, "1"), (None, MAKE)], [False, True, True]),
    ],
)
def test_an_explorer_closes_once_nothing_shows_or_holds_it(still_open, cells, expected):
    assert still_open(cells) == expected
