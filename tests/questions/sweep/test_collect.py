"""`collect` gives what a trace of each batch holds, and keeps nothing else."""

import weakref

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import torchlens_nb as tl
from tests.capture.helpers import Net, assert_nothing_installed

IDS = torch.arange(12).view(4, 3)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(12, 2)
        self.act = nn.ReLU(inplace=True)
        self.head = nn.Linear(2, 5)
        self.tied = self.head

    def forward(self, ids, attention_mask=None):
        return self.head(self.act(self.act(self.embed(ids)) - 0.1))


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Model()


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,), lambda x: {"ids": x}])
@pytest.mark.parametrize(
    ("sites", "labels"),
    [
        ("embed", {"embed": "embedding_1"}),
        (["tied", nn.ReLU], {"tied": "linear_1", "act:1": "act:1", "act:2": "act:2"}),
        (tl.module("act:1"), {"act:1": "act:1"}),
        (tl.module_input("head"), {"head": "act:2"}),
        (tl.module_input("head") | ["head"], {"head input": "act:2", "head": "head"}),
        (tl.func("sub") | ["embed"], {"embed": "embed", "sub_1_3": "sub_1"}),
    ],
    ids=str,
)
def test_it_joins_each_site_over_the_batches(model, wrap, sites, labels):
    log = tl.trace(model, IDS)
    values = tl.collect(model, map(wrap, IDS.split(3)), sites)
    assert list(values) == list(labels)
    torch.testing.assert_close(values, {key: log[label].out for key, label in labels.items()})
    assert not any(value.requires_grad for value in values.values())
    assert_nothing_installed()


@pytest.mark.parametrize("wrap", [tuple, lambda pair: dict(ids=pair[0], attention_mask=pair[1])])
def test_named_reductions_skip_padding_on_either_side(model, wrap):
    table = model.embed.weight.data
    table[0] = torch.nan
    padded = [torch.tensor([[1, 2, 0], [0, 3, 4]]), torch.tensor([[5]])]
    batches = [wrap((ids, (ids != 0).long())) for ids in padded]
    means = torch.stack([table[[1, 2]].mean(0), table[[3, 4]].mean(0), table[5]])
    torch.testing.assert_close(tl.collect(model, batches, "embed", reduce="mean")["embed"], means)
    last = tl.collect(model, batches, "embed", reduce="last_token")["embed"]
    assert torch.equal(last, table[[2, 4, 5]])


def test_a_decoder_is_not_reduced_with_the_mask_of_the_encoder():
    def run(self, x, attention_mask, decoder_x):
        return self.encoder(x), self.decoder(decoder_x)

    x, model = torch.tensor([[[1.0], [3.0]]]), Net(run, encoder=nn.Tanh(), decoder=nn.Identity())
    batch = {"x": x, "attention_mask": torch.tensor([[1, 0]]), "decoder_x": x}
    values = tl.collect(model, [batch], "*", reduce="last_token")
    assert (values["encoder"].item(), values["decoder"].item()) == (x[0, 0].tanh().item(), 3)


@pytest.mark.parametrize("streams", [False, True])
def test_nothing_of_a_finished_batch_stays_but_its_reduced_value(model, streams, tmp_path):
    made = []
    model.head.register_forward_hook(lambda _, args, out: made.append(weakref.ref(out)))

    def batches():
        for ids in IDS.split(1):
            assert not any(reference() is not None for reference in made)
            yield ids

    path = tmp_path / "a.safetensors" if streams else None
    values = tl.collect(model, batches(), "head", reduce=lambda h: h[:, 0], path=path)
    assert len(made) == 4
    assert values["head"].untyped_storage().nbytes() == 4 * 5 * 4


def test_the_file_is_plain_safetensors(model, tmp_path):
    model, path = model.bfloat16(), tmp_path / "new" / "a.safetensors"
    sites = tl.module("head") | tl.module_input("embed")
    values = tl.collect(model, IDS.split(3), sites, path=path)
    expected = tl.collect(model, IDS.split(3), sites)
    assert torch.equal(expected["embed"], IDS)
    for found in (dict(values), load_file(path)):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_a_job_that_stops_keeps_its_finished_batches(model, tmp_path, error):
    def batches(count):
        yield from IDS.split(1)[:count]
        # This is what a job that was killed now would leave.
        assert len([load_file(part) for part in tmp_path.glob("*.batches/*")]) == count
        raise error

    path = tmp_path / "a.safetensors"
    tl.collect(model, [IDS], "embed", path=path)
    for count in (3, 2, 0):
        with pytest.raises(error) as raised:
            tl.collect(model, batches(count), "embed", path=path)
        assert ("a.partial" in str(getattr(raised.value, "__notes__", ""))) == bool(count)
    rows = {"a.safetensors": 4, "a.partial.safetensors": 3, "a.partial.2.safetensors": 2}
    assert {file.name for file in tmp_path.iterdir()} == rows.keys()
    for name, count in rows.items():
        with safe_open(tmp_path / name, "pt") as file:
            assert torch.equal(file.get_tensor("embed"), model.embed(IDS[:count]))
            assert file.metadata() == ({"partial": "true"} if count < 4 else None)


@pytest.mark.parametrize(
    ("batches", "settings", "cause"),
    [
        (
            [IDS, IDS[:, :2]],
            {},
            r"'embed' is ragged: .* \[3, 2\] in batch 0 .* \[2, 2\] in batch 1",
        ),
        ([], {}, "batches is empty"),
        (IDS, {}, "split"),
        ([IDS], {"reduce": "max"}, "last_token"),
        ([IDS], {"reduce": lambda h: 1.0}, "returned a float"),
        ([IDS[0]], {"reduce": "mean"}, r"takes \[batch, token, feature\]"),
        ([(IDS, IDS[:, :2])], {"reduce": "mean"}, r"mask has shape \[4, 2\]"),
        ([(IDS, IDS > 5)], {"reduce": "last_token"}, "no token in one row"),
    ],
)
def test_mistakes_are_named(model, batches, settings, cause):
    with pytest.raises(tl.UsageError, match=cause):
        tl.collect(model, batches, "embed", **settings)
    assert_nothing_installed()


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.site = nn.Identity()

    def forward(self, x, attention_mask=None):
        return self.site(x["x"] if isinstance(x, dict) else x)


def test_the_mask_is_found_inside_a_dict_and_behind_a_wrapper():
    x, mask = torch.arange(3.0).view(1, 3, 1), torch.tensor([[1, 1, 0]])
    in_dict = ({"x": x, "attention_mask": mask},)
    for model, batch in ((Masked(), in_dict), (nn.DataParallel(Masked()), (x, mask))):
        (found,) = tl.collect(model, [batch], nn.Identity, reduce="last_token").values()
        assert found.item() == 1


def test_a_reduction_that_would_take_the_wrong_cells_is_refused():
    x = torch.ones(2, 3, 1)
    with pytest.raises(tl.TorchLensError, match="mask is additive"):
        tl.collect(Masked(), [(x, torch.tensor([[0, 0, -1e9]] * 2))], "site", reduce="mean")
    with pytest.raises(tl.TorchLensError, match="batch axis is not known"):
        tl.collect(lambda x: Masked()(x.view(2, 2, 1)), [x[:, :2]], nn.Identity, reduce="mean")


@pytest.mark.parametrize("length", [4, 6])
def test_a_value_that_has_its_sequence_first(length):
    x, inner = torch.randn(4, length, 2), Masked()
    found = tl.collect(lambda x: inner(x.transpose(0, 1)), [x], nn.Identity, reduce="mean")
    torch.testing.assert_close(*found.values(), x.mean(1))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("length", [4, 6])
def test_a_layer_of_torch_in_either_layout(length, batch_first, masked):
    layer = nn.TransformerEncoderLayer(2, 1, 4, 0.0, batch_first=batch_first)
    x, lengths = torch.randn(4, length, 2), torch.tensor([4, 2, 3, 1] if masked else [length] * 4)
    batch = {"src": x if batch_first else x.transpose(0, 1)}
    if masked:
        batch["src_key_padding_mask"] = torch.arange(length) >= lengths[:, None]
    expected = layer(**batch).movedim(1 - batch_first, 0)[range(4), lengths - 1]
    found = tl.collect(layer, [batch], "norm2", reduce="last_token")
    torch.testing.assert_close(found["norm2"], expected)


def test_labels_in_a_batch_are_named_as_the_likely_cause():
    with pytest.raises(TypeError, match="To leave out labels"):
        tl.collect(nn.ReLU(), [(torch.ones(2), torch.ones(2))], "")
