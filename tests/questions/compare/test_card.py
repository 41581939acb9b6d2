import base64
import copy
import re
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import torchlens_nb as tl
from torchlens_nb.records.values import Slot

X = torch.ones(2, 4)


@pytest.fixture(scope="module")
def many():
    def build(slope):
        return nn.Sequential(*(nn.LeakyReLU(slope) for _ in range(30)))

    return tl.compare(tl.trace(build(0.9), -X), tl.trace(build(0.8), -X))


def test_a_section_shows_25_records_and_more_on_request(many):
    assert str(many).startswith("Values first diverge at leaky_relu_1_1")
    assert "shown 25 of 30" in str(many)
    assert str(many).count("0.9 → 0.8") == 25 + 1
    assert many.card(limit=None).text.count("0.9 → 0.8") == 30 + 1
    with pytest.raises(tl.TorchLensError, match="limit must be"):
        many.card(limit=-1)


def test_showing_reads_no_value(many, monkeypatch):
    monkeypatch.setattr(Slot, "get", lambda *_: pytest.fail("a value was read"))
    assert "Largest errors" in many._repr_html_()


def test_the_plot_rises_with_the_error(many):
    (encoded,) = re.findall(r"svg\+xml;base64,([^\"]+)", many._repr_html_())
    paths = ElementTree.fromstring(base64.b64decode(encoded)).iterfind("{*}path[@stroke-linecap]")
    dots = [(int(x), int(y)) for p in paths for x, y in re.findall(r"M(\d+) (\d+)", p.get("d"))]
    assert len(dots) == len(many.errors)
    heights = [-y for _, y in sorted(dots)]
    assert heights == sorted(heights)
    assert heights[0] < heights[1] < heights[-1]


def test_a_view_that_only_hands_on_an_error_is_not_listed():
    def run(x):
        return (x * 2).t().contiguous().exp()

    text = str(tl.compare(tl.trace(run, X), tl.trace(run, X + 1)))
    listed = text.partition("cells beyond tolerance\n")[2].splitlines()
    assert [line.split()[0] for line in listed] == ["exp_1_4", "input_1", "mul_1_1"]


def test_it_says_when_a_divergence_does_not_reach_the_outputs():
    model = nn.ReLU()
    text = str(tl.compare(tl.trace(model, -X), tl.trace(model, -2 * X)))
    assert text.splitlines()[0].endswith("; the outputs are identical")
    assert "outputs differ" not in str(tl.compare(tl.trace(model, X), tl.trace(model, 2 * X)))


def test_names_stay_text_and_a_nan_is_shown():
    model = nn.Sequential()
    model.add_module("<b onclick=x>", nn.Linear(4, 4))
    broken = copy.deepcopy(model)
    broken[0].bias.data[0] = torch.nan
    html = tl.compare(tl.trace(model, X), tl.trace(broken, X))._repr_html_()
    assert "&lt;b onclick=x&gt;" in html
    assert "<b onclick" not in html
    assert "NaN or infinity only in after" in html
