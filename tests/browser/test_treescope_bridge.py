"""Treescope's renderings of our objects, as a browser shows them."""

import pytest
import torch
import treescope
from playwright.sync_api import expect

import torchlens_nb as tl


@pytest.fixture
def show(open_file, tmp_path):
    def show(value):
        path = tmp_path / "page.html"
        path.write_text(f'<meta charset="utf-8">{treescope.render_to_html(value)}', "utf-8")
        return open_file(path)

    tl.bridge.treescope.register()
    yield show
    tl.bridge.treescope.unregister()


def test_a_nested_trace_unfolds_to_keys_that_can_be_copied(show):
    tab = show({"run": tl.trace(torch.log, -torch.ones(2))})
    key = tab.page.get_by_text("['run']['log_1_1']", exact=True)
    # Treescope opens an only child by itself.
    expect(tab.page.get_by_text("PROOF recorded to the end")).to_be_visible()
    expect(key).to_be_hidden()
    tab.page.get_by_text("keys, shown 3 of 3").click()
    expect(key).to_be_visible()
    tab.page.locator(""".copybutton[data-copy="['run']['log_1_1']"]""").click()
    assert tab.page.evaluate("navigator.clipboard.readText()") == "['run']['log_1_1']"
    assert tab.errors == []


def test_the_frame_of_a_top_level_card_keeps_the_height_of_the_card(show):
    page = show(tl.trace(torch.relu, torch.ones(2))).page
    expect(page.frame_locator("iframe").get_by_text("PROOF")).to_be_visible()
    page.wait_for_function(
        "frame => frame.style.height", arg=page.locator("iframe").element_handle()
    )
    assert page.locator("iframe").bounding_box()["height"] < 300
