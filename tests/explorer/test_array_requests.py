import gc
import math
import weakref

import msgspec
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import torchlens_nb as tl
from tests.arrays.zoo import ZOO, as_numbers
from torchlens_nb.arrays.stats import Counts
from torchlens_nb.errors import UsageError
from torchlens_nb.explorer.array_requests import ArrayRequests
from torchlens_nb.records.values import Slot


class Viewer:
    """Asks about one value as the browser does."""

    def __init__(self, log, index=0, kind="op", **options):
        self.recording, self.target = log.recording, {"kind": kind, "index": index}
        self.requests = ArrayRequests(**options)

    def send(self, name, **fields):
        message = {"type": f"array_{name}", "target": self.target, **fields}
        return self.requests.handle(self.recording, message)

    def ask(self, name, **fields):
        return self.send(name, **fields)[0]

    def tile(self, box, **fields):
        dtype, buffers = self.send("tile", box=box, **fields)
        return [np.frombuffer(buffer, dtype) for buffer in buffers]


def viewing(tensor, **options):
    viewer = Viewer(tl.trace(torch.clone, torch.zeros(1, dtype=torch.cfloat)), **options)
    viewer.recording.values["op"][0] = Slot(tensor)
    return viewer


def whole(shape):
    return [[0, size, 1] for size in shape]


@pytest.mark.parametrize("name", ZOO)
def test_every_request_works_on_every_dtype_and_layout(name):
    tensor, plain = ZOO[name]
    viewer, numbers, box = viewing(tensor), as_numbers(plain), whole(plain.shape)
    info = viewer.ask("info")
    assert (info.shape, info.missing) == (plain.shape, "")
    (cells,) = viewer.tile(box)
    np.testing.assert_allclose(cells, numbers.flatten(), rtol=1e-5)
    assert viewer.ask("summary", box=box).stats.count == plain.numel()
    index = viewer.ask("find", box=box, landmark="max")
    assert numbers[index] == numbers.max()
    cell = eval(f"tensor{info.accessor}", {"tensor": tensor})[index].item()
    assert eval(viewer.ask("cell", index=list(index))) == pytest.approx(cell)


@pytest.mark.parametrize(
    ("value", "dtype", "text"),
    [
        (2**63 - 1, torch.int64, "9223372036854775807"),
        (2**64 - 1, torch.uint64, "18446744073709551615"),
        (0.1, torch.float32, "0.1"),
        (0.1, torch.bfloat16, "0.10009765625"),
        (1 + 2**-52, torch.float64, "1.0000000000000002"),
        (0.1 - 2j, torch.complex64, "0.1-2j"),
        (True, torch.bool, "True"),
    ],
)
def test_a_cell_is_exact(value, dtype, text):
    assert viewing(torch.tensor([value], dtype=dtype)).ask("cell", index=[0]) == text


def test_a_single_fault_or_outlier_survives_pooling_and_can_be_found():
    tensor = torch.ones(2, 700, 900)
    planted = {"nan": (1, 699, 5), "max": (1, 3, 899), "min": (0, 350, 450), "masked": (1, 0, 0)}
    for index, value in zip(planted.values(), (math.nan, 50, 0, torch.finfo().min), strict=True):
        tensor[index] = value
    viewer = viewing(tensor)
    high, low = viewer.tile([[0, 2, 2], [0, 700, 256], [0, 900, 256]])
    np.testing.assert_equal(high, [1, 1, 1, 50, 1, 1, 1, 1, math.nan, 1, 1, 1])
    assert (low[0], low[5]) == (torch.finfo().min, 0)
    for landmark, index in {**planted, "nonfinite": planted["nan"], "posinf": None}.items():
        assert viewer.ask("find", box=whole(tensor.shape), landmark=landmark) == index


@pytest.mark.parametrize("budget", [4096, 1 << 20])
def test_no_reply_exceeds_the_budget(budget):
    tensor = torch.randn(2, 40_000, dtype=torch.float64)
    viewer = viewing(tensor, max_message_bytes=budget, tokens=["a long token"] * 40_000)
    info = viewer.ask("info")
    assert len(msgspec.json.encode(info)) < budget
    assert "transfer budget" in info.notes[0]
    largest = viewer.tile([[0, 2, 2], [0, info.tile_cells, 1]])
    assert sum(plane.nbytes for plane in largest) == 16 * info.tile_cells < budget
    with pytest.raises(UsageError, match="at most"):
        viewer.tile([[0, 2, 2], [0, info.tile_cells + 1, 1]])


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("tile", {"box": [[0, 3, 1]]}, "2 axes, not 1"),
        ("tile", {"box": [[0, 3, 1], [0, 5, 1]]}, "axis 1, of size 4"),
        ("tile", {"box": [[0, 3, 0], [0, 4, 1]]}, "axis 0"),
        ("summary", {"box": [[2, 2, 1], [0, 4, 1]]}, "axis 0"),
        ("summary", {"box": [[0, 3, 1], [0, 4, 1]], "panels": 2}, "small multiples"),
        ("cell", {"index": [0, 0, 0], "patches": 1}, "square of patches"),
        ("cell", {"index": [0, 0], "aspect": "gradient"}, "no gradient"),
        ("cell", {"index": [-1, 0]}, "bad array request"),
        ("cell", {"index": [0, 0], "aspect": "attention"}, "no attention"),
        ("info", {"target": {"kind": "param", "index": 0}}, "no param 0"),
        ("everything", {}, "bad array request"),
    ],
)
def test_a_bad_request_names_its_fault(name, fields, message):
    with pytest.raises(UsageError, match=message):
        viewing(torch.zeros(3, 4)).ask(name, **fields)


def test_a_missing_value_says_why():
    unsaved = tl.trace(lambda x: x.relu().sin(), torch.ones(2), save=tl.func("sin"))
    assert "not saved" in Viewer(unsaved, 1).ask("info").missing
    stopped = tl.trace(lambda x: x.detach().sin() + x, torch.ones(()), backward=True)
    assert "no gradient reached" in Viewer(stopped, 2).ask("info", aspect="gradient").missing
    assert "meta device" in viewing(torch.empty(2, device="meta")).ask("info").missing
    assert "empty" in viewing(torch.empty(2, 0)).ask("info").missing


def test_gradients_of_ops_and_parameters_are_aspects():
    model = torch.nn.Linear(1, 1, bias=False, dtype=torch.cfloat)
    log = tl.trace(model, torch.tensor([2j]), backward=lambda y: 3 * y.real.sum())
    op, param = Viewer(log, 1), Viewer(log, kind="param")
    assert op.ask("info").aspects == ["value", "phase", "gradient", "gradient_phase"]
    assert op.ask("cell", index=[0], aspect="gradient") == "3+0j"
    assert param.tile(whole((1, 1)), aspect="gradient") == [6]
    assert param.tile(whole((1, 1)), aspect="gradient_phase") == [pytest.approx(-math.pi / 2)]


def test_small_multiples_have_their_own_ordinary_range():
    tensor = torch.tensor([[9, 9], [1, math.nan], [-2, 5], [-math.inf, math.inf]])
    summary = viewing(tensor).ask("summary", box=[[1, 4, 1], [0, 2, 1]], panels=0)
    assert summary.panels == [(1, 1, 1), (2, -2, 5), (3, 0, 0)]


@pytest.mark.parametrize("layout", [torch.clone, torch.Tensor.to_sparse])
@pytest.mark.parametrize("leading", [0, 1])
def test_patches_are_put_back_into_their_square(layout, leading):
    plain = torch.arange(2 * (25 + leading) * 3.0).view(2, -1, 3)
    square, tensor = plain[:, leading:].view(2, 5, 5, 3), layout(plain)
    viewer = viewing(tensor, tokens=["a", "b", "c"])
    assert viewer.ask("info").square_axes == [1]
    assert viewer.ask("info", patches=0).patches is None
    info = viewer.ask("info", patches=1)
    assert (info.shape, info.token_axes) == (square.shape, [3])
    assert ("without its first 1" in info.notes[-1]) == bool(leading)
    assert eval(f"tensor{info.accessor}").equal(square)
    high, _ = viewer.tile([[1, 2, 1], [1, 5, 2], [2, 5, 3], [0, 3, 1]], patches=1)
    np.testing.assert_equal(high, square[1, 2::2, 4].flatten().numpy())
    assert viewer.ask("find", box=whole(square.shape), landmark="min", patches=1) == (0, 0, 0, 0)


def test_a_parameter_that_has_changed_is_marked_and_shown_as_it_is_now():
    model = torch.nn.Linear(1, 1, bias=False)
    viewer = Viewer(tl.trace(model, torch.ones(1)), kind="param")
    assert viewer.ask("info").notes == []
    torch.nn.init.constant_(model.weight, 7)
    assert "changed since" in viewer.ask("info").notes[0]
    assert viewer.ask("cell", index=[0, 0]) == "7.0"


def test_a_weight_that_the_run_stepped_is_also_offered_as_it_was():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with tl.record(model) as log:
        model(torch.ones(1)).sum().backward()
        optimizer.step()
    viewer = Viewer(log, kind="param")
    assert "value now" in viewer.ask("info").notes[0]
    cells = [viewer.ask("cell", index=[0, 0], aspect=aspect) for aspect in ("initial", "value")]
    assert cells == ["3.0", "2.0"]


@pytest.mark.parametrize("name", ZOO)
def test_any_tensor_can_be_watched_for_writes(name):
    viewer = viewing(ZOO[name][0])
    viewer.recording.values["op"][0].live = True
    assert viewer.ask("info").nonfinite == Counts()
    assert not viewer.requests.writes.happened()


def test_a_nan_is_opened_on_even_behind_a_mask_and_a_mask_alone_is_not():
    def spoil(x):
        scores = x.masked_fill(x == 1, -math.inf)
        return scores.exp(), scores * x.sub(3).sign() + (x - 3).log().where(x == 2, 0)

    log = tl.trace(spoil, torch.tensor([[1.0, 5], [2, 5]]))
    masked, spoiled = (
        Viewer(log, log[key].index).ask("info") for key in ("masked_fill_1", "add_1")
    )
    assert (masked.start, masked.nonfinite) == (None, Counts(neginf=1))
    assert (spoiled.start, spoiled.nonfinite) == ((1, 0), Counts(nan=1, posinf=1))


def test_a_huge_tensor_is_counted_only_on_request():
    viewer = viewing(torch.tensor(math.nan).expand(1 << 15, 1 << 15))
    viewer.recording.values["op"][0].live = True
    assert viewer.ask("info").nonfinite is None
    assert viewer.ask("info", count_anyway=True).nonfinite == Counts(nan=1 << 30)


@pytest.mark.parametrize(
    ("tokens", "labels"),
    [
        (["\ud83d", "é"], ["?", "é"]),
        (np.array(["\udc80", "b"]), ["?", "b"]),
        (torch.tensor([[7, 8]]), ["7", "8"]),
        ([["a", "b"]], ["a", "b"]),
        (torch.tensor([7]), ["7"]),
    ],
)
def test_tokens_are_taken_as_tokenizers_give_them(tokens, labels):
    info = viewing(torch.ones(len(labels)), tokens=tokens).ask("info")
    assert msgspec.json.decode(msgspec.json.encode(info.tokens)) == [labels]


def test_the_handler_keeps_no_value_alive():
    tensor = torch.ones(3)
    viewer, alive = viewing(tensor), weakref.ref(tensor)
    viewer.tile([[0, 3, 1]])
    del tensor, viewer.recording
    gc.collect()
    assert alive() is None


def test_tokens_go_on_sequence_axes_even_with_as_many_heads():
    def attend(x):
        heads = x.view(1, 3, 3, 4).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads)

    log = tl.trace(attend, torch.randn(1, 3, 12))
    infos = [
        Viewer(log, at, tokens=["a", "b", 3]).ask("info", aspect="attention") for at in range(4)
    ]
    assert [info.token_axes for info in infos] == [[1], [1], [2], [2, 3]]
    assert (infos[3].tokens, infos[3].shape) == ([["a", "b", "3"]], (1, 3, 3, 3))
    assert "reconstructed" in infos[3].notes[0]
    with pytest.raises(UsageError, match="one label a position"):
        ArrayRequests("the cat")
