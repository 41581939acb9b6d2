"""What the explorer shows stays true as the notebook moves on, and can be found.

All of it runs in one notebook, which has not loaded the extension until the last tests do.
"""

import re
from xml.etree import ElementTree

import pytest
from PIL import Image
from playwright.sync_api import expect

import torchlens_nb as tl
from tests.browser.explorer import View
from tests.browser.harness import VIEWPORT, code_cell
from tests.browser.test_arrays import Viewer
from tests.graph.models import stack
from torchlens_nb.graph.search import search

SOURCE = """
import asyncio, math, numpy, torch, torchlens_nb as tl
from ipywidgets.widgets.widget import _instances
from torch.nn.functional import scaled_dot_product_attention as attend
from tests.graph.models import Stack, stack

class Attend(torch.nn.Module):
    def forward(self, q):
        return attend(q, q, q).flatten(2).sum(1)

q = torch.randn(1, 4, 17, 16)
heads = tl.trace(torch.nn.Sequential(Attend()), q, backward=torch.sum)
fused = heads["scaled_dot_product_attention_1"]
"""
LIST_REQUESTS = """() => {
    const asked = (window.asked = []);
    const { kernel } = jupyterapp.shell.currentWidget.sessionContext.session;
    kernel.anyMessage.connect((_, { msg }) => {
        const batch = msg.channel === "shell" && msg.content.data?.content?.batch;
        if (batch) asked.push(batch.map(({ request }) => request.type));
    });
}"""
SHOWN, OTHER = 1, 2


@pytest.fixture(scope="module")
def notebook(lab_server):
    notebook = lab_server.open(SOURCE, "None", code_cell("None", raises=True), fresh=True)
    notebook.run(0)
    yield notebook
    notebook.close()


@pytest.fixture
def run(notebook):
    def run(source, cell=OTHER):
        notebook.set_source(cell, source)
        return notebook.run(cell)

    return run


@pytest.fixture
def show(run):
    def show(source):
        view = View(run(source, SHOWN))
        expect(view.root.locator(".node").first).to_be_visible()
        return view

    return show


def test_an_expression_follows_the_variable_and_never_names_another_trace(notebook, run, show):
    view = show("log = kept = stack(); tl.explore(log['head'])")
    expression = view.root.locator(".array-slice code")
    expect(expression).to_have_text("log['linear_14_44'].out")
    run("log = stack(1)")
    expect(expression).to_have_text("kept['linear_14_44'].out")
    run("del kept")
    expect(expression).to_have_text("…['linear_14_44'].out")
    expect(view.inspector).to_contain_text("No variable is known to hold this trace")
    view.press("Put it in a variable")
    expect(expression).to_have_text("trace_1['linear_14_44'].out")
    index, value = view.hover()
    assert value == pytest.approx(notebook.evaluate(f"{expression.inner_text()}{index}.item()"))


@pytest.mark.parametrize("write", ["t.add_(5)", "t.numpy()[:] = 5", "t.data = t + 5"])
def test_a_write_to_the_tensor_redraws_it(notebook, run, write):
    run("t = torch.zeros(4, 4)")
    viewer = Viewer(notebook, "t").drawn()
    run(f"{write};")
    expect(viewer.root.locator(".array-stats")).to_contain_text("max 5")
    expect(viewer.root).to_contain_text("changed since it was opened")
    assert viewer.expression() == "t"


def test_a_write_between_cells_is_noticed_on_hover(notebook, run):
    run("t = numpy.zeros((4, 4))")
    viewer = Viewer(notebook, "t").drawn()
    notebook.evaluate("t.fill(7)")
    viewer.canvas.hover(position={"x": 40, "y": 40})
    expect(viewer.root.locator(".array-stats")).to_contain_text("max 7")


def test_a_saturated_float8_is_a_value_and_a_white_image_is_white(notebook):
    viewer = Viewer(notebook, "torch.tensor([-448.0, 1]).to(torch.float8_e4m3fn)").drawn()
    expect(viewer.root.locator(".array-stats")).to_contain_text("min -448")
    expect(viewer.root).not_to_contain_text("masked")
    assert Viewer(notebook, "torch.ones(3, 32, 32)").pixels([255, 255, 255]) > 10_000


def test_patches_the_tab_and_the_head_each_stay_where_they_belong(show):
    view = show("tl.explore(fused, tokens=['a', 'b'])")
    expect(view.inspector).to_contain_text("tokens are not shown: no axis has 2 positions")
    view.root.get_by_label("Index on axis 1").fill("2")
    view.press("Attention")
    expression = view.root.locator(".array-slice code")
    chosen = re.compile(r"attention_pattern\(\)\[0, 2, :, :\]")
    expect(expression).to_have_text(chosen)
    view.root.get_by_role("tab", name="Notes").click()
    view.root.get_by_role("tab", name="Inspector").click()
    expect(expression).to_have_text(chosen)
    view.root.locator(".breadcrumbs button").nth(1).click()
    expect(expression).to_contain_text("heads['0'].out")
    view.node("scaled_dot_product_attention_1_1").click()
    expect(expression).to_have_text(chosen)

    view.root.get_by_label("Role of keys").select_option("patches")
    expect(view.inspector).to_contain_text("4 × 4 patches")
    view.press("Value")
    expect(expression).to_have_text(re.compile(r"\.out\[0, 2, :, :\]"))


def test_half_a_surrogate_pair_is_a_label_like_any_other(notebook):
    viewer = Viewer(notebook, "torch.eye(2), tokens=['a', chr(0xD83D)]")
    viewer.hover(40, 110)
    expect(viewer.root.locator(".array-reading")).to_contain_text("? → a")


def test_the_slice_with_the_nan_opens_and_the_whole_count_stays(notebook, run, show):
    run("t = torch.ones(200, 4, 5); t[0, 0, 0], t[150, 1, 1] = -math.inf, math.nan")
    viewer = Viewer(notebook, "t")
    box = viewer.root.get_by_label("Index on axis 0")
    expect(box).to_have_value("150")
    viewer.root.get_by_label("Role of axis 0").select_option("grid")
    box.select_text()
    box.press_sequentially("70")
    expect(box).to_have_value("70")
    expect(viewer.root).to_contain_text("64 to 127")
    expect(viewer.root.locator(".array-whole")).to_have_text("Whole tensor: 1 NaN, 1 -inf")

    view = show(
        "t = torch.ones(4, 5, 6); t[2, 0, 0] = 0\n"
        "tl.explore(tl.trace(torch.sqrt, t, backward=torch.sum)['input_1'])"
    )
    expect(view.root.locator(".array-whole")).to_have_text("Whole tensor: no NaN or infinity")
    view.press("Gradient")
    expect(view.root.locator(".array-whole")).to_have_text("Whole tensor: 1 +inf")
    expect(view.root.get_by_label("Index on axis 0")).to_have_value("2")


def test_a_zero_gradient_and_an_uncalled_module_are_explained(show):
    view = show(
        "net = Stack(1); net.spare = torch.nn.Linear(3, 3)\n"
        "tiny = lambda out: (out * 1e-30 * 1e-30).sum()\n"
        "tl.explore(tl.trace(net, torch.ones(3, 2), torch.ones(3, 1), backward=tiny))"
    )
    expect(view.fact("Parameters")).to_contain_text("133; 12 of them were not read here")
    view.root.get_by_role("tab", name="Gradients").click()
    expect(view.root.locator(".gradient-plot")).to_contain_text("underflowed")
    expect(view.root.locator(".gradient .zero").first).to_be_visible()


def test_any_mix_of_terms_finds_the_same_in_a_widget_and_a_file(show, open_file, tmp_path):
    log = stack(spoiled=4)
    live = show("tl.explore(stack(spoiled=4))")
    offline = View(open_file(tl.export.html(log, tmp_path / "report.html")).page)
    queries = ["module:h.3 relu", "mlp.2.bias", "module:h.3 mlp", "h.3 func:add", "weight is:nan"]
    for query in [*queries, "sequential h.2.mlp.0.weight[0, 0] func:linear shape:8x*"]:
        found = search(log.recording, query, 0)
        for view in (live, offline):
            view.search(query)
            expect(view.inspector.locator("h2")).to_have_text(found.place.key)
            expect(view.root.locator(".search output")).to_have_text(f"1 of {found.total}")


def test_the_function_leads_and_a_saved_picture_has_the_legend(notebook, show):
    view = show("tl.explore(stack()['view_2'])")
    expect(view.selected.locator(".counters")).to_have_text("_2_13")
    view.root.get_by_label("Overlay").select_option("FLOPs")
    legend = view.root.locator(".legend > *").all_text_contents()

    def saved(kind):
        with notebook.page.expect_download() as download:
            view.press(kind)
        return download.value.path()

    svg = ElementTree.parse(saved("SVG")).getroot()
    assert legend[0] == "FLOPs"
    assert [text.text for text in svg.findall("{*}text")] == legend
    assert Image.open(saved("PNG")).height == 2 * int(svg.get("height"))


def test_escape_a_double_click_and_a_notice_do_what_they_say(notebook, show):
    view = show("tl.explore(stack(58))")
    view.root.locator(".fold > .toggle").dblclick()
    view.node("linear_1_1").dispatch_event("click")
    expect(view.inspector.locator("h2")).to_have_text("linear_1_1")
    expect(view.root.locator(".fold.open")).to_have_count(1)
    view.press("Upstream")
    expect(view.root.locator(".notice")).to_contain_text("Upstream")
    notebook.page.keyboard.press("Escape")
    expect(view.root.locator(".notice")).to_have_count(0)
    view.press("Expand all")
    expect(view.root.locator(".notice")).to_contain_text("Stopped near")
    view.press("Collapse all")
    expect(view.root.locator(".notice")).to_have_count(0)


@pytest.mark.parametrize("key", ["embed", "h.0"])
def test_a_click_reaches_its_heatmap_with_one_message(notebook, show, key):
    view = show("tl.explore(stack(2))")
    notebook.page.evaluate(LIST_REQUESTS)
    view.node(key).click()
    expect(view.root.locator("canvas")).to_have_attribute("aria-busy", "false")
    expect(view.root.locator(".array-summary")).to_have_attribute("aria-busy", "false")
    needed = ["graph_details", "array_info", "array_tile", "array_summary"]
    assert notebook.page.evaluate("asked") == [needed]


def test_a_large_trace_shows_first_and_gets_its_totals_after(notebook, show):
    view = show(
        "from unittest.mock import patch\n"
        "with patch('torchlens_nb.explorer.widget.TOTALS_AT_ONCE', 10):\n"
        "    w = tl.explore(stack(2))\n"
        "w"
    )
    assert notebook.evaluate("[w.opening['lacks_totals'], 'params' in w.opening['root']]") == [1, 0]
    expect(view.fact("Parameters")).to_have_text("205")
    view.root.get_by_label("Overlay").select_option("Parameters")
    expect(view.node("h.1").locator(".subtitle")).to_have_text("84")


def test_a_refused_setting_does_not_stop_the_extension_loading(notebook, run):
    run("%load_ext torchlens_nb\n%config TorchLens.height = 5\n%unload_ext torchlens_nb")
    expect(run("%load_ext torchlens_nb")).to_contain_text("TorchLens.height cannot be 5")
    assert notebook.evaluate("tl.explore(q).height") == 620


def test_the_cell_magic_awaits_on_the_kernels_own_loop(notebook, run):
    run("%load_ext torchlens_nb\nloop = asyncio.get_running_loop()")
    body = (
        "done = loop.create_future()\nloop.call_soon(done.set_result, q.sin())\n(await done).cos()"
    )
    expect(run(f"%%torchlens waited\n{body};")).to_contain_text("Healthy")
    assert notebook.evaluate("[op.label for op in waited][-2:]") == ["sin_1_1", "cos_1_2"]
    assert notebook.evaluate("waited.output.equal(q.sin().cos())")


@pytest.mark.parametrize("source", ["log = stack(1); log", "w = tl.explore(stack(1)); w"])
def test_running_a_cell_again_closes_the_widget_that_it_replaces(notebook, run, source):
    run("%load_ext torchlens_nb\nw = None")
    run(source, SHOWN)
    count = notebook.evaluate("len(_instances)")
    for _ in range(3):
        view = View(notebook.run(SHOWN))
    assert notebook.evaluate("len(_instances)") == count
    view.node("head").click()
    expect(view.root.locator("canvas")).to_be_visible()


def test_deleting_a_cell_closes_its_widget(notebook, run):
    run("None")
    count = notebook.evaluate("len(_instances)")
    notebook.command("notebook:insert-cell-below")
    run("tl.explore(q)", OTHER + 1)
    assert notebook.evaluate("len(_instances)") > count
    notebook.command("notebook:delete-cell")
    run("None")
    assert notebook.evaluate("len(_instances)") == count


def test_at_phone_width_nothing_overflows_or_is_covered(notebook, run, show):
    run("%load_ext torchlens_nb")
    view = show("stack()")
    notebook.page.set_viewport_size({"width": 480, "height": 900})
    try:
        view.root.get_by_label("Overlay").select_option("FLOPs")
        card = notebook.output(SHOWN).locator(".torchlens-card")
        assert card.evaluate("card => card.scrollWidth <= card.clientWidth")
        graph, legend = (view.root.locator(part).bounding_box() for part in (".surface", ".legend"))
        assert legend["y"] >= graph["y"] + graph["height"] - 1
    finally:
        notebook.page.set_viewport_size(VIEWPORT)


def test_a_reopened_notebook_says_what_to_do(notebook, run, show):
    run("%load_ext torchlens_nb")
    show("stack()")
    expect(run("tl.explore(q)").locator("canvas")).to_be_visible()
    reminders = notebook.page.get_by_text("Run this cell again to open the explorer")
    expect(reminders).to_have_count(2)
    expect(reminders.filter(visible=True)).to_have_count(0)
    notebook.save()
    notebook.evaluate("[widget.close() for widget in list(_instances.values())]")
    notebook.page.reload()
    expect(reminders.filter(visible=True)).to_have_count(2, timeout=120_000)
