import pytest
import torch

from torchlens_nb.arrays.layouts import cells_of
from torchlens_nb.arrays.photos import colour_axis


def photo(height, width):
    """Patches of colour with soft edges and some grain."""
    coarse = torch.rand(1, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    smooth = torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear")
    return smooth + 0.02 * torch.randn(3, height, width)


@pytest.mark.parametrize(
    ("tensor", "axis"),
    [
        (photo(224, 224).expand(8, -1, -1, -1), 1),
        ((photo(32, 32)[0] - 0.45) / 0.22, 0),
        (photo(48, 64)[0].permute(1, 2, 0), 2),
        (torch.randint(256, (3, 32, 32), dtype=torch.uint8), 0),
        (torch.randn(3, 400, 400), None),
        (torch.rand(3, 32, 32), None),
        (torch.randn(1, 3, 64, 64).softmax(-1), None),
        (torch.ones(3, 32, 32), 0),
        (photo(16, 768), None),
        (photo(7, 7), None),
        (
            torch.nested.nested_tensor(
                [torch.ones(4, 20)] + [torch.ones(20, 20)] * 2, layout=torch.jagged
            ),
            None,
        ),
    ],
)
def test_only_what_looks_like_a_photograph_opens_in_colour(tensor, axis):
    assert colour_axis(cells_of(tensor)) == axis
