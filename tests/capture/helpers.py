import gc

import torch
from torch import nn


class Net(nn.Module):
    """A module from a function of `(self, *inputs)` and its attributes."""

    def __init__(self, run, **attributes):
        super().__init__()
        self.run = run
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.run(self, *args, **kwargs)


def labels(log):
    return [op.label for op in log.ops]


def codes(log):
    return [notice.code for notice in log.recording.document.notices]


def ancestors(log, label):
    found, stack = set(), [label]
    while stack:
        fresh = set(log[stack.pop()].parents) - found
        found |= fresh
        stack += fresh
    return found


def assert_nothing_installed():
    assert gc.get_threshold()[2] < 1000
    assert not torch.nn.modules.module._global_forward_hooks
    assert not torch.nn.modules.module._global_forward_pre_hooks
    assert torch._C._len_torch_function_stack() == 0
    assert torch._C._len_torch_dispatch_stack() == 0
