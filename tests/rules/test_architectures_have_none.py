"""Correct architectures, as their authors wrote them, have no finding."""

import pytest
import torch

import torchlens_nb as tl
from tests.capture.architectures import build
from tests.rules.silent_bugs import codes
from torchlens_nb.tensors.containers import find_tensors


@pytest.mark.parametrize("name", ["gemma2", "bert", "t5", "resnet", "mixtral"])
def test_a_step_and_a_check(name):
    model, inputs = build(name)
    optimizer = torch.optim.AdamW(model.train().parameters())
    with tl.record(model) as log:
        output = next(it for _, it in find_tensors(model(**inputs)) if it.requires_grad)
        (output * torch.randn_like(output)).mean().backward()
        optimizer.step()
    assert (codes(log), log.findings.not_checked) == ([], ())
    mask = inputs.get("attention_mask")
    causal_dim = 1 if name in ("gemma2", "t5", "mixtral") else None
    padding = None if mask is None else mask == 0
    assert codes(tl.check(model, **inputs, causal_dim=causal_dim, padding=padding)) == []
