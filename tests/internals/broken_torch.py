"""Breaks each reliance on torch in turn, and prints each call that does not take it well.

A call must give the answer that it gives on a sound torch, or say that torch has changed. Each
break is made in a forked process, since a broken mode may never leave its stack.
"""

import contextlib
import gc
import importlib
import os
import pkgutil
import re
import sys
import traceback
import warnings
from pathlib import Path

import torch
from torch import nn

import torchlens_nb as tl
from torchlens_nb import internals
from torchlens_nb.internals import reliances


class Root(nn.Module):
    def forward(self, x, shift=0):
        return (x + shift).sqrt()


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True), Root())


def x():
    return torch.linspace(-1, 1, 12).view(3, 4)


def trace():
    attention = nn.MultiheadAttention(4, 1)
    log = tl.trace(lambda x: Root()(attention(x, x, x)[0], shift=-9), x(), backward=torch.sum)
    return log, (log.health.first_bad.func_name, len(log.ops))


def check():
    log = tl.check(model(), x())
    return log, [finding.code for finding in log.findings]


def compare():
    other = model()
    other[0].bias.data += 1
    result = tl.compare(tl.trace(model(), x()), tl.trace(other, x()))
    return result, str(result).splitlines()[0]


def profile():
    log = tl.profile(model(), x(), backward=torch.sum)
    return log, (log.peak_bytes, log.saved_for_backward_bytes)


def sweep():
    result = tl.sweep(
        model(), x(), sites=tl.func("relu"), action=tl.zero_ablate(), metric=torch.sum
    )
    return result, str(result).splitlines()[0]


def watch():
    net = model()[:3]
    optimizer, scaler = torch.optim.SGD(net.parameters(), 0.1), torch.amp.GradScaler("cpu", 2)
    with contextlib.suppress(tl.TrainingFault), tl.watch(net, optimizer) as run:
        for step, batch in enumerate(torch.utils.data.DataLoader(x().repeat(3, 1), 3)):
            optimizer.zero_grad()
            scaler.scale((net(batch) + 1 - step).sqrt().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    return run, run.fault and (run.fault.step, run.fault.reproduced)


CALLS = (trace, check, compare, profile, sweep, watch)


def replace_everywhere(old, new):
    for name, module in list(sys.modules.items()):
        if name.startswith("torchlens_nb."):
            vars(module).update({key: new for key, value in vars(module).items() if value is old})


def breaks():
    """By name, a function that leaves our modules as a torch without that thing would."""
    for reliance in reliances.RELIANCES:

        def fail_probe(reliance=reliance):
            reliance._holds = False
            for func in reliance.subject:
                replace_everywhere(func, reliances._refusing(reliance.require))

        yield reliance.what, fail_probe
    source = "".join(path.read_text() for path in Path(internals.__path__[0]).glob("*.py"))
    for name in re.findall(r'private\("(torch.*?)"\)', source):

        def remove(name=name):
            replace_everywhere(reliances.private(name), reliances.private(f"{name}_gone"))
            for reliance in reliances.RELIANCES:
                reliance._holds = None

        yield name, remove


def complaint(call, expected):
    try:
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            result, answer = call()
    except tl.TorchVersionError as error:
        return None if torch.__version__ in str(error) else str(error)
    except Exception:
        return traceback.format_exc(-3)
    said = " ".join(map(str, (result, *result.notices, *(it.message for it in warned))))
    is_said = f"torch {torch.__version__}" in said or "TorchVersionError" in said
    return None if answer == expected or is_said else f"{answer} in place of {expected}; {said}"


def main():
    for module in pkgutil.iter_modules(internals.__path__):
        importlib.import_module(f"{internals.__name__}.{module.name}")
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere):
        expected = {call: call()[1] for call in CALLS}
        assert expected[watch] == (2, True)
        gc.freeze()
        for name, make in (made := list(breaks())):
            sys.stdout.flush()
            if child := os.fork():
                if os.waitpid(child, 0)[1]:
                    print(f"PROBLEM without {name}: the process crashed")
                continue
            make()
            for call in CALLS:
                if problem := complaint(call, expected[call]):
                    print(f"PROBLEM in {call.__name__} without {name}: {problem}", flush=True)
            os._exit(0)
    print(f"{len(made)} breaks")


if __name__ == "__main__":
    main()
