"""Marks in the graph, and the list that steps through findings."""

import torch
from playwright.sync_api import expect

import torchlens_nb as tl
from tests.browser.explorer import View
from tests.rules.silent_bugs import dead_layer, mlp, step


def test_stepping_through_findings(open_file, tmp_path):
    view = View(open_file(tl.export.html(dead_layer(), tmp_path / "r.html")).page)
    expect(view.root.locator(".badge")).to_have_text(["!", "!"])
    expect(view.node("relu_1_2").locator(".badge")).to_be_visible()
    banner = view.root.locator(".findings-banner")
    for button, number, label in [
        ("Next", 1, "cross_"),
        ("Next", 2, "relu"),
        ("Next", 1, "cross_"),
    ]:
        view.press(f"{button} finding")
        expect(banner).to_contain_text(f"Finding {number} of 2")
        expect(view.inspector.locator("h2")).to_contain_text(label)
    view.press("Previous finding")
    expect(view.inspector.locator(".finding")).to_contain_text("30 of 32 relu units")
    view.root.get_by_role("tab", name="Findings").click()
    view.root.locator(".finding").first.get_by_role("button").click()
    expect(view.root.locator(".finding[aria-current=true]")).to_contain_text("double_softmax")
    expect(banner).to_contain_text("Finding 1 of 2")


def test_a_finding_about_weights_is_marked_where_they_are_read(open_file, tmp_path):
    model = mlp(4, 4, 1, activation=torch.nn.Tanh)
    log = step(model, torch.optim.SGD(model[2].parameters(), 0.1), torch.ones(2, 4))
    view = View(open_file(tl.export.html(log, tmp_path / "r.html")).page)
    expect(view.node("linear_1_1").locator(".badge")).to_have_text("!")
    expect(view.root.locator(".badge")).to_have_count(1)
