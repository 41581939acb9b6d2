"""Ctrl-C at random moments. `TORCHLENS_INTERRUPTS=500` makes the long run."""

import collections
import contextlib
import itertools
import os
import random
import signal
import sys

import numpy as np
import pytest
import torch
from torch import nn

import torchlens_nb as tl
from tests.capture.helpers import assert_nothing_installed

COUNT = int(os.environ.get("TORCHLENS_INTERRUPTS", "8"))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(5, 2, max_norm=0.5), nn.BatchNorm1d(2)
        self.calls, self.recent, self.noise = 0, collections.deque(), torch.Generator()

    def forward(self, ids):
        self.calls += 1
        with torch.no_grad():
            self.recent.append(torch.rand(1, generator=self.noise).item())
        return self.norm(self.table(ids) * torch.rand(2)) * (random.random() + np.random.rand())


def start():
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    return Stateful()


def everything(model):
    tensors = [*model.state_dict().values(), model.noise.get_state(), torch.get_rng_state()]
    switches = torch.is_grad_enabled(), torch.backends.mha.get_fastpath_enabled()
    grads = [weight.grad for weight in model.parameters()]
    own = model.calls, list(model.recent), [sorted(vars(it)) for it in model.modules()]
    return [it.tolist() for it in tensors], switches, grads, own, random.random(), np.random.rand()


def interrupted(call, moment, code=None):
    """Sends SIGINT at that call or return of a function, and says how many there were."""
    events = itertools.count()

    def profiler(frame, event, argument):
        if code in (None, frame.f_code) and next(events) == moment:
            signal.raise_signal(signal.SIGINT)

    with contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(profiler)
        try:
            call()
        finally:
            sys.setprofile(None)
    return next(events)


IDS = torch.arange(3)
SWEEP = {"sites": "*", "action": tl.zero_ablate(), "metric": lambda y: y[:, 0], "over": 1}
QUESTIONS = {
    "check": lambda model: tl.check(model, IDS),
    "sweep": lambda model: tl.sweep(model, IDS, batch_dim=0, **SWEEP),
    "profile": lambda model: tl.profile(model, IDS, backward=torch.sum),
}


@pytest.mark.filterwarnings("ignore::torchlens_nb.TorchLensWarning")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("question", QUESTIONS)
def test_nothing_is_left_half_changed(question, monkeypatch):
    monkeypatch.setattr("torchlens_nb.questions.profile.measure.MOST_ROUNDS", 3)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    allowed, ask = [everything(start())], QUESTIONS[question]
    if question == "profile":
        (model := start())(IDS)
        allowed.append(everything(model))
    ask(start())
    model = start()
    length = interrupted(lambda: ask(model), None)
    assert everything(model) == allowed[-1]
    try:
        for moment in random.Random(0).sample(range(length), COUNT):
            model = start()
            interrupted(lambda model=model: ask(model), moment)
            assert everything(model) in allowed, moment
            assert_nothing_installed()
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler, moment
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.filterwarnings("ignore::torchlens_nb.TorchLensWarning")
def test_grad_mode_survives_an_interrupt_inside_torchs_own_switches(ctrl_c):
    model = nn.Sequential(nn.Embedding(5, 2, max_norm=0.5))

    def ask():
        tl.sweep(model, IDS, sites="0", action=tl.scale(2), metric=torch.sum)

    code = torch.inference_mode.__enter__.__code__
    for moment in range(interrupted(ask, None, code)):
        interrupted(ask, moment, code)
        assert (torch.is_grad_enabled(), torch.is_inference_mode_enabled()) == (True, False), moment
