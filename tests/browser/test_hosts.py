"""The explorer in each host, and through all that can happen to a widget's kernel and page."""

import json
from contextlib import suppress

import pytest
from playwright.sync_api import expect

from tests.browser.explorer import SETUP, View
from tests.browser.harness import marimo
from tests.graph.models import stack

# The lock keeps the replies back even where they come from a subshell, beside the running cell.
BUSY = """
import os, time
with w._answering:
    print("holding")
    while not os.path.exists("released"):
        time.sleep(0.02)
"""
MARIMO = """
import marimo
app = marimo.App(width="full")

@app.cell
def _():
    import torchlens_nb as tl
    from tests.graph.models import stack
    tl.explore(stack())
"""


def check_a_value(view):
    view.open_the_first_mlp()
    index, value = view.hover()
    assert value == pytest.approx(stack()["linear_2_3"].out[tuple(json.loads(index))].item(), 1e-5)


def test_notebook_7(lab):
    check_a_value(View(lab.open(SETUP, "log", app="notebook").run_all().output(1)))


def test_marimo(browser):
    with marimo(browser, MARIMO) as tab:
        view = View(tab.page)
        view.root.wait_for(timeout=120_000)
        check_a_value(view)


def test_the_life_of_a_widget(lab):
    notebook = lab.open(SETUP, "w = tl.explore(log); w", "w", BUSY, "tl.explore(log)")
    _, first, second = (View(notebook.run(cell)) for cell in range(3))

    # Two views share the selection, and each has its own boxes open.
    first.node("embed").click()
    first.root.locator(".fold > .toggle").click()
    expect(second.inspector.locator("h2")).to_have_text("linear_1_1")
    expect(first.node("h.0")).to_be_attached()
    expect(second.node("h.0")).to_have_count(0)

    expect(notebook.run(3, wait=False)).to_contain_text("holding")
    first.toggle("h.0")
    expect(first.root.locator(".kernel")).to_contain_text("Kernel busy")
    (lab.folder / "released").touch()
    expect(first.node("h.0.mlp")).to_be_attached()
    expect(first.root.locator(".kernel")).to_be_hidden()

    notebook.evaluate("setattr(w, 'selected', 'relu_3')")
    other = View(notebook.run(4))
    notebook.save()
    # On a busy machine, Jupyter may give up on restoring widgets before the kernel has answered.
    for _ in range(3):
        notebook.page.reload()
        with suppress(AssertionError):
            expect(first.root).to_be_attached(timeout=40_000)
            break
    expect(first.selected).to_have_attribute("data-label", "relu_3_18", timeout=120_000)
    expect(first.root.locator("canvas")).to_have_attribute("aria-busy", "false")

    notebook.evaluate("w.close()")
    expect(first.root).to_have_count(0)
    expect(second.root).to_have_count(0)

    expect(other.node("head")).to_be_attached()
    notebook.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(other.root.locator(".kernel")).to_contain_text("Kernel gone")
    other.node("head").click()
    expect(other.inspector.locator(".error")).to_contain_text("Run the cell again")
