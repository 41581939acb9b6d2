"""Cards in JupyterLab: live, untrusted, and with every style removed."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.harness import code_cell
from tests.cards.samples import poisoned

CARD = ".torchlens-card"


@pytest.fixture(scope="module")
def notebook(lab_server):
    """Two cells that are run, and one with a saved card that never is, so it stays untrusted."""
    notebook = lab_server.open(
        "%load_ext torchlens_nb\nimport torch, torchlens_nb as tl\n"
        "from tests.cards.samples import loop\nrun = loop()\nrun",
        code_cell("tl.trace(torch.nn.Linear(3, 2), torch.ones(4))", raises=True),
        code_cell("log", html=str(poisoned().card("log"))),
    )
    yield notebook
    notebook.close()


def test_the_card_is_an_output_of_its_own_and_a_click_copies_a_key(notebook):
    outputs = notebook.run(0).locator(".jp-OutputArea-child")
    expect(outputs.nth(0)).to_contain_text("Healthy")
    expect(outputs.nth(1).locator("[data-label=head]")).to_be_visible()
    outputs.nth(0).get_by_text("Lookup keys").click()
    outputs.nth(0).get_by_text("run['add_1_3']").click()
    copied = notebook.page.evaluate("navigator.clipboard.readText()")
    assert notebook.evaluate(f"{copied}.label") == "add_1_3"

    traceback, card, explorer = notebook.run(1).locator(".jp-OutputArea-child").all()
    expect(traceback).to_contain_text("RuntimeError")
    expect(card.locator(CARD)).to_contain_text("Failed: RuntimeError at linear_1_1")
    expect(explorer.locator(".node.failed.selected")).to_be_visible()


@pytest.mark.parametrize("theme", ["dark", "light"])
def test_an_untrusted_card_keeps_its_look_and_its_folds(notebook, theme):
    notebook.set_theme(theme)
    card = notebook.output(2).locator(CARD)
    assert card.get_attribute("onclick") is None
    expect(card).to_have_css("border-left-width", "4px")
    expect(card.get_by_text("PROOF")).to_be_visible()
    colour = card.get_by_text("not replayed").evaluate("cell => getComputedStyle(cell).color")
    assert (int(re.findall(r"\d+", colour)[0]) > 128) == (theme == "dark")
    key = card.get_by_text("log['spare.bias']")
    expect(key).to_be_hidden()
    card.get_by_text("Lookup keys").click()
    expect(key).to_be_visible()
    card.get_by_text("Lookup keys").click()


def test_a_card_reads_without_styles_or_scripts(open_file, tmp_path):
    path = tmp_path / "bare.html"
    bare = re.sub(r' (style|class|onclick)="[^"]*"', "", poisoned().card("log"))
    path.write_text(f'<meta charset="utf-8">{bare}', encoding="utf-8")
    lines = open_file(path, javascript=False).page.locator("body").inner_text().splitlines()
    assert lines[0].startswith("NaN began at linear_1_1:1")
    assert any(line.startswith("PROOF\trecorded to the end") for line in lines)
