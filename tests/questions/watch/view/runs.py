"""Runs whose histories are filled in directly, so that their true values are known."""

import numpy as np
from msgspec.structs import replace

from torchlens_nb.questions.watch.result import Run
from torchlens_nb.records.history import History
from torchlens_nb.records.run import RunState


def state_of(steps, layers=(("0", "Linear"), ("1", "ReLU"), ("head", "Linear")), **values):
    """Each of `values` is a function of the step, which gives None where nothing is measured."""
    state = RunState("Net")
    state.steps = steps
    state.history.add_layers(*map(list, zip(*layers, strict=True)))
    for step in range(steps):
        for name, value_at in values.items():
            if isinstance(value := value_at(step), list | np.ndarray):
                state.history.set_layers(step, name, np.array(value, float))
            elif value is not None:
                state.history.set(step, name, value)
    return state


def zigzag(steps=5000):
    """Its mean is 2 all through, while the peak of any two steps is 3."""

    def loss(step):
        return 1 + 2 * (step % 2)

    return Run(state_of(steps, loss=loss, grad_norm=lambda step: [loss(step)] * 3))


def without_means(run):
    """With only what the first release kept of a history."""
    packed = replace(run.history.pack(), means=b"", series={}, layer_types=[])
    run.state.history = History.unpack(packed)
    return run
