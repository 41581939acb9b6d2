"""The explorer in JupyterLab, in Chromium: opening, clicking, panning, and what is sent.

Opening runs from the call in the kernel to the frame that shows the graph, on a trace of which
nothing has been worked out yet. The totals of a very large trace follow that frame. Clicks run
from the event to the frame that shows its result. Every figure is a median.
"""

from statistics import median

from benchmarks.common import print_table
from tests.browser.harness import chromium, jupyterlab

ROUNDS = 3
SETUP = """
import dataclasses, gc, time, torch, torchlens_nb as tl
from benchmarks.common import Blocks, gpt2
from torchlens_nb.explorer.widget import Explorer

def flat(x):
    for _ in range(50_000):
        x = (x + 1).sin()
    return x

torch.set_grad_enabled(False)
x = torch.randn(4, 16)
stages = [torch.nn.Sequential(*(Blocks(25) for _ in range(25))) for _ in range(40)]
logs = [tl.trace(*gpt2()), tl.trace(torch.nn.Sequential(*stages), x), tl.trace(flat, x)]
"""
SHOW = """
recording = dataclasses.replace(logs[{}].recording, _memo={{}})
gc.collect()
start = time.time()
Explorer(recording)
"""
TRACES = ("GPT-2", "100,000 ops, nested", "100,000 ops, flat")

HELPERS = """() => {
    const frame = () => new Promise(requestAnimationFrame);
    const hosts = () => [...document.querySelectorAll("div[data-lm-suppress-shortcuts]")];
    window.look = (selector) => hosts().map((it) => it.shadowRoot?.querySelector(selector)).at(-1);
    // When the frame that first has this element is over.
    window.shown = async (selector) => {
        for (const start = Date.now(); !look(selector); await frame()) {
            if (Date.now() - start > 30000) throw new Error(`${selector} did not show`);
        }
        await frame();
        return Date.now();
    };
}"""
CLICK = """async ([target, result]) => {
    const start = Date.now();
    look(target).dispatchEvent(new MouseEvent("click", { bubbles: true }));
    return (await shown(result)) - start;
}"""
PAN = """async (frames) => {
    const { x, y } = look(".surface").getBoundingClientRect();
    const mouse = (target, type, dy) => target.dispatchEvent(
        new MouseEvent(type, { clientX: x + 9, clientY: y + dy, view: window, bubbles: true }));
    const before = look(".layer").style.transform;
    mouse(look(".surface"), "mousedown", 0);
    const start = await new Promise(requestAnimationFrame);
    let now;
    for (let step = 1; step <= frames; step++) {
        mouse(window, "mousemove", -12 * step);
        now = await new Promise(requestAnimationFrame);
    }
    mouse(window, "mouseup", -12 * frames);
    if (look(".layer").style.transform === before) throw new Error("the picture did not move");
    return (1000 * frames) / (now - start);
}"""


def opening(notebook, cell):
    """Milliseconds until the graph shows, and the bytes that it took."""
    notebook.command("notebook:clear-all-cell-outputs")
    notebook.received.clear()
    notebook.page.evaluate("void (window.opened = shown('.node'))")
    notebook.run(cell, wait=False)
    end = notebook.page.evaluate("opened")
    size = sum(notebook.received)
    totals = notebook.page.evaluate("shown('[aria-label=Overlay]:enabled')")
    start = 1000 * notebook.evaluate("start")
    return end - start, size, totals - start


def main():
    with chromium() as browser, jupyterlab(browser) as lab:
        notebook = lab.open(SETUP, *(SHOW.format(index) for index in range(len(TRACES))))
        page = notebook.page
        notebook.run(0)
        page.evaluate(HELPERS)
        # GPT-2 comes last in each round, so that it is the one left on screen.
        rounds = [[opening(notebook, cell) for cell in (3, 2, 1)][::-1] for _ in range(ROUNDS)]
        times = [median(each[at][0] for each in rounds) for at in range(len(TRACES))]
        rows = [("Opening GPT-2", f"{times[0]:.0f} ms", "1,000 ms")]
        for name, time in zip(TRACES[1:], times[1:], strict=True):
            rows.append((f"Opening {name}", f"{time / times[0]:.1f} × GPT-2", "2 ×"))
        slowest = max(median(each[at][2] for each in rounds) for at in range(len(TRACES)))
        rows.append(("Until the slowest has its totals too", f"{slowest:.0f} ms", ""))
        for name, (_, size, _) in zip(TRACES, rounds[-1], strict=True):
            rows.append((f"Sent to open {name}", f"{size / 1000:.0f} KB", "500 KB"))

        page.evaluate(CLICK, [".fold > .toggle", "[data-label='transformer.h.0']"])
        modules, tiles = [], {"an op": [], "a module": []}
        for block in range(ROUNDS):
            box = f"[data-label='transformer.h.{block}']"
            mlp = f"[data-label='transformer.h.{block}.mlp']"
            modules.append(page.evaluate(CLICK, [f"{box} > .toggle", mlp]))
            op = f"[data-label='transformer.h.{block}.ln_2'] > .node"
            for name, target in zip(tiles, (op, mlp), strict=True):
                page.evaluate(CLICK, [".surface", ".help"])
                tiles[name].append(page.evaluate(CLICK, [target, "canvas[aria-busy=false]"]))
        rows.append(("Opening a module", f"{median(modules):.0f} ms", "200 ms"))
        for name, samples in tiles.items():
            rows.append(
                (f"From a click on {name} to its heatmap", f"{median(samples):.0f} ms", "120 ms")
            )

        page.evaluate(CLICK, ["[aria-label='Expand all']", ".notice"])
        nodes = page.locator(".node").count()
        rate = median(page.evaluate(PAN, 60) for _ in range(ROUNDS))
        rows.append((f"Panning {nodes} nodes", f"{rate:.0f} frames/s", "50 frames/s"))
        notebook.close()
    print_table(("Explorer", "Measured", "Target"), rows)


if __name__ == "__main__":
    main()
