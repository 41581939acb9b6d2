import io
import math

import numpy as np
import pytest
import torch
from PIL import Image

from tests.arrays.zoo import ZOO
from torchlens_nb.arrays.thumbnail import RAMP, SPECIAL, thumbnail


def pixels(picture):
    image = Image.open(io.BytesIO(picture.png))
    assert image.size == (picture.width, picture.height)
    return np.asarray(image.convert("RGB"))


@pytest.mark.parametrize("name", ZOO)
def test_every_dtype_and_layout_looks_like_its_plain_form(name):
    tensor, plain = ZOO[name]
    assert (pixels(thumbnail(tensor, 20)) == pixels(thumbnail(plain.clone(), 20))).all()


@pytest.mark.parametrize("kind", ["NaN", "+inf", "-inf"])
@pytest.mark.parametrize("max_cells", [1, 50, 4096])
def test_one_bad_cell_in_any_slice_shows(kind, max_cells):
    tensor = torch.randn(3, 5, 70, 90)
    tensor[2, 3, 69, 0] = float(kind)
    picture = thumbnail(tensor, max_cells)
    assert tuple(pixels(picture)[-1, 0]) == SPECIAL[kind][1]
    assert kind in picture.caption
    assert "pooled" in picture.caption


def test_a_nan_shows_through_a_mask():
    tensor = torch.full((2, 4, 4), -math.inf)
    tensor[1, 0, 0] = math.nan
    assert tuple(pixels(thumbnail(tensor))[0, 0]) == SPECIAL["NaN"][1]


def test_colours_diverge_around_zero_and_leave_masks_out():
    picture = thumbnail(torch.tensor([-2, 0, 2, torch.finfo().min]))
    colours = [tuple(colour) for colour in pixels(picture)[0, :: picture.width // 4]]
    assert colours == [RAMP[0], RAMP[2], RAMP[4], SPECIAL["masked"][1]]
    assert "pooled" not in picture.caption


@pytest.mark.parametrize("shape", [(100_000,), (5000, 3), (3, 5000), (300, 300), (7, 1, 1)])
def test_the_cell_budget_holds_for_any_shape(shape):
    image = pixels(thumbnail(torch.linspace(-1, 1, math.prod(shape)).view(shape), 12))
    assert 1 < len(np.unique(image.reshape(-1, 3), axis=0)) <= 12


def test_an_empty_tensor_says_so():
    assert thumbnail(torch.empty(0, 3)).caption == "no cells"
