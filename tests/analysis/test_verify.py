import pytest
import torch
from msgspec.structs import replace
from torch import nn

import torchlens_nb as tl


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Dropout())


@pytest.fixture
def log(model):
    return tl.trace(model, torch.randn(4, 3))


def wrong(log):
    proof = log.verify()
    assert not proof.ok
    return [mismatch.label for mismatch in proof.mismatches]


def test_the_badge_waits_for_a_proof(log):
    assert "not replayed" in str(log)
    proof = log.verify()
    assert (proof.ok, proof.checked, proof.skipped) == (True, 4, 0)
    assert "4 ops replayed" in str(log)


def test_random_ops_replay_and_leave_their_generators_alone():
    generator = torch.Generator()

    def run(x):
        return torch.rand(3, generator=generator) + torch.randn_like(x).normal_() + x.bernoulli()

    log = tl.trace(run, torch.rand(3))
    states = generator.get_state(), torch.get_rng_state()
    assert log.verify().ok
    torch.testing.assert_close((generator.get_state(), torch.get_rng_state()), states)


@pytest.mark.parametrize("quietly", [False, True])
def test_a_corrupted_value_is_found(log, quietly):
    value = log["tanh_1"].out
    (value.data if quietly else value)[0, 0] += 0.01
    assert wrong(log)[0] == "tanh_1_2"


@pytest.mark.parametrize("in_arguments", [False, True])
def test_a_wrong_edge_is_found(log, in_arguments):
    op = log.recording.document.ops[3]
    op.parents = (1,)
    if in_arguments:
        op.args = (replace(op.args[0], op=1), *op.args[1:])
    assert wrong(log) == ["linear_2_3"]


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.detach().mul_(1 + 1e-7),
        lambda weight: weight.data.add_(1),
        lambda weight: setattr(weight, "data", weight.data + 1),
    ],
)
def test_a_changed_parameter_is_found(model, log, change):
    change(model[2].weight)
    assert wrong(log) == ["linear_2_3"]


def test_skips_come_with_reasons():
    log = tl.trace(lambda x: torch.empty(2).copy_(x), torch.ones(2))
    assert log.verify().ok
    assert "1 skipped (1 uninitialised)" in str(log)


def test_replay_ignores_the_callers_autocast():
    log = tl.trace(torch.matmul, torch.randn(3, 3), torch.randn(3, 3))
    with torch.autocast("cpu"):
        assert log.verify().ok


def test_a_parameter_that_was_converted_counts_as_changed():
    model = nn.Linear(3, 3)
    log = tl.trace(model, torch.ones(3))
    model.double()
    assert log.verify().mismatches[0].reason == "weight has changed since capture"
