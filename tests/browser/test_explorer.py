"""The explorer's graph and inspector in JupyterLab, checked against the trace in the kernel."""

import re
from xml.etree import ElementTree

import pytest
from PIL import Image
from playwright.sync_api import expect

import torchlens_nb as tl
from tests.browser.explorer import SETUP, View
from tests.graph.models import stack
from torchlens_nb.graph.search import search


@pytest.fixture(scope="module")
def notebook(lab_server):
    notebook = lab_server.open(SETUP, "None", "print(*range(99), sep='\\n')").run_all()
    yield notebook
    assert notebook.errors == []
    notebook.close()


@pytest.fixture
def show(notebook):
    def show(source="w = tl.explore(log); w"):
        notebook.set_source(1, source)
        view = View(notebook.run(1))
        expect(view.root.locator(".node").first).to_be_visible()
        return view

    return show


def test_open_a_module_click_an_op_and_read_its_value(notebook, show):
    view = show("log")
    expect(notebook.output(1)).to_contain_text("PROOF")
    view.open_the_first_mlp()
    index, value = view.hover()
    assert value == pytest.approx(notebook.evaluate(f"log['linear_2_3'].out{index}.item()"), 1e-7)
    view.root.locator(".inspector > .copy").get_by_role("button").click()
    assert notebook.page.evaluate("navigator.clipboard.readText()") == "log['linear_2_3'].out"


def test_it_opens_on_the_fault(show):
    view = show("tl.explore(stack(spoiled=4))")
    expect(view.selected).to_have_attribute("data-label", "linear_10_31")
    assert view.is_on_screen(view.selected)
    expect(view.root.locator(".wire.fault").first).to_have_attribute("data-edge", "31-32")
    expect(view.inspector).to_contain_text("3 NaN, first at [0, 0]: began here")


def test_a_failed_call_shows_its_error_and_its_operands(show):
    options = "options=tl.options.CaptureOptions(on_error='return')"
    view = show(f"tl.explore(tl.trace(torch.nn.Linear(4, 2), torch.ones(3, 5), {options}))")
    expect(view.inspector.locator("pre.error")).to_contain_text("RuntimeError: mat1 and mat2")
    expect(view.fact("0")).to_have_text("input_1 3×5 · float32")
    expect(view.fact("1")).to_have_text("weight 2×4 · float32")


def test_a_box_opens_in_place_and_the_view_follows_it_if_it_would_leave_the_screen(show):
    view = show()
    view.root.locator(".fold > .toggle").click()

    def top():
        box = view.node("h.1").locator(".body").bounding_box()
        return box["x"] + box["width"] / 2, box["y"]

    for label in ("h.5", "h.5.mlp", "h.5"):
        children = view.root.locator(".node").count()
        view.toggle(label)
        expect(view.root.locator(".node")).not_to_have_count(children)
        assert view.is_on_screen(view.node(label))
    view.search("h[1]")
    expect(view.selected).to_have_attribute("data-label", "h.1")
    view.toggle("h.1")
    expect(view.node("h.1.mlp")).to_be_visible()
    before = top()
    view.toggle("h.1")
    expect(view.node("h.1.mlp")).to_have_count(0)
    assert top() == pytest.approx(before, abs=2)


def test_a_search_hit_and_a_click_show_the_same_inspector(notebook, show):
    view = show()
    view.node("head").click()
    expect(view.fact("1")).to_contain_text("head.weight")
    clicked = view.inspector.locator(".facts").all_text_contents()
    copied = view.inspector.locator("> .copy code").inner_text()
    assert notebook.evaluate(f"torch.equal({copied}, log.output)")
    for query in ("head", copied):
        view.node("embed").click()
        expect(view.fact("1")).to_contain_text("embed.weight")
        view.search(query)
        expect(view.inspector.locator(".facts")).to_have_text(clicked)


def test_the_cause_and_the_source_come_first_and_layers_have_their_class(show):
    model = "torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Sequential(Log()))"
    log = "class Log(torch.nn.Module):\n    def forward(self, x): return x.log()"
    view = show(f"{log}\ntl.explore(tl.trace({model}, -torch.ones(2, 2)))")
    expect(view.inspector.locator(".cause")).to_contain_text("tanh_1_1[0, 0]")
    expect(view.inspector.locator(".source pre")).to_contain_text("x.log()")
    parts = (
        view.inspector.locator(it).bounding_box()["y"] for it in (".cause", ".source", ".value")
    )
    assert next(parts) < next(parts) < next(parts)
    expect(view.node("tanh_1_1").locator(".title")).to_contain_text("Tanh 0")


def test_a_finding_opens_on_its_op(show):
    loss = "lambda x: torch.nn.functional.cross_entropy(x.softmax(-1), torch.tensor([0, 1]))"
    twice = f"tl.trace({loss}, torch.randn(2, 4))"
    view = show(f"tl.explore({twice}.findings[0])")
    expect(view.selected).to_have_attribute("data-label", re.compile("softmax|cross_entropy"))
    expect(view.inspector).to_contain_text("double_softmax")


def test_a_busy_kernel_leaves_nothing_of_the_last_node_in_the_inspector(notebook, show, tmp_path):
    view, release = show(), tmp_path / "release"
    view.node("embed").click()
    expect(view.fact("1")).to_contain_text("embed.weight")
    notebook.evaluate(f"hold_up(w, {str(release)!r})")
    try:
        view.node("head").click()
        expect(view.root.locator(".kernel")).to_contain_text("Kernel busy")
        expect(view.inspector.locator("h2")).to_have_text("linear_14_44")
        expect(view.inspector).not_to_contain_text(re.compile("embed|linear_1_1"))
    finally:
        release.touch()
    expect(view.fact("1")).to_contain_text("head.weight")


def test_an_old_card_and_its_explorer_do_not_pass_for_the_new_trace(notebook, show):
    view = show("again = stack(2); display(again['head']); again")
    keys = notebook.output(1).locator(".torchlens-card code")
    expect(keys.first).to_contain_text("again[")
    notebook.set_source(2, "kept, again = again, stack(3)")
    notebook.run(2)
    expect(keys.filter(has_text="again[")).to_have_count(0)
    expect(keys.first).to_contain_text("kept[")
    expect(view.root.locator(".freed")).to_have_count(0)
    notebook.set_source(2, "del kept; print(*range(99), sep='\\n')")
    notebook.run(2)
    expect(keys.filter(has_not_text="…")).to_have_count(0)
    expect(notebook.output(1)).to_contain_text("again no longer holds this trace")
    expect(view.root.locator(".freed")).to_contain_text("no longer in memory")


def test_on_a_laptop_the_graph_begins_below_the_card_and_a_narrow_window_clips_nothing(
    notebook, show
):
    view, page = show("log"), notebook.page
    size = page.viewport_size
    card = notebook.output(1).locator(".torchlens-card").bounding_box()
    # Of a screen that is 768 pixels high, the browser and JupyterLab leave about 500.
    assert view.node("embed").bounding_box()["y"] - card["y"] < 420
    page.set_viewport_size({"width": 760, "height": 1000})
    view.search("h[2].mlp[0]")
    expect(view.fact("1")).to_contain_text("h.2.mlp.0.weight")
    overflowing = "(all) => all.filter((it) => it.scrollWidth > it.clientWidth + 1).length"
    parts = view.root.locator(".breadcrumbs, .breadcrumbs :last-child, .panel, .facts")
    assert parts.evaluate_all(overflowing) == 0
    page.set_viewport_size(size)


def test_selected_syncs_both_ways(notebook, show):
    view = show(
        "w = tl.explore(log); seen = []; w.observe(lambda c: seen.append(c.new), 'selected'); w"
    )
    view.node("head").click()
    expect(view.inspector.locator("h2")).to_have_text("linear_14_44")
    notebook.evaluate("setattr(w, 'selected', 'mul_5')")
    expect(view.selected).to_have_attribute("data-label", "mul_5_35")
    assert view.is_on_screen(view.selected)
    assert notebook.evaluate("seen") == ["linear_14_44", "mul_5_35"]
    expect(view.root.locator(".breadcrumbs button")).to_have_text(
        ["Stack", "h.0-5", "h.4", "mul_5_35"]
    )


def test_the_inspector_lists_arguments_writes_and_the_line(show):
    view = show("tl.explore(log['mul_1'])")
    expect(view.inspector.locator(".facts").first.locator("dd")).to_have_text(
        ["view_1_6 3×4 · float32", "input_2 3×1 · float32"]
    )
    expect(view.fact("Writes into")).to_contain_text("view_1_6")
    expect(view.inspector.locator("pre")).to_contain_text(".mul_(mask)")
    view.fact("Writes into").get_by_role("button").click()
    expect(view.fact("View of")).to_contain_text("linear_3_5")


def test_the_inspector_shows_placements_and_collectives(show):
    view = show("sharded = on_one_rank(); w = tl.explore(sharded['mul_1']); w")
    expect(view.fact("Placements")).to_have_text("Shard(dim=0); this is the local shard")
    view.search("func:all_reduce")
    expect(view.fact("Collective")).to_be_visible()


def test_a_refused_request_shows_in_the_inspector(notebook, show):
    view = show("w = tl.explore(log); w.max_message_bytes = 800; w")
    view.node("head").click()
    expect(view.inspector.locator(".error")).to_contain_text("over the transfer budget of 800")


def test_search_steps_and_clears(show):
    view = show()
    box, status = view.search("func:add"), view.root.locator(".search output")
    for key, label, text in [
        ("", "add_1_8", "1"),
        ("Enter", "add_2_15", "2"),
        ("Shift+Enter", "add_1_8", "1"),
    ]:
        if key:
            box.press(key)
        expect(view.selected).to_have_attribute("data-label", label)
        expect(status).to_have_text(f"{text} of 6")
    box.press("Escape")
    expect(box).to_have_value("")
    expect(status).to_be_empty()


def test_arrows_follow_edges_and_keys_stay_out_of_the_notebook(notebook, show):
    view = show()
    view.node("embed").click()
    for key, label in [("ArrowDown", r"\.\."), ("ArrowDown", "linear_14"), ("ArrowUp", r"\.\.")]:
        notebook.page.keyboard.press(key)
        expect(view.selected).to_have_attribute("data-label", re.compile(label))
    # In the notebook these would add a cell, cut one and turn one into Markdown.
    notebook.page.keyboard.type("bbxm")
    notebook.page.keyboard.press("Enter")
    expect(view.node("h.0")).to_be_visible()
    expect(notebook.page.locator(".jp-Notebook .jp-CodeCell")).to_have_count(3)


def test_the_wheel_scrolls_the_page_until_the_graph_is_clicked(notebook, show):
    view, mouse = show(), notebook.page.mouse
    surface, picture = view.root.locator(".surface"), view.root.locator(".picture")
    surface.hover(position={"x": 30, "y": 200})
    before = picture.bounding_box()
    scrolled = "([it, y]) => it.getBoundingClientRect().y < y - 20"
    mouse.wheel(0, 50)
    notebook.page.wait_for_function(scrolled, arg=[picture.element_handle(), before["y"]])
    assert picture.bounding_box()["width"] == pytest.approx(before["width"])
    surface.click(position={"x": 30, "y": 200})
    mouse.wheel(0, -200)
    grown = "([it, width]) => it.getBoundingClientRect().width > 1.2 * width"
    notebook.page.wait_for_function(grown, arg=[picture.element_handle(), before["width"]])

    left, corner = picture.bounding_box()["x"], surface.bounding_box()
    mouse.down()
    mouse.move(corner["x"] + 130, corner["y"] + 200)
    mouse.up()
    assert picture.bounding_box()["x"] == pytest.approx(left + 100, abs=2)
    view.press("Fit")
    assert picture.bounding_box()["width"] == pytest.approx(before["width"])


def test_views_hide_overlays_paint_and_cones_dim(show):
    view = show("tl.explore(log['layer_norm_2'])")
    view.press("Hide views")
    expect(view.node("view_2_13")).to_have_count(0)
    view.root.get_by_label("Overlay").select_option("FLOPs")
    expect(view.root.locator(".legend div").last).to_have_text("unknown")
    expect(view.node("h.1.mlp").locator(".subtitle")).to_have_text("384")
    expect(view.selected.locator(".body")).to_have_css("fill", 'url("#unknown")')
    view.press("Downstream")
    expect(view.node("h.0")).to_contain_class("dim")
    expect(view.node("h.2")).not_to_contain_class("dim")
    view.press("Upstream")
    expect(view.node("h.2")).to_contain_class("dim")


def test_expand_all_keeps_to_a_budget_and_the_minimap_moves_the_view(show):
    view = show("deep = stack(58); deep")
    view.press("Expand all")
    expect(view.root.locator(".notice")).to_contain_text("boxes are still closed")
    assert 300 < view.root.locator(".node").count() <= 400
    assert not view.is_on_screen(view.node("head"))
    view.root.get_by_label("Minimap").click(position={"x": 18, "y": 129})
    assert view.is_on_screen(view.node("head"))
    view.press("Collapse all")
    expect(view.root.locator(".node")).to_have_count(6)


def test_the_picture_saves_with_names_as_text(notebook, show):
    view = show(
        "tl.explore(tl.trace(lambda **named: named['<b>&'] + 1, **{'<b>&': torch.ones(1)}))"
    )

    def saved(kind):
        with notebook.page.expect_download() as download:
            view.press(kind)
        return download.value.path()

    svg = ElementTree.parse(saved("SVG")).getroot()
    assert {"<b>&", "add_1_1"} <= set(svg.itertext())
    assert Image.open(saved("PNG")).width == 2 * int(svg.get("width"))


def test_it_follows_the_theme_and_fills_the_screen(notebook, show):
    view = show()
    for theme in ("dark", "light"):
        notebook.set_theme(theme)
        expect(view.root).to_have_attribute("data-theme", theme)
    view.press("Full screen")
    expect(view.root).to_have_css("width", f"{notebook.page.viewport_size['width']}px")
    view.press("Full screen")
    expect(view.root).to_have_css("height", "620px")


def test_a_file_answers_as_the_kernel_does(show, open_file, tmp_path):
    log = stack(spoiled=4)
    live = show("spoiled = stack(spoiled=4); spoiled")
    offline = View(open_file(tl.export.html(log, tmp_path / "report.html")).page)
    queries = ["h.1", "relu", "is:nan shape:*x8", "module:block func:mul", "is:inplace module:h.2"]
    for query in [
        *queries,
        "dtype:float32 mask",
        "h.*.mlp",
        "self.h[3].norm",
        "log['add_2_15'].out",
    ]:
        found = search(log.recording, query, 0)
        for view in (live, offline):
            view.search(query)
            expect(view.root.locator(".search output")).to_have_text(f"1 of {found.total}")
            expect(view.inspector.locator("h2")).to_have_text(found.place.key)
        facts = live.inspector.locator(".facts").all_text_contents()
        expect(offline.inspector.locator(".facts")).to_have_text(facts)
    for view in (live, offline):
        view.press("Downstream")
        expect(view.root.locator(".notice")).to_be_visible()
        expect(view.node("embed").locator(".node")).to_contain_class("dim")
        expect(view.node("head").locator(".node")).not_to_contain_class("dim")
