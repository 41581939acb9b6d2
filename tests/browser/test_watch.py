"""A watched run in a real notebook and in a report."""

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

import torchlens_nb as tl
from tests.browser.harness import code_cell
from tests.questions.watch.loops import fault_of, sgd
from torchlens_nb.cards.run_chart import LEFT, RIGHT

SETUP = """
import pathlib, time, torch, torchlens_nb as tl
from torch import nn

model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def step(factor=1):
    optimizer.zero_grad()
    (model(torch.randn(8, 4)).square() * factor).log().mean().backward()
    optimizer.step()
"""
UNTIL_TOLD = """
with tl.watch(model) as run:
    while not pathlib.Path("stop-watching").exists():
        step()
        time.sleep(0.05)
"""
FAILING = """
with tl.watch(model) as failed:
    for factor in (1, 1, 1, -1):
        step(factor)
"""


def point(row, share=0.5):
    """In the heatmap, whose rows are 13 pixels high from 116 on."""
    return {"x": LEFT + share * (RIGHT - LEFT), "y": 116 + 13 * row + 6}


@pytest.fixture(scope="module")
def notebook(lab_server):
    notebook = lab_server.open(SETUP, UNTIL_TOLD, code_cell(FAILING, raises=True))
    notebook.run(0)
    yield notebook
    notebook.close()


def test_a_run_shows_itself_while_its_cell_runs_and_then_opens_a_layer(notebook, lab_server):
    notebook.run(1, wait=False)
    output = notebook.output(1)
    picture = output.locator(".run svg")
    try:
        expect(output).to_contain_text("so far")
        output.get_by_role("button", name="activation magnitude").click()
        picture.hover(position=point(1))
        expect(output.locator(".run output")).to_contain_text("activation magnitude")
        drawn = picture.locator("image").get_attribute("href")
        expect(picture.locator("image")).not_to_have_attribute("href", drawn)
        picture.click(position=point(1))
        expect(output).to_contain_text("as soon as the kernel is free")
    finally:
        (lab_server.folder / "stop-watching").touch()
    expect(output.locator(".node.selected")).to_contain_text("ReLU")
    expect(output).not_to_contain_text("so far")
    expect(output.locator("img")).to_be_hidden()


def test_a_fault_shows_the_card_and_the_explorer(notebook):
    notebook.run(2)
    output = notebook.output(2)
    expect(output.locator(".torchlens-card")).to_contain_text("Step 3: NaN began at log_1_")
    expect(output.locator(".node.selected")).to_contain_text("log")
    expect(output).to_contain_text("TrainingFault")
    saved = notebook.save().cells[2].outputs
    assert any("image/svg+xml;base64" in out.get("data", {}).get("text/html", "") for out in saved)


def test_the_report_reads_out_a_cell_and_opens_its_layer(open_file, tmp_path):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 1))
    model[0].weight.data = torch.tensor([[3.0, 0], [0, 4]])
    run = fault_of(model, lambda step: model(torch.ones(2)).sum() / (3 - step), 5, sgd(model, 0))
    page = open_file(tl.export.html(run, tmp_path / "run.html")).page
    page.get_by_role("button", name="weight norm").click()
    page.locator(".run svg").hover(position=point(0, share=0.3))
    expect(page.locator(".run output")).to_contain_text("0 · step 1 · weight norm 5.00 · loss")
    page.locator(".run svg").click(position=point(1))
    expect(page.locator(".node.selected")).to_contain_text("Linear")
