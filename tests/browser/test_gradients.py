"""The worked example and the explorer's gradient features, in Chromium."""

import re

import pytest
import torch
from playwright.sync_api import expect

import torchlens_nb as tl
from tests.browser.harness import code_cell

SOURCE = """
import torch
import torchlens_nb as tl

def f(x, y):
    return (x.sin() * 3 + y.sqrt()).sum()

log = tl.trace(f, torch.tensor([0.0, 1.0]), torch.tensor([0.0, 4.0]), backward=True)
"""


@pytest.fixture(scope="module")
def log():
    x, y = torch.tensor([0.0, 1.0]), torch.tensor([0.0, 4.0])
    return tl.trace(lambda x, y: (x.sin() * 3 + y.sqrt()).sum(), x, y, backward=True)


@pytest.fixture(scope="module")
def notebook(lab_server):
    notebook = lab_server.open(SOURCE, "tl.explain(log)", "tl.explore(log)").run_all()
    yield notebook
    notebook.close()


def check_focus_and_switches(root):
    adjoint_of_x = root.get_by_role("button").filter(has_text="input_1")
    adjoint_of_x.click()
    dimmed = root.locator(".tlx-dim").evaluate_all("cards => cards.map(card => card.dataset.key)")
    # All that concerns y (op 1) and its root (op 4).
    assert sorted(dimmed) == ["adjoint-op1", "adjoint-op4", "primal-op1", "primal-op4"]
    adjoint_of_x.click()
    expect(root.locator(".tlx-dim")).to_have_count(0)
    for side in ("Forward", "Backward"):
        root.get_by_label(side).uncheck()
        expect(root.locator(f"[data-side={side}]")).to_be_hidden()
        root.get_by_label(side).check()


def check_plot_overlay_and_focus(root):
    root.locator("select", has_text="Gradient norm").select_option(label="Gradient norm")
    expect(root.get_by_text("largest norm inside")).to_be_visible()
    root.get_by_role("tab", name="Gradients").click()
    expect(root.locator(".gradient-plot .column.bad")).to_have_count(2)
    root.locator("[data-op=sin_1_1]").click()
    expect(root.locator(".node.selected")).to_have_attribute("data-label", "sin_1_1")
    root.get_by_role("tab", name="Inspector").click()
    expect(root.locator(".gradient-section")).to_contain_text("norm 4.24")
    root.get_by_role("button", name="Focus on what feeds it").click()
    expect(root.locator("[data-label=sqrt_1_3]")).to_be_hidden()
    expect(root.locator("[data-label=add_1_4]")).to_be_visible()
    root.get_by_role("button", name="Focus on what feeds it").click()
    expect(root.locator("[data-label=sqrt_1_3]")).to_be_visible()


def test_the_saved_explanation_works_offline(log, open_file, tmp_path):
    tab = open_file(tl.explain(log).save(tmp_path / "steps.html"))
    check_focus_and_switches(tab.page)
    assert (tab.requests, tab.errors) == ([], [])


def test_the_explanation_works_in_a_notebook(notebook):
    check_focus_and_switches(notebook.output(1))


def test_the_explanation_reads_in_an_untrusted_notebook(log, lab):
    output = lab.open(code_cell("steps", html=tl.explain(log)._repr_html_())).output(0)
    expect(output).to_contain_text("∂v₁/∂x = cos(x)")
    expect(output).not_to_contain_text("querySelector")
    expect(output).not_to_contain_text("flex-wrap")
    expect(output.get_by_role("checkbox")).to_have_count(0)
    expect(output.locator("[title=adjoint]").first).to_have_css("border-bottom-style", "double")


def test_the_explorer_in_a_notebook(notebook):
    root = notebook.output(2)
    check_plot_overlay_and_focus(root)
    root.get_by_role("button", name="Gradient", exact=True).click()
    expect(root.locator(".array-slice")).to_contain_text(re.compile(r"sin_1_1.\]\.grad"))
    expect(root.locator(".array-stats")).to_contain_text("max 3")
    root.get_by_role("button", name="Contributions").click()
    expect(root.locator(".gradient-shares")).to_contain_text("mul_1_2")


def test_the_explorer_in_a_report(log, open_file, tmp_path):
    tab = open_file(tl.export.html(log, tmp_path / "report.html"))
    check_plot_overlay_and_focus(tab.page)
