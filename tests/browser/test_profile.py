"""A profile's overlays and memory plot, in Chromium."""

import re

import torch
from playwright.sync_api import expect
from torch import nn

import torchlens_nb as tl
from tests.browser.explorer import View

WIDER_THAN_THEIR_BOX = """(all) => all
    .filter((it) => it.scrollWidth > it.clientWidth + 1)
    .map((it) => it.textContent.slice(0, 60))"""


def test_the_overlays_and_the_memory_plot_of_a_report(open_file, tmp_path, monkeypatch):
    monkeypatch.setattr("torchlens_nb.questions.profile.measure.PATIENCE_SECONDS", 0)
    model = nn.Sequential(nn.Linear(8, 250), nn.Tanh(), nn.Linear(250, 1))
    log = tl.profile(model, torch.ones(100, 8), backward=torch.sum)
    tab = open_file(tl.export.html(log, tmp_path / "report.html"))
    view = View(tab.page)
    overlay = view.root.get_by_label("Overlay")
    for name in ("Time", "Backward time"):
        overlay.select_option(name)
        expect(view.node("tanh_1_2")).to_contain_text(re.compile(r"\d [µm]s"))
    overlay.select_option("Saved for backward")
    expect(view.node("tanh_1_2")).to_contain_text("100 kB")

    view.root.get_by_role("tab", name="Memory").click()
    expect(view.root.locator(".memory-readout")).to_contain_text(f"{log.peak.op.label}, the peak")
    view.root.locator(f".level.backward[data-op={log.peak.op.label}]").click()
    tab.page.mouse.move(0, 0)
    expect(view.root.locator(".memory-readout")).to_contain_text(f"{log.peak.op.label}, the peak")
    expect(view.root.locator(".level.selected")).to_have_class("level backward selected")
    view.root.locator(".level.forward[data-op=tanh_1_2]").click()
    expect(view.selected).to_have_attribute("data-label", "tanh_1_2")
    expect(view.root.locator(".memory-readout")).to_contain_text("200 kB at tanh_1_2")
    view.root.get_by_role("tab", name="Inspector").click()
    expect(view.fact("Saved for backward")).to_have_text("100 kB")
    assert (tab.requests, tab.errors) == ([], [])


def test_no_table_of_a_profile_is_cut_off(open_file, tmp_path, monkeypatch):
    monkeypatch.setattr("torchlens_nb.questions.profile.measure.PATIENCE_SECONDS", 0)
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    log = tl.profile(nn.TransformerEncoder(layer, 2), torch.ones(2, 3, 8), backward=torch.sum)
    page = open_file(tl.export.html(log, tmp_path / "report.html")).page
    # JupyterLab leaves a card so much of a window that is 760 pixels wide.
    card = f'<div style="width:620px">{log.card("log")}</div>'
    page.locator("main").evaluate(
        "(main, card) => main.insertAdjacentHTML('beforeend', card)", card
    )
    page.locator("details").evaluate_all("(all) => all.forEach((it) => { it.open = true })")
    for width in (1400, 1000, 760):
        page.set_viewport_size({"width": width, "height": 720})
        assert page.locator("div:has(> table), td").evaluate_all(WIDER_THAN_THEIR_BOX) == []
