"""A watched run in a real notebook and in a report."""

import re
from contextlib import suppress
from itertools import pairwise

import pytest
import torch
from playwright.sync_api import expect
from torch import nn
from torch.nn.functional import cross_entropy

import torchlens_nb as tl
from tests.browser.harness import KERNEL_IS_IDLE, code_cell
from tests.questions.watch.loops import fault_of, sgd, train
from tests.questions.watch.view.runs import state_of, without_means, zigzag
from torchlens_nb.questions.watch.result import Run

SETUP = """
import pathlib, time, torch, torchlens_nb as tl
from torch import nn

model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)

def step(factor=1):
    optimizer.zero_grad()
    ((model(torch.randn(8, 4)).square() + 1) * factor).log().mean().backward()
    optimizer.step()

def train_until(name):
    while not pathlib.Path(name).exists():
        step()
        time.sleep(0.05)
"""
UNTIL_TOLD = """
with tl.watch(model) as run:
    train_until("stop-watching")
"""
FAILING = """
with tl.watch(model) as failed:
    for factor in (1, 1, 1, -1):
        step(factor)
"""
LOADED = 'tl.load(failed.save("failed.tl"))'
FAILING_WHEN_TOLD = """
with tl.watch(model) as reloaded:
    train_until("fail-now")
    step(-1)
"""


def panel(place, name):
    return place.get_by_role("img", name=name, exact=True)


def point(svg, share, row=2):
    """At a share of the axis of steps, and in a heatmap's row, which is 14 pixels high."""
    axis = svg.evaluate(
        """(svg) => {
            const field = svg.getRootNode().querySelector("[aria-label=layers] .field");
            return [field.x.baseVal.value, field.width.baseVal.value];
        }"""
    )
    return {"x": axis[0] + share * axis[1], "y": 14 * row + 7}


def hover(place, name, share, row=2):
    panel(place, name).hover(position=point(panel(place, name), share, row))
    return place.locator(".run output")


def click(place, share, row):
    panel(place, "layers").click(position=point(panel(place, "layers"), share, row))


def zoom(page, low, high):
    svg = panel(page, "loss")
    svg.drag_to(svg, source_position=point(svg, low), target_position=point(svg, high))


def line_of(page):
    numbers = re.findall(r"[\d.]+", panel(page, "loss").locator(".line").first.get_attribute("d"))
    return [*map(float, numbers[::2])], [*map(float, numbers[1::2])]


def card(output):
    return output.locator(".torchlens-card:visible")


@pytest.fixture(scope="module")
def notebook(lab_server):
    failing, failing_when_told = (code_cell(it, raises=True) for it in (FAILING, FAILING_WHEN_TOLD))
    notebook = lab_server.open(SETUP, UNTIL_TOLD, failing, LOADED, failing_when_told, fresh=True)
    notebook.run(0)
    yield notebook
    notebook.close()


def test_a_run_shows_itself_while_its_cell_runs_and_then_opens_a_layer(notebook, lab_server):
    output = notebook.run(1, wait=False)
    try:
        expect(card(output)).to_contain_text("so far")
        expect(card(output)).to_contain_text(re.compile(r"at step 0 → .* at step \d"))
        drawn = panel(output, "loss").locator(".line").get_attribute("d")
        expect(panel(output, "loss").locator(".line")).not_to_have_attribute("d", drawn)
        output.get_by_role("button", name="activation magnitude").click()
        click(output, 0.001, row=1)
        expect(output).to_contain_text("as soon as the kernel is free")
    finally:
        (lab_server.folder / "stop-watching").touch()
    expect(output.locator(".node.selected")).to_contain_text("ReLU")
    expect(output.locator(".run [role=status]")).to_have_text(
        "This is not step 0. The graph shows the run's last batch, run again with the weights as "
        "they are now."
    )
    expect(output).not_to_contain_text("so far")
    expect(output.locator("img")).to_be_hidden()


def test_a_fault_is_told_once_and_its_run_loads_as_the_same_widget(notebook):
    output = notebook.run(2)
    expect(card(output)).to_contain_text("Step 3: NaN began at log_1_")
    expect(output.locator(".node.selected")).to_contain_text("log")
    error = output.locator("[data-mime-type='application/vnd.jupyter.stderr']")
    expect(error).to_contain_text("TrainingFault")
    expect(error).not_to_contain_text(re.compile("NaN began|Traceback"))
    saved = notebook.save().cells[2].outputs
    assert any("image/svg+xml;base64" in out.get("data", {}).get("text/html", "") for out in saved)

    output = notebook.run(3)
    expect(card(output)).to_contain_text("Step 3: NaN began at log_1_")
    click(output, 0.3, row=0)
    expect(output).to_contain_text("This is not step 1. The graph shows step 3")
    expect(output.locator(".node.selected")).to_contain_text("Linear")
    output.get_by_role("button", name="fault at 3").click()
    expect(output.locator(".node.selected")).to_contain_text("log")
    expect(output).not_to_contain_text("This is not")


def test_after_a_page_reload_the_card_tells_of_a_fault(notebook, lab_server):
    output = notebook.run(4, wait=False)
    try:
        expect(card(output)).to_contain_text("so far")
        notebook.save()
        notebook.page.reload()
        expect(card(output)).to_contain_text("so far")
    finally:
        (lab_server.folder / "fail-now").touch()
    expect(card(output)).to_contain_text("NaN began at log_1_")
    expect(output.locator(".node.selected")).to_contain_text("log")


def test_after_a_restart_a_click_does_not_wait(notebook):
    output = notebook.run(2)
    expect(output.locator(".node.selected")).to_be_visible()
    notebook.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    notebook.page.wait_for_function(KERNEL_IS_IDLE)
    click(output, 0.3, row=0)
    expect(output.locator(".run [role=status]")).to_contain_text("The kernel is gone")


@pytest.fixture
def report(open_file, tmp_path):
    return lambda run: open_file(tl.export.html(run, tmp_path / "run.html")).page


def test_a_long_level_run_is_level_on_an_even_axis_and_zooms_to_single_steps(report):
    page = report(zigzag())
    xs, ys = line_of(page)
    gaps = [after - before for before, after in pairwise(xs[:-1])]
    assert len(set(ys)) == 1
    assert max(gaps) - min(gaps) < 0.2
    ticks = panel(page, "loss").locator(".tick").all_text_contents()
    assert ticks == [f"{step:,}" for step in range(0, 5000, 500)]
    assert panel(page, "layers").locator(".cells path").count() == 0
    assert panel(page, "layers").bounding_box()["width"] > 1300
    expect(hover(page, "loss", 1000 / 5000)).to_have_text(
        "mean of steps 992 to 1,007loss: 2 (1 to 3)"
    )

    zoom(page, 0.98, 0.999)
    step, loss = re.fullmatch(
        r"step 4,(\d+)loss: (\d)", hover(page, "loss", 0.5).text_content()
    ).groups()
    assert (int(step) // 20, int(loss)) == (47, 1 + 2 * (int(step) % 2))
    page.get_by_role("button", name="show all steps").click()
    assert line_of(page) == (xs, ys)


def test_a_file_without_means_is_drawn_with_peaks_all_through(report):
    page = report(without_means(zigzag()))
    assert len(set(line_of(page)[1])) == 1
    expect(hover(page, "loss", 0.99)).to_have_text(re.compile(r"^peak of steps 4,.*loss: 3$"))
    expect(page.locator(".torchlens-card")).to_contain_text("at most 3 in steps 0 to")


def test_hover_never_gives_a_value_of_another_step(report):
    state = state_of(
        20,
        loss=lambda step: 100 - step,
        validation_loss=lambda step: 7 if step == 9 else None,
        learning_rate=lambda step: step / 100,
        activation=lambda step: None if step % 5 else [1, 1 + step, 1],
    )
    state.skipped_batches = [15]
    page = report(Run(state))
    expect(hover(page, "loss", 9.5 / 20)).to_have_text("step 9training loss: 91validation loss: 7")
    expect(hover(page, "loss", 10.5 / 20)).to_have_text("step 10training loss: 90")
    expect(hover(page, "loss", 15.5 / 20)).to_contain_text("Step 15: The loop skipped a bad batch")
    expect(hover(page, "learning rate", 3.5 / 20)).to_have_text("step 3learning rate: 0.03")
    expect(hover(page, "layers", 8.5 / 20, row=1)).to_have_text(
        "step 51 ReLU: activation magnitude 6"
    )


def test_the_flag_of_a_finding_opens_its_trace_in_the_report(report):
    model = nn.Sequential(nn.Linear(4, 3), nn.Softmax(-1))
    labels = torch.arange(8) % 3
    with tl.watch(model) as run:
        train(sgd(model), lambda _: cross_entropy(model(torch.randn(8, 4)), labels), 6)
    (finding,) = [it for it in run.findings if it.code == "double_softmax"]
    page = report(run)
    page.get_by_role("button", name=f"double_softmax at {finding.step}").click()
    expect(page.locator(".node.selected")).to_be_visible()
    expect(page.locator(".run [role=status]")).to_have_text(
        f"The graph shows step {finding.step}, as traced for double_softmax."
    )


def test_the_trace_of_a_leap_in_the_loss_is_not_called_healthy(report, tmp_path):
    model, x = nn.Linear(4, 1), torch.ones(8, 4)
    with tl.watch(model) as run:
        train(
            sgd(model, 1e-6),
            lambda step: (model(x) - (1e3 if step == 25 else 9)).square().mean(),
            27,
        )
    for shown in (run, tl.load(run.save(tmp_path / "run.tl"))):
        (trace,) = [it.trace for it in shown.findings if it.code == "loss_spike"]
        assert str(trace).startswith("1 finding: loss_spike")
    page = report(run)
    page.get_by_role("button", name="loss_spike at 25").click()
    expect(page.locator(".verdict")).to_have_text("1 finding: loss_spike; no NaN or infinity")
    page.locator(".findings-banner .link").click()
    expect(page.locator(".panel > div.finding")).to_contain_text("It went from about")


def test_the_tick_of_a_skipped_batch_and_the_flag_of_a_later_fault_open_their_traces(report):
    model = nn.Linear(4, 1)
    optimizer = sgd(model)
    with tl.watch(model) as run:
        for batch in range(12):
            loss = model(torch.ones(2, 4) / (batch not in (3, 8))).square().mean()
            if loss.isfinite():
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    page, status = report(run), ".run [role=status]"
    shows = "The graph shows step 3, as traced for skipped_batches."
    for step, text in ((3, shows), (7, f"This is not step 7. {shows}")):
        svg = panel(page, "loss")
        svg.click(position=point(svg, (step + 0.5) / 10) | {"y": 165})
        expect(page.locator(status)).to_have_text(text)
        expect(page.locator(".verdict").first).to_contain_text("Infinity began at input_1")

    with tl.watch(model) as run:
        for bad in (torch.neg, torch.log, torch.neg, torch.sqrt):
            optimizer.zero_grad()
            with suppress(tl.TrainingFault):
                bad(-1 - model(torch.ones(2, 4)).sigmoid()).sum().backward()
                optimizer.step()
    page = report(run)
    for step, op in ((3, "sqrt"), (1, "log")):
        page.get_by_role("button", name=f"fault at {step}").click()
        expect(page.locator(status)).to_have_text(
            f"The graph shows step {step}, which had a fault."
        )
        expect(page.locator(".node.selected").first).to_contain_text(op)


def test_the_layer_that_feeds_an_overflow_is_named_although_others_grew_before_it(report):
    onsets = {"feeding": 20, "a": 8, "b": 11, "c": 14}
    model = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in onsets})
    model.forward = lambda x: sum(model[it](model.feeding(x).exp() * 1e-30) for it in "abc")

    def loss(step):
        for name, onset in onsets.items():
            model[name].weight.data.fill_(1.5 ** max(step - onset, 0))
        return model(torch.ones(1)).sum() * 0

    page = report(fault_of(model, loss, 40, sgd(model, 0)))
    named = page.locator("#run td", has_text="began to grow").all_text_contents()
    assert [line.partition(":")[0] for line in named] == [
        "a began to grow at step 8",
        "b began to grow at step 11",
        "feeding began to grow at step 20, and feeds exp_1_2",
    ]
    expect(page.locator(".marked")).to_have_text(["feeding", "a", "b"])


def test_the_report_reads_out_a_cell_and_opens_its_layer(report):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 1))
    model[0].weight.data = torch.tensor([[3.0, 0], [0, 4]])
    run = fault_of(model, lambda step: model(torch.ones(2)).sum() / (3 - step), 5, sgd(model, 0))
    page = report(run)
    page.get_by_role("button", name="weight norm").click()
    expect(hover(page, "layers", 0.6, row=0)).to_have_text("step 20 Linear: weight norm 5")
    click(page, 0.6, row=1)
    expect(page.locator(".node.selected")).to_contain_text("Linear")
    expect(page.locator(".run")).to_contain_text("This is not step 2. The graph shows step 3")
    page.get_by_role("button", name="fault at 3").click()
    expect(page.locator(".node.selected")).to_contain_text("div")
