"""The rule `recompiling`, on the real Dynamo."""

import inspect

import pytest
import torch
from torch import nn

from torchlens_nb.rules.compiled.recompiling import Recompilations


@pytest.fixture(autouse=True)
def empty_cache():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.length = 0

    def forward(self, x):
        self.length += 1
        return x * self.length


def found(function, inputs, **options):
    seen = Recompilations(**options)
    polls = [(function(x), seen.poll(step))[1] for step, x in enumerate(inputs)]
    return [finding for finding in polls if finding]


@pytest.mark.parametrize(("same_input", "step"), [(False, 8), (True, 3)])
def test_a_counter_is_named_once_with_its_line(same_input, step):
    model = torch.compile(Counting(), backend="eager", dynamic=False)
    (finding,) = found(model, torch.ones(step + 2, 2), same_input=same_input)
    # The oldest torch gives no line for this guard, which then has that of its function.
    line = inspect.getsourcelines(Counting.forward)[1] + (torch.__version__ >= "2.7")
    assert (finding.step, finding.place) == (step, f"test_recompiling.py:{line}")
    assert "length" in finding.evidence
    assert ("eagerly" in finding.evidence) != same_input


@pytest.mark.parametrize(
    ("dynamic", "sizes", "count"), [(None, 12, 0), (False, 5, 0), (False, 9, 1)]
)
def test_shapes_are_a_finding_only_when_they_never_settle(dynamic, sizes, count):
    function = torch.compile(lambda x: x + 1, backend="eager", dynamic=dynamic)
    findings = found(function, [torch.ones(size + 1) for size in range(sizes)] * 2)
    assert ["dynamic=True" in finding.advice for finding in findings] == [True] * count
