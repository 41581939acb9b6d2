"""When a layer began to grow, and which growth is a finding."""

import numpy as np
import pytest

from torchlens_nb.analysis.trends import growth_before
from torchlens_nb.records.history import History
from torchlens_nb.rules.training.from_history import history_findings

STEPS = np.arange(200.0)
NOISE = np.exp(np.random.default_rng(0).normal(0, 0.02, 200))


def history_of(types=(), quantities=None, **layers):
    history = History()
    history.add_layers(list(layers), types)
    for step, values in enumerate(zip(*layers.values(), strict=True)):
        for quantity in set(kinds := quantities or ["weight_norm"] * len(values)):
            history.set_layers(
                step, quantity, np.where(np.array(kinds) == quantity, values, np.nan)
            )
    return history


def rising(start, rate, steps=STEPS):
    return np.exp((steps - start).clip(0) * rate)


def onsets(history, step=199, near=""):
    return [(each.layer, each.since) for each in growth_before(history, step, near)]


def test_the_layer_that_grew_first_comes_first_with_its_step():
    late, early = NOISE * rising(170, 0.9), NOISE * rising(120, 0.15)
    history = history_of(level=NOISE, from_zero=STEPS, late=late, early=early)
    assert onsets(history) == [("early", 120), ("late", 170)]


def test_a_slightly_earlier_layer_is_not_passed_over_for_larger_ones_near_the_fault():
    later = {f"block.{n}": rising(105 + n, 0.3) for n in range(4)}
    history = history_of(**later, first=rising(100, 0.1))
    assert onsets(history, near="block")[:2] == [("first", 100), ("block.0", 105)]
    (finding,) = history_findings(history)
    assert (finding.code, finding.module, finding.step) == ("growing", "first", 100)


def test_growth_that_slows_does_not_begin_before_anything_happens():
    assert onsets(history_of(layer=1 + (STEPS - 17).clip(0) ** 0.5)) == [("layer", 17)]


@pytest.mark.parametrize("seed", range(10))
def test_noise_does_not_put_a_gradient_before_the_weight_that_makes_it_grow(seed):
    noise = np.exp(np.random.default_rng(seed).normal(0, 0.3, 200))
    layers = {"effect": noise * rising(150, 0.1), "cause": rising(150, 0.1)}
    history = history_of(quantities=["grad_norm", "weight_norm"], **layers)
    assert [layer for layer, _ in onsets(history)] == ["cause", "effect"]


def test_an_onset_between_samples_is_given_as_a_range_and_a_number_gets_its_type():
    sampled = np.where(STEPS % 5 == 0, rising(152, 0.2), np.nan)
    (growth,) = growth_before(history_of(["ReLU"], ["activation"], **{"mlp.1": sampled}), 199)
    assert growth.describe("Net").startswith("ReLU mlp.1 began to grow between steps 150 and 155:")


@pytest.mark.parametrize(
    "values",
    [
        STEPS,
        STEPS**2,
        1 + STEPS,
        1 + STEPS**0.5,
        1 + 50 * (STEPS > 150),
        1 + 1e4 * (STEPS == 199),
        1.01**STEPS,
    ],
    ids=["from zero", "in a warm-up", "linear", "slowing", "a jump", "a spike", "slow"],
)
def test_growth_as_in_healthy_training_is_no_finding(values):
    assert history_findings(history_of(layer=values * NOISE)) == []


def test_an_empty_history_has_no_finding():
    assert history_findings(History()) == []
