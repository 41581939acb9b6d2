"""`tl.check`: each leak is found at the op where it enters, and correct models have none."""

import collections
import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchlens_nb as tl
from tests.rerun.tally import Tally
from tests.rules.silent_bugs import Net, codes, mlp, only

WIDTH = 8


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def attend(m, x, keep):
    rows, length, _ = x.shape
    parts = m.project(x).chunk(3, -1)
    if m.bug == "heads":
        q, k, v = (part.reshape(rows, 2, length, -1) for part in parts)
    else:
        q, k, v = (part.unflatten(2, (2, -1)).transpose(1, 2) for part in parts)
    seen = torch.ones(length, length, dtype=torch.bool).tril(int(m.bug == "mask"))
    if m.bug != "padding":
        seen = seen & (keep[:, None, None] | torch.eye(length, dtype=torch.bool))
    scores = (q @ k.mT).masked_fill(~seen, -1e4)
    mixed = F.dropout(scores.softmax(2 if m.bug == "axis" else 3), 0.1, m.training) @ v
    mixed = mixed.permute(2, 0, 1, 3) if m.bug == "rows" else mixed.transpose(1, 2)
    return mixed.reshape(x.shape)


def decoder(bug=None):
    def forward(m, ids, keep):
        x = m.table(ids)
        for block in m.blocks:
            x = x + block(x, keep)
        return m.head(x)

    bugs = (None, bug, None)
    blocks = [Net(attend, project=nn.Linear(WIDTH, 3 * WIDTH), bug=it) for it in bugs]
    table = nn.Embedding(20, WIDTH)
    return Net(forward, table=table, blocks=nn.ModuleList(blocks), head=mlp(WIDTH, 16, 20))


def left_padded(rows, length):
    keep = torch.arange(length) >= torch.arange(1, rows + 1)[:, None] % 3
    return torch.randint(1, 20, (rows, length)) * keep, keep


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "length"), [(2, 7), (8, 8)])
@pytest.mark.parametrize(
    ("bug", "code", "funcs"),
    [
        (None, None, ""),
        ("mask", "future_leak", "matmul"),
        ("axis", "future_leak", "softmax"),
        ("heads", "future_leak", "reshape"),
        ("rows", "batch_leak", "reshape permute"),
        ("padding", "padding_leak", "softmax"),
    ],
)
def test_bugs_in_attention(bug, code, funcs, rows, length, dtype):
    ids, keep = left_padded(rows, length)
    log = tl.check(decoder(bug).to(dtype), ids, keep, causal_dim=1, padding=~keep)
    if bug is None:
        assert "padding affects no real result" in log.card().text
        assert codes(log) == []
        return
    finding = log.findings[0]
    assert (finding.code, finding.module) == (code, "blocks.1")
    assert finding.op.func_name in funcs.split()
    assert f"test_check.py:{finding.op.source.line}" in str(finding)
    assert bug in ("rows", "heads", "axis") or len(log.findings) == 1


def around(function, **parts):
    """The function between two layers, so that the place of a leak is not at either end."""
    inner = Net(function, **parts)
    return nn.Sequential(mlp(WIDTH, WIDTH, WIDTH), inner, nn.Dropout(0.1), nn.LazyLinear(5))


def checked(model, x, **options):
    model(x)
    return tl.check(model, x, **options)


def on_channels(layer):
    return lambda m, x: layer(m, x.mT).mT


@pytest.mark.parametrize(
    ("function", "parts", "func"),
    [
        (lambda m, x: x - x.mean(0), {}, "mean"),
        (lambda m, x: x / x.std(), {}, "std"),
        (lambda m, x: x.softmax(0), {}, "softmax"),
        (lambda m, x: x + x[0], {}, "getitem"),
        (lambda m, x: x + 1e-3 * x[-1], {}, "getitem"),
        (lambda m, x: x + x.roll(1, 0), {}, "roll"),
        (lambda m, x: x.flip(0), {}, "flip"),
        (lambda m, x: x.transpose(0, 1).reshape(x.shape), {}, "reshape"),
        (lambda m, x: x.transpose(0, 1).flatten(0, 1).tanh().view(x.shape), {}, "view"),
        (lambda m, x: x + x.mean(1).repeat(6, 1).view(x.shape), {}, "view"),
        (lambda m, x: m.rnn(x)[0], {"rnn": nn.LSTM(WIDTH, WIDTH)}, "lstm"),
        (lambda m, x: m.attn(x, x, x)[0], {"attn": nn.MultiheadAttention(WIDTH, 2)}, "bmm"),
    ],
)
def test_rows_that_mix(function, parts, func):
    finding = only(checked(around(function, **parts), torch.randn(4, 6, WIDTH)), "batch_leak")
    assert (finding.op.func_name, finding.module[0]) == (func, "1")


CONV = {"conv": nn.Conv1d(WIDTH, WIDTH, 3, padding=2)}
BOTH_WAYS = {"rnn": nn.GRU(WIDTH, 4, batch_first=True, bidirectional=True)}


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize(
    ("function", "parts", "func"),
    [
        (lambda m, x: x - x.mean(1, keepdim=True), {}, "mean"),
        (lambda m, x: x + x.roll(-1, 1), {}, "roll"),
        (lambda m, x: F.scaled_dot_product_attention(x, x, x), {}, "scaled_dot_product_attention"),
        (lambda m, x: m.rnn(x)[0], BOTH_WAYS, "gru"),
        (on_channels(lambda m, x: m.conv(x)[..., 1:-1]), CONV, "getitem"),
        (on_channels(lambda m, x: F.group_norm(x, 2)), {}, "group_norm"),
        (on_channels(lambda m, x: F.avg_pool1d(x, 2).repeat_interleave(2, 2)), {}, "avg_pool1d"),
    ],
)
def test_positions_that_see_later_ones(function, parts, func, rows):
    log = checked(around(function, **parts), torch.randn(rows, 12, WIDTH), causal_dim=1)
    assert only(log, "future_leak").op.func_name == func


def experts(m, x):
    flat = x.flatten(0, 1)
    choice, out = m.gate(flat).argmax(1), torch.zeros_like(flat)
    for number, expert in enumerate(m.experts):
        out[choice == number] = expert(flat[choice == number])
    return out.view(x.shape)


def fourier(m, x):
    spectrum = torch.fft.rfft(x, 24, 1) * torch.fft.rfft(m.kernel, 24, 0)
    return torch.fft.irfft(spectrum, 24, 1)[:, :12]


@pytest.mark.parametrize(
    ("function", "parts"),
    [
        (lambda m, x: x.cumsum(1), {}),
        (lambda m, x: (x - x.max()).softmax(-1), {}),
        (lambda m, x: x + torch.randn_like(x) * random.random(), {}),
        (lambda m, x: x.transpose(0, 1).flatten(0, 1).view(12, 4, -1).transpose(0, 1), {}),
        (lambda m, x: x.transpose(0, 1), {}),
        (lambda m, x: x.flatten(0, 1), {}),
        (lambda m, x: torch.cat([x.new_ones(4, 2, WIDTH), x], 1).cumsum(1), {}),
        (lambda m, x: F.scaled_dot_product_attention(x, x, x, None, 0.2, True), {}),
        (lambda m, x: m.rnn(x)[0], {"rnn": nn.LSTM(WIDTH, WIDTH, batch_first=True)}),
        (on_channels(lambda m, x: m.conv(x)[..., :-2]), CONV),
        (on_channels(lambda m, x: m.norm(x)), {"norm": nn.BatchNorm1d(WIDTH)}),
        (experts, {"gate": mlp(WIDTH, 2), "experts": nn.ModuleList([mlp(8, 8), mlp(8, 8)])}),
        (fourier, {"kernel": nn.Parameter(torch.ones(12, WIDTH))}),
    ],
)
def test_correct_models_that_come_close(function, parts):
    log = checked(around(function, **parts), torch.randn(4, 12, WIDTH), causal_dim=1)
    assert codes(log) == []
    gaps = [line for line in log.findings.not_checked if "leak" in line]
    assert all("rounding" in line or "batch norm" in line for line in gaps), gaps


def test_a_leak_beside_batch_norm_is_still_found():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
    assert codes(tl.check(model, x := torch.randn(4, 3, 5, 5))) == []
    model.extend([nn.Softmax(0), nn.BatchNorm1d(36)])
    assert only(tl.check(model, x), "batch_leak").module == "4"


def test_other_layouts_of_the_input():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16)
    x, mask = torch.randn(5, 3, WIDTH), torch.ones(5, 5, dtype=torch.bool).triu(1)
    padded = torch.arange(5) >= torch.tensor([5, 3, 4])[:, None]
    options = {"batch_dim": 1, "causal_dim": 0, "padding": padded}
    assert codes(tl.check(layer, x, mask, padded, **options)) == []
    assert codes(tl.check(layer, x, **options)) == ["future_leak", "padding_leak"]
    assert codes(tl.check(layer, x[:, 0], mask, batch_dim=None, causal_dim=0)) == []
    assert codes(tl.check(layer, x[:, 0], batch_dim=None, causal_dim=0)) == ["future_leak"]
    conv = nn.Conv1d(2, 4, 3, padding=1)
    assert only(tl.check(conv, torch.randn(3, 2, 9), causal_dim=-1), "future_leak").op.index == 1
    nested = Net(lambda m, batch: {"y": batch["x"] - batch["x"].mean(0)})
    assert "output['y']" in str(only(tl.check(nested, {"x": x}), "batch_leak"))


def test_further_inputs_and_outputs_that_have_a_size_by_chance():
    rnn = nn.GRU(WIDTH, 5, 2, batch_first=True)
    log = tl.check(rnn, torch.randn(2, 6, WIDTH), torch.randn(2, 2, 5))
    assert "no row depends on another" in log.card().text
    log = tl.check(lambda x, table: x * table, torch.randn(4, 4, 3), torch.randn(4, 3))
    assert codes(log) == []
    assert "axes cannot be told apart" in log.card().text
    assert codes(tl.check(rnn, torch.randn(3, 2, WIDTH), causal_dim=1)) == []
    strided = nn.Sequential(nn.ZeroPad1d((2, 0)), nn.Conv1d(3, 12, 3, 2))
    assert codes(tl.check(strided, torch.randn(2, 3, 12), causal_dim=2)) == []


def repeated_for_heads(m, x, keep):
    hidden = (~keep)[:, None].expand(-1, 6, -1).repeat(2, 1, 1)
    return m.attn(x, x, x, attn_mask=hidden)[0]


@pytest.mark.parametrize(
    ("function", "func"),
    [
        (lambda m, x, keep: (x * keep[..., None]).sum(1) / keep.sum(1, keepdim=True), None),
        (lambda m, x, keep: x[:, : keep.sum(1).max()].tanh(), None),
        (lambda m, x, keep: (x * keep[..., None]).sum(1) / keep.sum(), "sum"),
        (lambda m, x, keep: x * keep[0, :, None], "getitem"),
        (lambda m, x, keep: x[[0, 1, 3, 2]], "getitem"),
        (repeated_for_heads, "baddbmm"),
    ],
)
def test_rows_that_meet_through_a_mask_or_an_index(function, func):
    model = Net(function, attn=nn.MultiheadAttention(WIDTH, 2, batch_first=True))
    keep = torch.arange(6) < torch.tensor([6, 2, 4, 3])[:, None]
    log = tl.check(model, torch.randn(4, 6, WIDTH), keep)
    assert only(log, "batch_leak").op.func_name == func if func else codes(log) == []
    assert not any("leak" in line for line in log.findings.not_checked)


@pytest.mark.parametrize(
    ("bug", "code"), [(None, None), ("mask", "future_leak"), ("rows", "batch_leak")]
)
def test_a_model_that_returns_only_its_loss(bug, code):
    def loss(m, ids, keep):
        return F.cross_entropy(m.body(ids, keep)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())

    log = tl.check(Net(loss, body=decoder(bug)), *left_padded(2, 7), causal_dim=1)
    if code:
        assert (log.findings[0].code, log.findings[0].module) == (code, "body.blocks.1")
    else:
        assert "another; no position depends on a later one" in log.card().text


def test_padding_that_is_known_by_its_id():
    table = nn.Embedding(20, WIDTH, padding_idx=0)
    ids, keep = left_padded(3, 6)
    for model in (lambda ids: table(ids).sum(1), nn.EmbeddingBag(20, WIDTH, padding_idx=0)):
        log = tl.check(model, ids, padding=~keep)
        assert codes(log) == []
        assert "tells padding by its id" in log.card().text
    assert only(tl.check(lambda ids: table(ids).mean(1), ids, padding=~keep), "padding_leak")

    def pooled(ids, attention_mask):
        return (table(ids) * attention_mask[..., None]).sum(1)

    inverted = only(tl.check(pooled, ids, keep, padding=keep), "padding_leak")
    assert "padding=attention_mask == 0" in str(inverted)


def test_an_encoder_may_look_ahead():
    model = nn.Transformer(WIDTH, 2, 1, 1, 16, batch_first=True)
    source, target = torch.randn(2, 2, 5, WIDTH)
    mask = model.generate_square_subsequent_mask(5)
    assert codes(tl.check(model, source, target, tgt_mask=mask, causal_dim=1)) == []
    finding = only(tl.check(model, source, target, causal_dim=1), "future_leak")
    assert finding.module == "decoder.layers.0.self_attn"


def masked_mean(m, ids):
    real = (ids != 0)[..., None]
    return m.head((m.table(ids) * real).sum(1) / real.sum(1))


def packed(m, ids):
    lengths = ids.gt(0).sum(1)
    sequence = nn.utils.rnn.pack_padded_sequence(m.table(ids), lengths, True, False)
    return m.rnn(sequence)[1]


@pytest.mark.parametrize(
    ("function", "func"),
    [
        (masked_mean, None),
        (packed, None),
        (lambda m, ids: (m.table(ids) * ids.sign()[..., None]).sum(1), None),
        (lambda m, ids: F.cross_entropy(m.table(ids).mT, ids % 8, ignore_index=0), None),
        (lambda m, ids: m.table(ids)[:, ::2], None),
        (lambda m, ids: m.head(m.table(ids)[:, 0]), None),
        (lambda m, ids: m.head(m.table(ids).mean(1)), "mean"),
        (lambda m, ids: m.table(ids).amax(1), "amax"),
        (lambda m, ids: m.head(m.table(ids)[:, -1]), "getitem"),
        (lambda m, ids: m.rnn(m.table(ids))[1], "gru"),
        (lambda m, ids: m.table(ids).square().mean(), "mean"),
    ],
)
def test_pooling_over_padding(function, func):
    rnn = nn.GRU(WIDTH, 5, batch_first=True)
    # The head has as many classes as there are positions.
    model = Net(function, table=nn.Embedding(20, WIDTH), head=nn.Linear(WIDTH, 6), rnn=rnn)
    padded = torch.arange(6) >= torch.tensor([6, 2, 4])[:, None]
    log = tl.check(model, torch.randint(1, 20, (3, 6)) * ~padded, padding=padded)
    assert only(log, "padding_leak").op.func_name == func if func else codes(log) == []


@pytest.mark.parametrize(
    "pair",
    [
        lambda a, b: a @ b.T,
        lambda a, b: (10 * a @ b.T).softmax(1),
        lambda a, b: (a @ b.T, b @ a.T),
        lambda a, b: a @ a.T,
        lambda a, b: F.cosine_similarity(a[:, None], b[None], -1),
        torch.cdist,
    ],
)
def test_a_matrix_of_similarities_is_no_leak_and_hides_none(pair):
    layer, x, y = nn.Linear(3, 6), torch.randn(4, 3), torch.randn(4, 3)
    assert codes(tl.check(lambda x, y: pair(layer(x), layer(y)), x, y)) == []
    log = tl.check(lambda x, y: pair(layer(x - x.mean(0)), layer(y)), x, y)
    assert only(log, "batch_leak").op.func_name == "mean"


def masked_sum(m, ids, attention_mask):
    return (m.table(ids) * attention_mask[..., None]).sum(1)


def with_positions(m, ids, attention_mask):
    return F.dropout(m.table(ids) + m.table(torch.arange(ids.shape[1])), 0.5, m.training)


@pytest.mark.parametrize(
    ("function", "left", "func"),
    [
        (masked_sum, True, None),
        (lambda m, ids, **mask: masked_sum(m, ids, **mask) / ids.shape[1], False, "div"),
        (with_positions, False, None),
        (with_positions, True, "arange"),
    ],
)
def test_the_amount_of_padding(function, left, func):
    model = Net(function, table=nn.Embedding(20, WIDTH))
    mask = (torch.arange(7) < torch.tensor([7, 3, 5])[:, None]).long()
    log = tl.check(model, torch.randint(20, (3, 7)), attention_mask=mask.flip(1) if left else mask)
    assert model.training
    if func is None:
        assert codes(log) == []
        assert not any("leak" in line for line in log.findings.not_checked)
        return
    finding = only(log, "padding_leak")
    assert (finding.op.func_name, "position_ids" in str(finding)) == (func, left)


@pytest.mark.parametrize("as_float", [False, True])
def test_padding_is_read_from_a_key_padding_mask(as_float):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True)
    x, mask = torch.randn(3, 5, WIDTH), torch.arange(5) >= torch.tensor([5, 3, 4])[:, None]
    mask = torch.zeros(3, 5).masked_fill(mask, -torch.inf) if as_float else mask
    log = tl.check(layer, x, src_key_padding_mask=mask)
    assert "padding affects no real result" in log.card().text
    assert only(tl.check(lambda x, key_padding_mask: layer(x), x, mask), "padding_leak")


def test_everything_is_left_as_it_was():
    def forward(m, ids, x):
        m.calls += 1
        m.seen.append(1)
        m.total += 1
        m.last = x.add_(1)
        return m.body(m.table(ids) + x - x.mean(0)) * random.random()

    body = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout())
    table = nn.Embedding(5, 4, max_norm=0.1)
    model = Net(forward, calls=0, seen=[], total=torch.zeros(()), table=table, body=body)
    ids, x = torch.arange(4), torch.randn(4, 4)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    python_state = random.getstate()
    log = tl.check(model, ids, x)
    after = (model.state_dict(), x, torch.get_rng_state())
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert (model.calls, model.seen, float(model.total), hasattr(model, "last")) == (
        0,
        [],
        0,
        False,
    )
    assert random.getstate() == python_state
    assert all(weight.grad is None for weight in model.parameters())
    assert only(log, "batch_leak").op.func_name == "mean"
    assert log.output.equal(model(ids, x))


def test_a_read_only_config_keeps_its_entries():
    class ReadOnly(collections.OrderedDict):
        def update(self, *args, **kwargs):
            raise TypeError("this mapping is read-only")

    model = Net(lambda m, x: x * m.config["width"], config=ReadOnly(width=4))
    assert codes(tl.check(model, torch.randn(4, 4))) == []
    assert model.config == {"width": 4}


@pytest.mark.parametrize("bug", [None, "rows"])
def test_the_number_of_runs(bug):
    model, runs = decoder(bug), Tally()
    model.register_forward_hook(lambda *_: runs.append(1))
    ids, keep = left_padded(2, 40)
    tl.check(model, ids, keep, causal_dim=1, padding=~keep)
    assert 1 < len(runs) <= 8


def test_what_cannot_be_checked_is_said():
    def gaps(*args, **options):
        log = tl.check(*args, **options)
        assert codes(log) == []
        return log.card().text

    x, rows = torch.randn(3, 4, 2), iter(torch.randn(9, 2))
    assert "batch_leak (the batch has one row)" in gaps(torch.tanh, x[:1])
    assert "future_leak (there is one position)" in gaps(torch.tanh, x[:, :1], causal_dim=1)
    assert "padding_leak (nothing is padded)" in gaps(torch.tanh, x, padding=torch.zeros(3, 4))
    assert "did not change with the input" in gaps(torch.zeros_like, x)
    assert "batch_leak (no output has an axis for the rows" in gaps(torch.sum, x)
    pooled = Net(lambda m, x: m.head(x.mean(1)), head=nn.Linear(2, 4))
    assert "future_leak (no output has an axis" in gaps(pooled, x, causal_dim=1)
    assert "other results for the same" in gaps(lambda x: x + random.SystemRandom().random(), x)
    assert "reads from an iterator" in gaps(lambda x: x + next(rows), x)
    assert len(list(rows)) == 8
    assert "raised KeyError" in gaps(lambda y: {True: y}[y.tolist() == x.tolist()], x)
    with pytest.warns(tl.TorchLensWarning, match="batch has one row"):
        tl.testing.assert_healthy(tl.check(torch.tanh, x[:1]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_dim": 3}, r"batch_dim=3 is no axis of x, of shape \[3, 4, 2\]"),
        ({"causal_dim": -4}, "causal_dim=-4 is no axis"),
        ({"causal_dim": "time"}, "causal_dim is an axis"),
        ({"causal_dim": -3}, "both axis 0"),
        ({"padding": torch.zeros(3, 5)}, r"padding has shape \[3, 5\]"),
        ({"padding": torch.ones(3, 4)}, "true everywhere"),
        ({"padding": torch.tensor([4, 2, 3])}, "other values"),
        ({"padding": "left"}, "padding is a tensor"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(tl.UsageError, match=message):
        tl.check(lambda x: x, torch.randn(3, 4, 2), **options)


def test_bad_models_and_inputs():
    with pytest.raises(tl.UsageError, match="needs an input"):
        tl.check(lambda: torch.ones(2))
    with pytest.raises(tl.UsageError, match="has not made its weights"):
        tl.check(nn.LazyLinear(2), torch.ones(2, 2))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as caught:
        tl.check(nn.Linear(3, 2), torch.ones(2, 2))
    assert caught.value.partial_log.outcome == "failed"
