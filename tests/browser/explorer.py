"""One explorer on a page, whichever host shows it."""

import time
from pathlib import Path

from playwright.sync_api import expect

SETUP = """
%load_ext torchlens_nb
import torch, torchlens_nb as tl
from tests.browser.explorer import hold_up
from tests.graph.models import on_one_rank, stack
log = stack()
"""


def hold_up(widget, release):
    """In the kernel: makes a widget answer only once the file `release` exists."""

    def answer(request, plain=widget.answer):
        while not Path(release).exists():
            time.sleep(0.02)
        return plain(request)

    widget.answer = answer


class View:
    def __init__(self, parent):
        self.root = parent.locator(".explorer")
        self.selected = self.root.locator(".node.selected")
        self.inspector = self.root.locator(".inspector")

    def node(self, label):
        return self.root.locator(f"[data-label='{label}']")

    def toggle(self, label):
        self.node(label).locator(".toggle").click()

    def press(self, name):
        self.root.get_by_role("button", name=name, exact=True).first.click()

    def fact(self, name):
        return self.inspector.locator(f"dt:text-is('{name}') + dd")

    def search(self, query):
        box = self.root.get_by_label("Search")
        box.focus()
        # In one step, or on a slow machine the pause after typing would already find the first.
        box.evaluate(
            """(box, query) => {
                box.value = query;
                box.dispatchEvent(new Event("input"));
                box.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter" }));
            }""",
            query,
        )
        return box

    def is_on_screen(self, node):
        inner, outer = node.bounding_box(), self.root.locator(".surface").bounding_box()
        sides = (("x", "width"), ("y", "height"))
        return all(0 <= inner[at] - outer[at] <= outer[size] - inner[size] for at, size in sides)

    def open_the_first_mlp(self):
        """Clicks its way to `linear_2_3` in a trace of `Stack`."""
        self.root.locator(".fold > .toggle").click()
        self.node("h.0").dblclick()
        self.press("Fit")
        self.toggle("h.0.mlp")
        self.node("linear_2_3").click()
        expect(self.inspector.locator("h2")).to_have_text("linear_2_3")

    def hover(self):
        """The index and the value of a cell of the heatmap."""
        self.root.locator("canvas[aria-busy=false]").hover(position={"x": 150, "y": 70})
        value = float(self.root.locator(".array-value").inner_text())
        return self.root.locator(".array-index").inner_text(), value
