"""The rules about losses, and the deliberate code that looks like their faults."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

import torchlens_nb as tl
from tests.rules.silent_bugs import codes, only

CLASSES = torch.arange(6) % 3
BITS = F.one_hot(CLASSES).float()
ROW = torch.linspace(-1, 1, 6)
OTHER = torch.linspace(0, 3, 18).view(6, 3)


def with_loss(loss, width):
    with warnings.catch_warnings(action="ignore"):
        return tl.trace(nn.Linear(4, width), torch.randn(6, 4), backward=loss)


@pytest.mark.parametrize(
    ("loss", "func"),
    [
        (lambda y: F.cross_entropy(y.softmax(-1), CLASSES), "cross_entropy"),
        (lambda y: nn.CrossEntropyLoss()(nn.Softmax(1)(y), CLASSES), "cross_entropy"),
        (lambda y: F.cross_entropy(y.sigmoid(), CLASSES), "cross_entropy"),
        (lambda y: F.cross_entropy(input=y.softmax(1), target=CLASSES), "cross_entropy"),
        (lambda y: F.cross_entropy(y[None].softmax(2)[:, 1:].flatten(0, 1), CLASSES[1:]), "cross"),
        (lambda y: F.binary_cross_entropy_with_logits(y.sigmoid().float(), BITS), "binary"),
        (lambda y: F.binary_cross_entropy(y.sigmoid().sigmoid(), BITS), "sigmoid"),
        (lambda y: F.nll_loss(y.softmax(1).log_softmax(1), CLASSES), "log_softmax"),
        (lambda y: F.nll_loss(y.softmax(1).softmax(1).log(), CLASSES), "softmax"),
        (lambda y: F.nll_loss(y.softmax(1), CLASSES), "nll_loss"),
        (lambda y: F.cross_entropy(y.softmax(1) + 1e-8, CLASSES), "cross_entropy"),
        (lambda y: F.cross_entropy(torch.stack([y.softmax(1)] * 2).mean(0), CLASSES), "cross"),
        (lambda y: -(y.softmax(1).softmax(1).log() * BITS).sum(), "softmax"),
        (lambda y: Categorical(logits=y.softmax(1)).log_prob(CLASSES).sum(), "logsumexp"),
        (lambda y: F.kl_div(y.softmax(1), BITS, reduction="sum"), "kl_div"),
    ],
)
def test_probabilities_in_place_of_logits(loss, func):
    assert only(with_loss(loss, 3), "double_softmax").op.func_name.startswith(func)


@pytest.mark.parametrize(
    ("loss", "evidence"),
    [
        (lambda y: F.nll_loss(y, CLASSES), "raw result of linear_1_1"),
        (lambda y: nn.NLLLoss()(y[None].flatten(0, 1), CLASSES), "raw result of linear_1_1"),
        (lambda y: F.ctc_loss(y, CLASSES[1:3], (6,), (2,)), "raw result of linear_1_1"),
        (lambda y: F.nll_loss(y.log_softmax(0), CLASSES), "axis 0, and the classes are on axis 1"),
    ],
)
def test_no_softmax_over_the_classes(loss, evidence):
    assert evidence in str(only(with_loss(loss, 3), "missing_softmax"))


@pytest.mark.parametrize(
    "loss",
    [
        lambda y: F.nll_loss(y.log_softmax(-1), CLASSES),
        lambda y: F.nll_loss(y.T.log_softmax(0).T, CLASSES),
        lambda y: F.nll_loss((1 - y.softmax(1)) ** 2 * y.log_softmax(1), CLASSES),
        lambda y: F.nll_loss(F.linear(y.log_softmax(1), torch.eye(3)), CLASSES),
        lambda y: F.nll_loss(y, CLASSES, reduction="none").square().mean(),
        lambda y: F.ctc_loss(y.log_softmax(1), CLASSES[1:3], (6,), (2,)),
    ],
)
def test_log_probabilities_and_lookups_are_left_alone(loss):
    assert "missing_softmax" not in codes(with_loss(loss, 3))


@pytest.mark.parametrize(
    "loss",
    [
        lambda y: F.cross_entropy(y, CLASSES) + y.softmax(1).square().mean(),
        lambda y: F.cross_entropy(y.log_softmax(1), CLASSES),
        lambda y: F.cross_entropy(y.softmax(1).log(), CLASSES),
        lambda y: F.cross_entropy(y, OTHER.softmax(1)),
        lambda y: F.cross_entropy(y.softmax(1) @ OTHER[:3], CLASSES),
        lambda y: F.cross_entropy(y.sigmoid() * y, CLASSES),
        lambda y: F.cross_entropy(30 * y.sigmoid(), CLASSES),
        lambda y: Categorical(y.softmax(1)).log_prob(CLASSES).sum(),
        lambda y: F.binary_cross_entropy(y.sigmoid(), BITS),
        lambda y: F.kl_div(y.log_softmax(1), OTHER.softmax(1), reduction="sum"),
    ],
)
def test_probabilities_where_they_belong(loss):
    assert codes(with_loss(loss, 3)) == []


@pytest.mark.parametrize(
    "loss",
    [
        lambda y: ((y - ROW) ** 2).mean(),
        lambda y: (ROW - y).abs().sum(1).mean(),
        lambda y: (y.sigmoid() - ROW * 2).pow(2).mean().sqrt(),
        lambda y: (y.squeeze(1) - OTHER[:, :1]).square().mean(),
        lambda y: (y.view(-1, 1) - ROW).square().mean(),
        lambda y: -(y.squeeze(1) * OTHER.sum(1, keepdim=True)).mean(),
        lambda y: F.mse_loss(y, ROW),
        lambda y: nn.L1Loss()(y.squeeze(), ROW[:, None]),
        lambda y: F.smooth_l1_loss(y, ROW[None]),
        lambda y: F.mse_loss(y, ROW + 0.9 * OTHER[:, :1]),
        lambda y: -(ROW * y.sigmoid().log() + (1 - ROW) * (1 - y.sigmoid()).log()).mean(),
        lambda y: torch.where((d := y - ROW).abs() < 1, d * d, d.abs()).mean(),
    ],
)
def test_a_column_against_a_row(loss):
    assert only(with_loss(loss, 1), "broadcast").numbers == {"cells": 6, "pairs": 36}


def test_a_channel_axis_against_none():
    masks = torch.rand(4, 5, 5)
    log = tl.trace(
        nn.Conv2d(1, 1, 1), torch.randn(4, 1, 5, 5), backward=lambda y: (y * masks).sum()
    )
    assert "[4, 1, 5, 5] against [4, 5, 5] broadcasts to [4, 4, 5, 5]" in str(
        only(log, "broadcast")
    )


def squared_distances(a, b):
    return a.square().sum(1, keepdim=True) + b.square().sum(1) - 2 * a @ b.T


@pytest.mark.parametrize(
    "loss",
    [
        lambda y: (y[:, 0] - ROW).square().mean(),
        lambda y: (y[:, None] - OTHER[None]).square().sum(-1).mean(),
        lambda y: (y[:, 0, None] - ROW).abs().mean(),
        lambda y: (y[:, 0].unsqueeze(1) - ROW).relu().mean(),
        lambda y: (y[:, 0].view(-1, 1) - ROW).relu().mean(),
        lambda y: (y.unsqueeze(1) - OTHER).square().mean(),
        lambda y: ((s := y.sum(1, keepdim=True)) - s.T).square().mean(),
        lambda y: ((s := y.sum(1, keepdim=True)) - s.squeeze()).square().mean(),
        lambda y: (y[:, :1] - y[:, 0]).abs().mean(),
        lambda y: (y[:, :1] - ROW).abs().min(1).values.mean(),
        lambda y: (y[:, :1] - ROW).logsumexp(1).mean(),
        lambda y: ((y[:, :1] - ROW) * torch.eye(6)).sum(),
        lambda y: (y[:, :1] - ROW[:4]).square().mean(),
        lambda y: squared_distances(y, OTHER).mean(),
        lambda y: (-squared_distances(y, y)).exp().mean(),
        lambda y: F.cross_entropy(y[:, :1] * ROW, torch.arange(6)),
        lambda y: F.mse_loss(y[:, :1] * ROW, torch.eye(6)),
    ],
)
def test_deliberate_pairs(loss):
    assert codes(with_loss(loss, 3)) == []
