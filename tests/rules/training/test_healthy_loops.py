"""A false alarm costs more than a miss. HEALTHY_SEEDS=20 runs each loop on twenty seeds."""

import os
import random

import pytest
import torch

import torchlens_nb as tl
from tests.rules.training.healthy_loops import LOOPS


@pytest.mark.parametrize("seed", range(int(os.environ.get("HEALTHY_SEEDS", "1"))))
@pytest.mark.parametrize("name", LOOPS)
def test_it_is_quiet(name, seed):
    torch.manual_seed(seed)
    random.seed(seed)
    with tl.watch() as run:
        LOOPS[name]()
    assert ([*map(str, run.findings)], run.notices, run.fault) == ([], (), None)
    assert run.steps >= 12
    assert run.state.checkups


def test_values_that_climb_towards_new_rewards_are_not_growing():
    test_it_is_quiet("q_learning_with_a_replay_buffer", seed=18)
