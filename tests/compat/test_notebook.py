"""A newcomer's first minutes, in the notebook server that this environment has."""

import json
import re
from importlib.metadata import distributions

import pytest
from playwright.sync_api import expect

from tests.browser.explorer import SETUP, View
from tests.browser.harness import ROOT
from tests.compat.classic import classic_notebook
from tests.graph.models import stack

# The README leaves the trainer to the reader.
READERS_OWN = """
import torch
model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9))
class trainer:
    def train():
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for ids in torch.randint(9, (3, 5)):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(ids), ids).backward()
            optimizer.step()
"""


def first_block(language):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    return re.search(rf"```{language}\n(.*?)```", readme, flags=re.S)[1]


@pytest.fixture
def open_notebook(browser, request):
    def open_notebook(*cells):
        if any(distributions(name="jupyterlab")):
            return request.getfixturevalue("lab").open(*cells)
        opening = classic_notebook(browser, *cells)
        request.addfinalizer(lambda: opening.__exit__(None, None, None))
        return opening.__enter__()

    return open_notebook


def test_the_readme_the_magics_and_the_explorer_work(open_notebook):
    notebook = open_notebook(
        READERS_OWN,
        "%load_ext torchlens_nb\nimport torchlens_nb as tl\ntl.trace(model, torch.arange(3))",
        first_block("ipython") + "print(run)",
        "%%torchlens recorded\ntorch.ones(2).neg().sqrt()",
        SETUP,
        "%torchlens explore log",
    ).run_all()
    expect(notebook.output(1)).to_contain_text("Healthy")
    expect(View(notebook.output(1)).node("output_1")).to_be_attached()
    expect(notebook.output(2)).to_contain_text("No NaN or infinity in 3 steps")
    expect(notebook.output(3)).to_contain_text("NaN began at sqrt_1")

    view = View(notebook.output(5))
    view.open_the_first_mlp()
    index, value = view.hover()
    assert value == pytest.approx(stack()["linear_2_3"].out[tuple(json.loads(index))].item(), 1e-5)

    # Each of these letters is also a shortcut of the notebook's.
    view.root.get_by_label("Search").press_sequentially("embed")
    expect(view.inspector.locator("h2")).to_have_text("linear_1_1")
