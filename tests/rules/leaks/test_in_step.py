"""Leaks in a recorded training step are found without the model, and what is meant is let be."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchlens_nb as tl
from tests.questions.check.test_check import WIDTH, decoder, left_padded
from tests.rerun.tally import Tally
from tests.rules.silent_bugs import Net
from torchlens_nb.rules.leaks.in_step import leaks_in_step


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def searched(model, *inputs, keywords=None, **options):
    """By code: the function and module of a leak, or why it was not looked for."""
    optimizer, runs = torch.optim.SGD(model.parameters(), 0.1), Tally()
    model.register_forward_hook(lambda *_: runs.append(1))
    with tl.record() as log:
        output = model(*inputs, **(keywords or {}))
        getattr(output, "logits", output).float().square().mean().backward()
        optimizer.step()
    before = [value.clone() for value in (*model.state_dict().values(), torch.get_rng_state())]
    results = leaks_in_step(log.recording, 1, **options)
    assert all(map(torch.equal, before, (*model.state_dict().values(), torch.get_rng_state())))
    assert len(runs) == 1
    ops = log.recording.document.ops
    return {
        code: next((ops[it.op].func for it in result.findings), result.not_checked)
        for code, result in results.items()
    }


@pytest.mark.parametrize(
    ("bug", "code", "funcs"),
    [
        (None, "future_leak", [""]),
        ("mask", "future_leak", ["matmul"]),
        ("axis", "future_leak", ["softmax"]),
        ("rows", "batch_leak", ["reshape", "permute"]),
        ("padding", "padding_leak", ["softmax"]),
    ],
)
def test_bugs_in_attention(bug, code, funcs):
    ids, keep = left_padded(4, 7)
    found = searched(decoder(bug), ids, keep, batch_dim=0, causal_dim=1, padding=~keep)
    assert found[code] in funcs
    assert bug or set(found.values()) == {""}


def test_batch_norm_and_dropout_are_no_leak_and_hide_none():
    layers = [nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(6), nn.Dropout()]
    x = torch.randn(4, 6, WIDTH)
    assert searched(nn.Sequential(*layers), x, batch_dim=0) == {"batch_leak": ""}
    time_first = Net(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(WIDTH, WIDTH, 2, dropout=0.1))
    assert searched(nn.Sequential(*layers, time_first), x, batch_dim=0) == {"batch_leak": "lstm"}


@pytest.mark.parametrize(
    "mix",
    [
        lambda h: h + h.std(0),
        lambda h: 0.7 * h + 0.3 * h[torch.randperm(len(h))],
        lambda h: (h @ h.T).softmax(1) @ h,
        lambda h: (h / h.abs().max() * 7).round(),
    ],
)
def test_rows_that_are_mixed_on_purpose(mix):
    model = Net(lambda m, x: mix(m.layer(x)), layer=nn.Linear(WIDTH, WIDTH))
    assert "may be meant" in searched(model, torch.randn(6, WIDTH), batch_dim=0)["batch_leak"]


def test_a_padded_position_that_sees_everything_under_a_mask_of_unknown_meaning():
    def forward(m, ids, keep):
        seen = torch.ones(7, 7, dtype=torch.bool).tril() & keep[:, None]
        x = m.table(ids)
        return (x @ x.mT).masked_fill(~seen, -1e4).softmax(2) @ x

    model, (ids, keep) = Net(forward, table=nn.Embedding(20, WIDTH)), left_padded(4, 7)
    assert searched(model, ids, keep, causal_dim=1) == {"future_leak": ""}
    assert "not known" in searched(model, ids[:2], keep[:2], causal_dim=1)["future_leak"]


def test_what_cannot_be_recomputed_is_not_checked():
    def forward(m, x):
        return F.pad(h := m.layer(x), (0, int(h.sum().abs() * 0))) * h.sum().item()

    model = Net(forward, layer=nn.Linear(WIDTH, WIDTH))
    assert "Python read" in searched(model, torch.randn(6, WIDTH), batch_dim=0)["batch_leak"]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_model_of_transformers_with_its_mask_and_labels():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=20)
    ids, keep = left_padded(4, 7)
    given = {"attention_mask": keep.long(), "labels": ids.masked_fill(~keep, -100)}
    model = transformers.GPT2LMHeadModel(config)
    found = searched(model, ids, keywords=given, batch_dim=0, causal_dim=1)
    assert found == {"batch_leak": "", "future_leak": "", "padding_leak": ""}
