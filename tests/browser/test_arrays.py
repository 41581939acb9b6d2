"""The array viewer in JupyterLab, checked against the tensors in the kernel."""

import re

import pytest
from playwright.sync_api import expect

SOURCE = """
import math, torch, torchlens_nb as tl
from tests.browser.explorer import hold_up
from torch.nn.functional import scaled_dot_product_attention as attend

torch.manual_seed(0)
cube = torch.randn(5, 6, 7)
large = torch.ones(3000, 3000)
large[2000, 500], large[100, 2900] = math.nan, 70
image = torch.zeros(3, 32, 32)
image[0, :, :16] = image[2, :, 16:] = 1
q = torch.randn(1, 2, 17, 8)
log = tl.trace(lambda q: attend(q, q, q).square().sum(), q, backward=True)
fused = log["scaled_dot_product_attention_1"]
tokens = [f"<b>{at}" for at in range(17)]
"""
MAGENTA = [230, 0, 160]


@pytest.fixture(scope="module")
def notebook(lab_server):
    notebook = lab_server.open(SOURCE, "None")
    notebook.run(0)
    yield notebook
    assert notebook.errors == []
    notebook.close()


class Viewer:
    def __init__(self, notebook, arguments):
        notebook.cell(1).get_by_role("textbox").first.fill(f"w = tl.explore({arguments}); w")
        self.notebook, self.root = notebook, notebook.run(1).locator(".array-viewer")
        self.canvas = self.root.locator("canvas")

    def press(self, name):
        self.root.get_by_role("button", name=name, exact=True).click()

    def drawn(self):
        self.notebook.page.evaluate("new Promise(requestAnimationFrame)")
        expect(self.canvas).to_have_attribute("aria-busy", "false")
        expect(self.root.locator(".array-summary")).to_have_attribute("aria-busy", "false")
        self.notebook.page.evaluate("new Promise(requestAnimationFrame)")
        return self

    def reading(self):
        value = self.root.locator(".array-value").inner_text()
        return self.root.locator(".array-index").inner_text(), value

    def hover(self, x, y):
        self.drawn().canvas.hover(position={"x": x, "y": y})
        return self.reading()

    def expression(self):
        self.root.locator(".array-slice").get_by_role("button").click()
        return self.notebook.page.evaluate("navigator.clipboard.readText()")

    def pixels(self, colour):
        """How many pixels have exactly this colour."""
        return self.drawn().canvas.evaluate(
            """(canvas, colour) => {
                const { data } = canvas.getContext("2d")
                    .getImageData(0, 0, canvas.width, canvas.height);
                return data.filter((_, at) =>
                    at % 4 === 3 && colour.every((part, i) => data[at - 3 + i] === part)).length;
            }""",
            colour,
        )


def test_hover_gives_the_tensors_value_whatever_the_axes(notebook):
    viewer = Viewer(notebook, "cube")

    def check(x, y, pattern):
        index, value = viewer.hover(x, y)
        assert re.fullmatch(pattern, index)
        assert notebook.evaluate(f"bool(cube{index} == {value})")

    viewer.root.get_by_label("Index on axis 0").fill("3")
    check(100, 160, r"\[3, 2, 1\]")
    assert viewer.expression().endswith("[3, :, :]")
    viewer.root.get_by_label("Role of axis 2").select_option("rows")
    check(100, 160, r"\[3, 1, 2\]")
    viewer.root.get_by_label("Role of axis 0").select_option("grid")
    check(20, 35, r"\[0, 0, 0\]")


def test_one_nan_shows_when_pooled_and_the_buttons_go_to_it(notebook):
    viewer = Viewer(notebook, "large").drawn()
    expect(viewer.root).to_contain_text("Pooled")
    assert viewer.pixels(MAGENTA) > 0
    viewer.press("non-finite")
    expect(viewer.root.locator(".array-reading")).to_have_text("[2000, 500] nan")
    expect(viewer.root).not_to_contain_text("Pooled")
    cut = viewer.expression().removeprefix("large")
    assert notebook.evaluate(f"[int(large{cut}.isnan().sum()), large{cut}.numel() < 400]") == [1, 1]
    viewer.press("max")
    expect(viewer.root.locator(".array-reading")).to_have_text("[100, 2900] 70.0")
    viewer.canvas.press("ArrowDown")
    expect(viewer.root.locator(".array-reading")).to_have_text("[101, 2900] 1.0")


def test_the_wheel_zooms_only_after_a_click_and_the_theme_is_followed(notebook):
    viewer, mouse = Viewer(notebook, "large"), notebook.page.mouse
    slice_text = viewer.root.locator(".array-slice")
    viewer.hover(200, 200)
    mouse.wheel(0, -300)
    viewer.drawn()
    expect(slice_text).not_to_contain_text(":")
    viewer.canvas.click(position={"x": 200, "y": 200})
    mouse.wheel(0, -300)
    expect(slice_text).to_contain_text(":")
    viewer.press("Fit")
    notebook.set_theme("dark")
    expect(notebook.output(1).locator(".explorer")).to_have_attribute("data-theme", "dark")
    assert viewer.pixels(MAGENTA) == 0 < viewer.pixels([255, 79, 195])
    notebook.set_theme("light")


def test_three_planes_are_a_colour_image(notebook):
    viewer = Viewer(notebook, "image")
    assert viewer.pixels([255, 0, 0]) == pytest.approx(viewer.pixels([0, 0, 255]), rel=0.02)
    assert viewer.pixels([255, 0, 0]) > 10_000
    assert viewer.hover(40, 40)[1] == "1.0, 0.0, 0.0"


def test_attention_tokens_patches_and_the_gradient(notebook):
    viewer = Viewer(notebook, "fused, tokens=tokens")

    def check(tensor):
        index, value = viewer.hover(90, 90)
        assert notebook.evaluate(f"float({tensor}{index})") == pytest.approx(float(value), 1e-5)
        return index

    viewer.root.get_by_label("Index on axis 1").fill("1")
    viewer.press("Attention")
    expect(viewer.root).to_contain_text("reconstructed")
    _, head, query, key = eval(check("fused.attention_pattern()"))
    assert head == 1
    expect(viewer.root.locator(".array-reading")).to_contain_text(f"<b>{query} → <b>{key}")
    viewer.root.get_by_label("Role of keys").select_option("patches")
    expect(viewer.root).to_contain_text("4 × 4 patches")
    check(viewer.expression().rpartition("[")[0])
    viewer.press("patches")
    viewer.press("Gradient")
    expect(viewer.root.locator(".array-slice")).to_contain_text(".grad")
    check("fused.grad")


def test_enlarging_keeps_the_place_and_escape_ends_it(notebook):
    viewer = Viewer(notebook, "fused")
    viewer.root.get_by_label("Index on axis 1").fill("1")
    viewer.press("Enlarge")
    assert viewer.root.bounding_box()["width"] > 1200
    assert viewer.hover(100, 100)[0].startswith("[0, 1, ")
    notebook.page.keyboard.press("Escape")
    expect(viewer.root.get_by_role("button", name="Enlarge")).to_be_visible()


def test_a_value_that_is_not_there_says_why(notebook):
    viewer = Viewer(notebook, "torch.empty(3, device='meta')")
    expect(viewer.root).to_contain_text("meta device has a shape but no values")


def test_a_sliding_index_asks_only_for_where_it_ends(notebook):
    viewer = Viewer(notebook, "torch.arange(200).view(-1, 1, 1).expand(-1, 4, 4) + 2**60").drawn()
    notebook.evaluate("(sent := []) or w.on_msg(lambda _, message, __: sent.append(message))")
    viewer.root.get_by_label("Slide axis 0").evaluate(
        """async (slider) => {
            for (let at = 1; at < 200; at++) {
                slider.value = at;
                slider.dispatchEvent(new Event("input"));
                await Promise.resolve();
            }
        }"""
    )
    assert viewer.hover(40, 40) == ("[199, 0, 0]", str(2**60 + 199))
    assert 0 < notebook.evaluate("len(sent)") < 10


def test_a_slice_that_has_not_come_says_so_and_then_arrives(notebook):
    viewer = Viewer(notebook, "cube").drawn()
    release = notebook.path.with_suffix(".release")
    notebook.evaluate(f"hold_up(w, {str(release)!r})")
    viewer.root.get_by_label("Index on axis 0").fill("2")
    expect(viewer.root.get_by_text("Waiting for the kernel")).to_have_css("opacity", "1")
    release.touch()
    assert viewer.hover(40, 40)[0] == "[2, 0, 0]"
    expect(viewer.root.get_by_text("Waiting for the kernel")).to_have_count(0)


def test_each_sample_has_its_own_tokens(notebook):
    viewer = Viewer(notebook, "cube[:2, :3], tokens=[['a', 'b', 'c'], ['d', 'e', 'f']]")
    for sample, token in enumerate("ad"):
        viewer.root.get_by_label("Index on samples").fill(str(sample))
        assert viewer.hover(60, 25)[0] == f"[{sample}, 0, 0]"
        expect(viewer.root.locator(".array-reading > div")).to_have_text(token)
    viewer = Viewer(notebook, "cube[:2, :3], tokens=['a', 'b', 'c']")
    expect(viewer.root.locator(".array-note")).to_contain_text("only the first sample")
    viewer.root.get_by_label("Index on samples").fill("1")
    viewer.hover(60, 25)
    expect(viewer.root.locator(".array-reading > div")).to_have_count(0)


def test_three_planes_of_noise_open_as_a_heatmap_with_its_scale(notebook):
    viewer = Viewer(notebook, "torch.randn(3, 400, 400).clamp(-2, 2)").drawn()
    expect(viewer.root.get_by_label("Role of axis 0")).to_have_value("index")
    expect(viewer.root.locator(".array-ramp")).to_have_text("-22")


def test_a_difference_within_the_tolerance_is_pale(notebook):
    pair = "(tl.trace(torch.sin, cube + shift) for shift in (0, 1e-7))"
    viewer = Viewer(notebook, f"tl.compare(*{pair})")
    notebook.evaluate("setattr(w, 'selected', 'sin_1_1')")
    expect(viewer.root.locator(".array-note")).to_contain_text("within the tolerance")
    strongest = [33, 84, 150], [166, 68, 24]
    assert sum(map(viewer.pixels, strongest)) == 0
    viewer.root.get_by_label("Colours").select_option("linear")
    assert sum(map(viewer.pixels, strongest)) > 0
