"""The card of a run, the numbers of its chart, and its still picture."""

import base64
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.questions.watch.view.runs import state_of, without_means, zigzag
from torchlens_nb.questions.watch.result import Run
from torchlens_nb.questions.watch.view.chart import CELLS, chart_of
from torchlens_nb.questions.watch.view.picture import picture_of
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.run import Ending, FaultRecord


def drawn(state, findings=()):
    picture = picture_of(chart_of(state, findings))
    svg = base64.b64decode(picture.uri.partition(",")[2]).decode()
    texts = [text.text for text in ElementTree.fromstring(svg).findall(".//{*}text")]
    return svg, texts, picture.caption


@pytest.mark.parametrize("has_means", [True, False])
def test_a_long_level_run_is_level_in_the_still_picture(has_means):
    run = zigzag(3000) if has_means else without_means(zigzag(3000))
    svg, texts, caption = drawn(run.state)
    line = re.search(r'd="M([^"]*)" fill="none"', svg)[1].split()
    assert len(set(line[1::2])) == 1
    assert np.ptp(np.diff(np.array(line[::2], float))[:-1]) < 0.2
    assert {"500", "1,000", "2,500"} <= set(texts)
    assert ("the mean of 16 steps" if has_means else "the peak of 16 steps") in caption


def test_the_picture_marks_faults_findings_and_skipped_batches_and_names_types():
    state = state_of(100, loss=lambda step: 1, grad_norm=lambda step: [1, 1, 1])
    state.fault, state.later_faults = FaultRecord(60, "loss", "nan"), [FaultRecord(99, "loss", "")]
    state.skipped_batches = [7]
    _, texts, _ = drawn(state, [FindingRecord("loss_spike", "A leap", "", step=40)])
    marks = {"fault at step 60", "fault at step 99", "loss_spike at step 40", "| skipped batch"}
    assert marks | {"0 Linear", "1 ReLU", "head"} <= set(texts)


@settings(max_examples=60)
@given(st.lists(st.floats() | st.none(), min_size=1, max_size=6))
def test_any_losses_can_be_drawn(losses):
    state = state_of(len(losses), loss=losses.__getitem__, grad_norm=lambda step: [0, 1, np.inf])
    assert not re.search(r"\b(nan|inf)\b", drawn(state)[0])


def test_a_large_model_sends_a_bounded_heatmap_with_its_latest_steps_apart():
    layers = [(f"layer{n}", "Linear") for n in range(300)]
    state = state_of(1000, layers, grad_norm=lambda step: np.where(np.arange(300) == 151, step, 1))
    (heatmap,) = chart_of(state).heatmaps
    values = np.frombuffer(heatmap.values, "<f4").reshape(len(heatmap.layers), -1)
    edges = np.array(heatmap.edges)
    assert values.size <= CELLS
    assert edges[-50:].tolist() == [*range(951, 1001)]
    row = [layer.address for layer in heatmap.layers].index("layer151")
    np.testing.assert_allclose(values[row], (edges[:-1] + edges[1:] - 1) / 2)


def test_the_card_has_the_first_and_the_latest_of_each_loss():
    state = state_of(
        10,
        loss=lambda step: np.nan if step == 9 else 0.9 * 4**step,
        validation_loss=lambda step: step if step in (4, 8) else None,
    )
    text = str(Run(state))
    assert "0.9 at step 0 → 58,982 at step 8 → not finite at step 9 (training)" in text
    assert "4 at step 4 → 8 at step 8 (validation)" in text
    assert "2 on average in steps 0 to 3 → 3 at step 1,499" in str(zigzag(1500))


@pytest.mark.parametrize(
    ("name", "value", "tone"),
    [
        ("ending", None, "good"),
        ("is_running", True, "plain"),
        ("findings", [FindingRecord("eval_mode", "It trains in eval mode", "", step=1)], "warn"),
        ("ending", Ending("exception", "ValueError"), "bad"),
        ("ending", Ending("signal", "SIGTERM"), "warn"),
        ("ending", Ending("interrupt", "KeyboardInterrupt"), "warn"),
    ],
)
def test_only_a_run_that_ended_well_is_green(name, value, tone):
    state = state_of(3, loss=lambda step: 1)
    setattr(state, name, value)
    assert Run(state).sheet().tone == tone
