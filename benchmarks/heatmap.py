"""The array viewer on a 1 GB tensor, in JupyterLab and Chromium: opening, zooming and panning."""

import time

from benchmarks.common import print_table
from tests.browser.harness import chromium, jupyterlab

SETUP = """
import torch, torchlens_nb as tl
tensor = torch.randn(1024, 16384).repeat(16, 1)
"""
# Each waits for the frame in which every tile on screen is drawn.
TIME = """async (canvas, key) => {
    const start = performance.now();
    canvas.dispatchEvent(new KeyboardEvent("keydown", { key }));
    do await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    while (canvas.ariaBusy !== "false");
    return performance.now() - start;
}"""
PAN = """async (canvas, frames) => {
    const { x, y } = canvas.getBoundingClientRect();
    const mouse = (target, type, by) => target.dispatchEvent(new MouseEvent(
        type, { clientX: x + 300 - by, clientY: y + 300 - by, view: window, bubbles: true }));
    mouse(canvas, "mousedown", 0);
    const start = await new Promise(requestAnimationFrame);
    let now;
    for (let step = 1; step <= frames; step++) {
        mouse(window, "mousemove", 3 * step);
        now = await new Promise(requestAnimationFrame);
    }
    mouse(window, "mouseup", 3 * frames);
    return (1000 * frames) / (now - start);
}"""
# How many times the whole picture is doubled to get there.
LEVELS = {"pooled": 2, "nearly single cells": 5, "single cells": 8, "printed numbers": 11}


def main():
    with chromium() as browser, jupyterlab(browser) as lab:
        notebook = lab.open(SETUP, "tl.explore(tensor)")
        notebook.run(0)
        start = time.perf_counter()
        output = notebook.run(1)
        canvas, shown = output.locator(".array-stage canvas"), output.locator(".array-slice")
        canvas.evaluate(TIME, "0")
        rows = [("whole, from running the cell", f"{1000 * (time.perf_counter() - start):.0f}", "")]
        doublings = 0
        for name, level in LEVELS.items():
            for _ in range(level - doublings):
                milliseconds = canvas.evaluate(TIME, "+")
            doublings, before = level, shown.inner_text()
            rate = canvas.evaluate(PAN, 120)
            assert shown.inner_text() != before, "the picture did not move"
            rows.append((name, f"{milliseconds:.0f}", f"{rate:.0f}"))
        largest = max(notebook.received) / (1 << 20)
        notebook.close()
    print_table(("1 GB tensor", "ms to fill the screen", "panning, frames/s (target 50)"), rows)
    print(f"The largest message took {largest:.2f} MiB (target 1).")


if __name__ == "__main__":
    main()
