"""The report in Chromium, opened through file://, with JavaScript and without."""

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

import torchlens_nb as tl
from tests.browser.explorer import View
from tests.export.runs import RETURN, pixels_of, run

SECTIONS = ["Graph", "Summary", "Modules", "Ops", "Arrays", "Manifest"]
with_and_without_script = pytest.mark.parametrize("javascript", [True, False])


@pytest.fixture
def open_report(open_file, tmp_path):
    """Gives the page of a trace's report, and checks afterwards that it stayed quiet."""
    tabs = []

    def open_report(log, javascript=True, theme="light", graph="collapsed", **options):
        options = tl.options.HtmlReportOptions(**options)
        path = tl.export.html(log, tmp_path / f"{len(tabs)}.html", graph=graph, options=options)
        tabs.append(open_file(path, javascript=javascript, theme=theme))
        return tabs[-1].page

    yield open_report
    for tab in tabs:
        assert [url for url in tab.requests if not url.startswith("data:")] == []
        assert tab.errors == []


def node(page, label):
    return page.locator(f'#graph .node[data-label="{label}"]')


def selected(page):
    return page.locator(".inspector h2")


@with_and_without_script
@pytest.mark.parametrize("fault", [None, "nan", "shape"])
def test_every_outcome_reads(open_report, fault, javascript):
    log = run(fault)
    page = open_report(log, javascript)
    expect(page.locator("section > h2")).to_have_text(SECTIONS)
    expect(node(page, "input_1")).to_be_visible()
    expect(page.locator("#static-graph")).to_have_count(0 if javascript else 1)
    page.get_by_role("link", name="Manifest").click()
    expect(page.locator("#manifest > h2")).to_be_in_viewport()
    expect(page.locator("h1")).to_be_in_viewport()
    expect(page.locator("h1")).to_contain_text(str(log.health).splitlines()[0])


@pytest.mark.parametrize("fault", [None, "nan"])
@pytest.mark.parametrize("width", [1400, 760])
def test_the_graph_begins_on_the_first_screen_of_a_laptop(open_report, fault, width):
    page = open_report(run(fault))
    page.set_viewport_size({"width": width, "height": 720})
    expect(page.locator("#tl-app")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_a_nan_report_is_red_on_its_first_screen(open_report, theme):
    def is_red(page):
        shot = page.screenshot(clip={"x": 2, "y": 2, "width": 1, "height": 1})
        red, green, _ = pixels_of(shot)[0, 0].tolist()
        return red > 2 * green

    assert is_red(open_report(run("nan"), False, theme))
    assert not is_red(open_report(run(), False, theme))


def test_without_script_the_graph_scrolls_and_links_to_the_rows(open_report):
    page = open_report(run("nan"), javascript=False)
    page.set_viewport_size({"width": 900, "height": 600})
    page.get_by_role("link", name="Go to the fault").click()
    expect(node(page, "linear_5_9")).to_be_in_viewport(ratio=1)
    expect(node(page, "input_1")).not_to_be_in_viewport()
    node(page, "linear_5_9").click()
    expect(page.locator("tr:target")).to_contain_text("2 NaN")
    expect(page.locator("#op-linear_5_9")).to_be_in_viewport()


def test_the_explorer_starts_at_the_fault_with_its_thumbnail(open_report):
    page = open_report(run("nan"))
    page.get_by_role("link", name="See it in the graph").click()
    expect(node(page, "linear_5_9")).to_be_in_viewport()
    expect(selected(page)).to_have_text("linear_5_9")
    expect(page.locator(".inspector img")).to_have_attribute("alt", "Heatmap of linear_5_9")
    expect(page.locator(".inspector")).to_contain_text("x + self.mlp(x)")
    page.locator(".inspector").get_by_role("button", name="blocks.2.mlp.0.weight").click()
    expect(page.locator(".inspector")).to_contain_text("1 NaN of 64")
    page.locator("#op-input_1 td").first.click()
    expect(page.locator(".inspector")).to_contain_text("This value is not embedded")


def test_the_selection_stays_in_view_when_the_window_narrows(open_report):
    page = open_report(run("nan"))
    view, selection = View(page), node(page, "linear_5_9")
    selection.hover()
    page.mouse.down()
    page.mouse.move(120, selection.bounding_box()["y"])
    page.mouse.up()
    assert view.is_on_screen(selection)
    page.set_viewport_size({"width": 760, "height": 1000})
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    assert view.is_on_screen(selection)


def test_the_explorer_searches_pans_and_zooms(open_report):
    page = open_report(run())
    page.get_by_role("link", name="Graph", exact=True).click()
    expect(node(page, "tanh_1_2")).to_have_count(0)
    page.get_by_label("Search").fill("func:tanh")
    expect(page.locator(".search output")).to_have_text("1 of 4")
    expect(node(page, "tanh_1_2")).to_be_in_viewport()

    moved = node(page, "tanh_1_2")
    moved.hover()
    before = moved.bounding_box()
    page.mouse.down()
    page.mouse.move(before["x"] + before["width"] / 2 + 100, before["y"] + before["height"] / 2)
    page.mouse.up()
    assert moved.bounding_box()["x"] == pytest.approx(before["x"] + 100, abs=2)
    page.keyboard.down("Control")
    page.mouse.wheel(0, -30)
    page.wait_for_function(
        "([node, width]) => node.getBoundingClientRect().width > 1.1 * width",
        arg=[moved.element_handle(), before["width"]],
    )


def test_a_box_opens_from_the_embedded_data(open_report):
    page = open_report(run("nan"))
    page.get_by_role("link", name="Graph", exact=True).click()
    expect(node(page, "add_2_8")).to_have_count(0)
    node(page, "blocks.1").dblclick()
    expect(node(page, "add_2_8")).to_be_visible()


def test_the_tables_select_in_the_explorer(open_report):
    page = open_report(run())
    page.locator("#op-tanh_4_14 td").first.click()
    expect(selected(page)).to_have_text("tanh_4_14")
    expect(node(page, "tanh_4_14")).to_be_in_viewport()
    page.locator("#modules").get_by_text("blocks.1.mlp", exact=True).click()
    expect(selected(page)).to_have_text("blocks.1.mlp")


def test_the_explorer_opens_as_far_as_the_picture_it_replaces(open_report):
    page = open_report(run(), graph="flat")
    for label in ("tanh_1_2", "tanh_4_14"):
        expect(node(page, label)).to_have_count(1)


def test_past_its_budget_the_explorer_still_draws_and_says_what_it_lacks(open_report):
    page = open_report(run("nan"), max_explorer_ops=5)
    expect(node(page, "linear_5_9")).to_be_visible()
    page.get_by_label("Search").fill("tanh")
    expect(page.locator(".search output")).to_contain_text("too large")


@pytest.mark.parametrize("share_safe", [False, True])
def test_a_bad_gradient_in_the_explorer(open_report, share_safe):
    x = torch.tensor([0.0, 4.0], requires_grad=True)
    log = tl.trace(lambda x: x.sqrt().sum(), x, backward=True)
    page = open_report(log, share_safe=share_safe)
    expect(page.locator(".inspector")).to_contain_text("Its derivative made a NaN or infinite")
    expect(page.locator(".inspector img")).to_have_count(0 if share_safe else 2)


@with_and_without_script
def test_names_and_messages_stay_text(open_report, javascript):
    markup = """</script><!--<script></title></pre>"'><img id=made src=x>&amp;"""

    class Fails(nn.Module):
        def forward(self, x):
            raise ValueError(x.log().shape and markup)

    Fails.__name__ = markup
    model = nn.Sequential()
    model.add_module(markup, Fails())
    page = open_report(tl.trace(model, -torch.ones(2), options=RETURN), javascript)
    expect(node(page, "log_1_1")).to_be_visible()
    for place in ("h1", "#verdict pre >> nth=0", "#modules", "#op-log_1_1", "#manifest"):
        expect(page.locator(place)).to_contain_text(markup)
    assert markup in page.title()
    expect(page.locator("#made")).to_have_count(0)


def test_only_our_script_may_run(open_file, tmp_path):
    path = tl.export.html(run(), tmp_path / "report.html")
    added = '<script>document.title = "ran"</script><img src="beside.png"></body>'
    path.write_text(path.read_text("utf-8").replace("</body>", added), "utf-8")
    tab = open_file(path)
    expect(tab.page.locator(".explorer")).to_be_visible()
    assert tab.page.title().startswith("Net: Healthy")
    assert ["Content Security Policy" in error for error in tab.errors] == [True, True]
