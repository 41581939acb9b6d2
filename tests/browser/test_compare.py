import re

import pytest
import torch
from playwright.sync_api import expect

import torchlens_nb as tl
from tests.questions.compare.ports import Port, reference

SETUP = """
import copy, torch, torchlens_nb as tl
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 3))
longer = nn.Sequential(model[0], nn.Tanh(), model[1], copy.deepcopy(model[2]))
x = torch.randn(2, 4)
comparison = tl.compare(tl.trace(model, x), tl.trace(longer, x))
"""


@pytest.fixture
def comparison():
    names = {}
    exec(SETUP, names)
    return names["comparison"]


def switch_sides(view):
    """From an op to its partner, then to an op that has none, and back."""
    banner, title = view.locator(".compare-banner"), view.locator(".inspector h2")
    expect(banner).to_contain_text("Showing After. Values first diverge at tanh_1_2")
    view.get_by_role("button", name="First divergence").click()
    expect(title).to_have_text("tanh_1_2")
    view.locator('[data-label="relu_1_3"]').click()
    labels = view.locator(".compare-pair tr", has_text="label")
    expect(labels.locator("td")).to_have_text(["relu_1_2", "relu_1_3"])
    banner.get_by_role("button", name="Before").click()
    expect(banner).to_contain_text("Showing Before")
    expect(title).to_have_text("relu_1_2")
    expect(labels.locator("td")).to_have_text(["relu_1_2", "relu_1_3"])

    view.get_by_role("tab", name="Changes").click()
    view.locator(".compare-row", has_text="Tanh").get_by_role("button").click()
    expect(banner).to_contain_text("Showing After")
    view.get_by_role("tab", name="Inspector").click()
    expect(title).to_have_text("tanh_1_2")
    banner.get_by_role("button", name="Before").click()
    expect(view.locator(".notice")).to_contain_text("tanh_1_2 has no partner in Before")
    banner.get_by_role("button", name="After").click()
    expect(title).to_have_text("tanh_1_2")


def test_the_file_works_offline(comparison, open_file, tmp_path):
    tab = open_file(comparison.save(tmp_path / "diff.html"))
    switch_sides(tab.page)
    added = tab.page.locator('[data-label="tanh_1_2"]')
    assert re.search("#3f9e6b|63, 158, 107", added.evaluate("node => node.outerHTML"))
    tab.page.locator('[data-label="relu_1_3"]').click()
    expect(tab.page.locator(".compare-heatmap")).to_be_visible()
    assert (tab.requests, tab.errors) == ([], [])


def test_the_switch_follows_pairs_made_by_values(open_file, tmp_path):
    model, ids = reference(layers=2), torch.arange(5)[None]
    logs = tl.trace(model, ids), tl.trace(Port(model, bug="transposed"), ids)
    comparison = tl.compare(*logs)
    tab = open_file(comparison.save(tmp_path / "diff.html"))
    banner, title = tab.page.locator(".compare-banner"), tab.page.locator(".inspector h2")
    banner.get_by_role("button", name="First divergence").click()
    expect(title).to_have_text(logs[1]["layers.1.out"].label)
    expect(tab.page.locator(".compare-heatmap")).to_be_visible()
    banner.get_by_role("button", name="Before").click()
    expect(title).to_have_text(comparison.matches[comparison.first_divergence])
    expect(tab.page.locator(".compare-pair")).to_contain_text("transformer.h.1.attn.c_proj")
    assert tab.errors == []


def test_the_widget_switches_sides_and_draws_the_difference(lab):
    notebook = lab.open(SETUP, "explorer = tl.explore(comparison); explorer").run_all()
    view = notebook.output(1)
    switch_sides(view)
    view.locator('[data-label="relu_1_3"]').click()
    expect(view.locator(".value")).to_contain_text("after − before")
    view.get_by_role("button", name="Value in After").click()
    expect(view.locator(".value")).not_to_contain_text("after − before")
    notebook.evaluate("setattr(explorer, 'side', 'before')")
    expect(view.locator(".inspector h2")).to_have_text("relu_1_2")
    assert notebook.evaluate("explorer.selected") == "relu_1_2"
    assert notebook.errors == []


def test_copied_expressions_evaluate_to_what_is_shown(lab):
    named = "%load_ext torchlens_nb\nruns = comparison; del comparison\ntl.explore(runs)"
    notebook = lab.open(SETUP, named).run_all()
    view = notebook.output(1)
    view.locator('[data-label="relu_1_3"]').click()
    expect(view.locator(".array-slice")).to_contain_text("runs.difference(3)")
    expect(view.locator(".inspector")).to_contain_text("runs.after['relu_1_3']")
    view.get_by_role("button", name="Before", exact=True).click()
    expect(view.locator(".inspector")).to_contain_text("runs.before['relu_1_2']")
    assert notebook.evaluate("runs.before['relu_1_2'].out.equal(model[:2](x))")
    assert notebook.evaluate("runs.after['relu_1_3'].out.equal(longer[:3](x))")


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_model_opens_at_the_layer_that_adds_most(open_file, tmp_path):
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3))), torch.randn(4, 8)
    model[0].weight.data[5], model[0].bias.data[5], model[1].weight.data[:, 5] = 0, 0, 40
    quantized = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    comparison = tl.compare(tl.trace(model, x), tl.trace(quantized, x))
    page = open_file(comparison.save(tmp_path / "diff.html")).page
    expect(page.locator(".inspector h2")).to_have_text("linear_dynamic_2_3")
    added = comparison.errors["linear_dynamic_2_3"].added
    expect(page.locator(".compare-verdict")).to_contain_text(f"this op adds {added:.3g}")
    expect(page.locator("select").first).to_have_value("Added error")
