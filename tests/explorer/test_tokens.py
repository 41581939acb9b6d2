"""Tokens go on the sequence axes, and each sample gets its own, however sizes coincide."""

import pytest
import torch
from torch import nn

import torchlens_nb as tl
from torchlens_nb.errors import UsageError
from torchlens_nb.explorer.array_requests import ArrayRequests

TWO = [["a", "b", "c"], ["d", "e", "f"]]


def info_of(recording, requests, op=0):
    request = {"type": "array_info", "target": {"kind": "op", "index": op}}
    return requests.handle(recording, request)[0]


def bare(tensor, tokens):
    widget = tl.explore(tensor)
    recording = widget.recording
    widget.close()
    return info_of(recording, ArrayRequests(tokens))


def language_model(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 6, "hidden_size": 36, "vocab_size": 6}
    kind, attention = name.split()
    if kind == "llama":
        sizes |= {"num_key_value_heads": 3, "intermediate_size": 6}
    config = transformers.AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=0, **sizes)
    model = transformers.AutoModel.from_config(config, attn_implementation=attention).eval()
    return lambda batch, length: tl.trace(model, torch.ones(batch, length, dtype=torch.long))


def encoder_layer(_):
    model = nn.TransformerEncoderLayer(6, 6, 6, dropout=0, batch_first=True)
    return lambda batch, length: tl.trace(model, torch.ones(batch, length, 6))


@pytest.mark.parametrize(
    ("make", "name"),
    [(language_model, it) for it in ("gpt2 eager", "gpt2 sdpa", "llama eager", "bert sdpa")]
    + [(encoder_layer, "")],
)
def test_with_as_many_heads_and_features_as_tokens_only_the_sequence_has_them(make, name):
    """The true axes are those whose size follows the length, or the batch."""
    run = make(name)
    log, longer, larger = (run(*sizes).recording for sizes in ((2, 6), (2, 7), (5, 6)))
    requests, labelled, wrong = ArrayRequests([[*"abcdef"], [*"ghijkl"]]), 0, []
    for ops in zip(*(it.document.ops for it in (log, longer, larger)), strict=True):
        sizes = [*enumerate(zip(*(op.shape for op in ops), strict=True))]
        tokens = [axis for axis, (size, other, _) in sizes if (size, other) == (6, 7)]
        samples = [axis for axis, (size, _, other) in sizes if size != other]
        info = info_of(log, requests, ops[0].index)
        labelled += bool(info.token_axes)
        found = info.token_axes, [info.samples.axis] if info.token_axes else []
        if found != ((tokens, samples) if tokens and samples else ([], [])):
            wrong.append((ops[0].label, ops[0].shape, found, tokens))
    assert wrong == []
    assert labelled > 5


def test_samples_are_followed_into_an_axis_that_they_share_with_the_heads():
    log = tl.trace(
        lambda x: x.view(2, 3, 4, 2).transpose(1, 2).reshape(8, 3, 2), torch.ones(2, 3, 8)
    )
    info = info_of(log.recording, ArrayRequests(TWO), 3)
    assert (info.token_axes, info.samples.axis, info.samples.step) == ([1], 0, 4)


def test_one_list_labels_only_the_first_sample():
    info = bare(torch.ones(2, 3, 8), TWO[0])
    assert (info.tokens, info.samples.total) == (TWO[:1], 2)
    assert "only the first sample" in info.notes[0]


def test_one_list_labels_every_head_of_a_pattern():
    info = bare(torch.ones(4, 3, 3), TWO[0])
    assert (info.token_axes, info.samples, info.notes) == ([1, 2], None, [])


def test_lists_that_do_not_fit_the_batch_are_not_shown():
    info = bare(torch.ones(4, 3, 8), TWO)
    assert info.notes == ["tokens are not shown: there are 2 lists of them for 4 samples"]
    assert not info.token_axes
    with pytest.raises(UsageError, match="from 1 to 2 tokens; pad"):
        ArrayRequests([["a"], ["a", "b"]])
