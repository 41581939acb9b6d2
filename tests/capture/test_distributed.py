"""Two real gloo processes on loopback, started by `torchrun`."""

import pytest

from tests.capture import two_ranks
from tests.torchrun import outcomes_on_two_ranks


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return outcomes_on_two_ranks(two_ranks.__file__, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("check", two_ranks.CHECKS)
def test_on_both_ranks(outcomes, check):
    for outcome in outcomes:
        assert outcome[check] == "passed", outcome[check]
