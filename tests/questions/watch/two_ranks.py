"""What each of two gloo processes checks, for test_distributed.py. Rank 1 causes every fault."""

import json
import os
import random
import traceback
import warnings
from contextlib import ExitStack, nullcontext
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torchlens_nb as tl
from tests.questions.watch.loops import Log, fault_of, seed, sgd, train


def net():
    seed()
    return nn.Sequential(Log(), nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (model[1], model[3], model):
        fully_shard(module, mesh=mesh)
    return model


def batch(is_bad=False):
    return torch.full((3, 4), -1.0 if is_bad else 2.0)


def expect_rank_1(run, rank, func_name, step=2):
    assert (run.fault.step, run.fault.ranks) == (step, (1,)), str(run)
    assert str(run.fault).startswith(f"Step {step}, on rank 1: ")
    assert func_name in str(run.fault).splitlines()[0]
    assert run.fault.reproduced == (rank == 1)


def ddp_with_a_bad_batch(rank):
    model = DistributedDataParallel(net())
    run = fault_of(model, lambda i: model(batch((i, rank) == (2, 1))).sum(), path="run-{rank}.tl")
    expect_rank_1(run, rank, "log_1_1")
    assert all(weight.isfinite().all() for weight in model.parameters())


def ddp_made_in_the_block_with_a_fault_in_the_loss_code(rank):
    model = net()
    with pytest.raises(tl.TrainingFault), tl.watch(model) as run:  # noqa: PT012
        ddp = DistributedDataParallel(model, find_unused_parameters=True)
        train(sgd(model), lambda i: (ddp(batch()).square() * ((i, rank) != (2, 1))).sqrt().sum(), 5)
    expect_rank_1(run, rank, "sqrt")


def ddp_with_a_loss_that_spoils_no_gradient(rank):
    model = DistributedDataParallel(net())
    run = fault_of(model, lambda i: model(batch()).sum() + batch((i, rank) == (2, 1)).log().sum())
    assert (run.fault.step, run.fault.ranks) == (2, (1,))


def ddp_watched_by_one_rank_alone(rank):
    model = DistributedDataParallel(net())
    warns = pytest.warns(tl.TorchLensWarning, match="training_fault") if rank else nullcontext()
    with warns, tl.watch(model) if rank else nullcontext() as run:
        train(sgd(model), lambda i: model(batch((i, rank) == (2, 1))).sum(), 5)
    assert not rank or run.fault.trace.health.first_bad.func_name == "log"


def ddp_with_an_exception_is_replayed_without_waiting(rank):
    class Gathers(nn.Linear):
        def forward(self, x):
            distributed.all_reduce(x)
            return super().forward(x[:, rank:])

    model = Gathers(4, 2)
    with (
        pytest.raises(RuntimeError, match="shapes") if rank else nullcontext(),
        tl.watch(model) as run,
    ):
        model(batch())
    assert not rank or str(run.fault).startswith("Step 0, on rank 1: RuntimeError")
    assert not rank or "would wait" in str(run.fault)


def fsdp_has_the_norms_of_the_whole_weights(rank):
    runs = []
    for model in (net(), sharded(net())):
        with tl.watch(model) as run:
            train(sgd(model), lambda _, model=model: model(batch()).square().sum(), 3)
        runs.append(run.history)
    for quantity in ("loss", "grad_norm", "weight_norm"):
        np.testing.assert_allclose(runs[1][quantity], runs[0][quantity], rtol=1e-5)


def fsdp_with_a_bad_batch(rank):
    model = sharded(net())
    run = fault_of(model, lambda i: model(batch((i, rank) == (2, 1))).sum())
    expect_rank_1(run, rank, "log_1_1")
    assert all(weight.full_tensor().isfinite().all() for weight in model.parameters())


def fsdp_goes_on_after_a_replay_as_without_it(rank):
    def weights(watching):
        model = sharded(net())
        with watching(model):
            train(
                sgd(model),
                lambda i: model(batch()).sum() + batch((i, rank) == (2, 1)).log().sum(),
                5,
            )
        return [weight.full_tensor().tolist() for weight in model.parameters()]

    with pytest.warns(tl.TorchLensWarning, match="on rank 1"):
        watched = weights(lambda model: tl.watch(model, on_fault="continue"))
    assert watched == weights(nullcontext)


def fsdp_with_an_update_that_ruins_one_shard(rank):
    model = sharded(net())
    optimizer = sgd(model)

    def loss_at(step):
        optimizer.param_groups[0]["lr"] = np.inf if (step, rank) == (2, 1) else 0.01
        return model(batch()).sum()

    run = fault_of(model, loss_at, optimizer=optimizer)
    assert (run.fault.step, run.fault.ranks, run.fault.kind) == (2, (1,), "optimizer"), str(run)
    assert "its lr is inf" in str(run.fault)


def with_random_mishaps(wrap, rank):
    """Both ranks draw the same plan. The job ends as the plain one, or raises on every rank."""
    for number in range(int(os.environ.get("RANK_SEEDS", "4"))):
        draw = random.Random(number)
        skip, fault = ((draw.randrange(1, 9), draw.randrange(2)) for _ in range(2))
        leaves = (draw.randrange(2, 12), draw.randrange(2))
        spoils_gradients = draw.random() < 0.5

        def job(watching, plan=(skip, fault, leaves, spoils_gradients)):
            skip, fault, leaves, spoils_gradients = plan
            model = wrap(net())
            optimizer = sgd(model)
            with ExitStack() as stack:
                stack.enter_context(watching)
                for step in range(6):
                    if (step, rank) == leaves:
                        stack.close()
                    optimizer.zero_grad()
                    loss = model(batch((step, rank) == skip) + rank / 2).square().sum()
                    distributed.all_reduce(is_bad := (~loss.isfinite()).float())
                    if not is_bad.item():
                        is_due = (step, rank) == fault
                        odd = batch(is_due).log().sum()
                        (loss * odd if spoils_gradients else loss + odd).backward()
                        optimizer.step()
            weights = [getattr(it, "to_local", it.detach)() for it in model.parameters()]
            return [weight.detach().numpy().tobytes() for weight in weights]

        with warnings.catch_warnings(action="ignore"):
            try:
                outcome = job(tl.watch()) == job(nullcontext())
            except tl.TrainingFault as error:
                outcome = error.fault.step
        distributed.all_gather_object(outcomes := [None, None], outcome)
        assert outcomes[0] == outcomes[1] and outcome is not False, (number, outcomes)  # noqa: PT018


def ddp_with_random_mishaps(rank):
    with_random_mishaps(DistributedDataParallel, rank)


def fsdp_with_random_mishaps(rank):
    with_random_mishaps(sharded, rank)


def ddp_whose_replicas_drift_or_share_their_data(rank):
    for syncs in (False, True):
        model = DistributedDataParallel(net())
        with tl.watch() as run, nullcontext() if syncs else model.no_sync():
            train(
                sgd(model),
                lambda i, m=model, own=rank * (not syncs): m(batch() + i + own).sum(),
                11,
            )
        assert [it.code for it in run.findings] == ["repeated_data" if syncs else "ranks_differ"]


def ddp_that_the_loop_bypasses(rank):
    model = DistributedDataParallel(net())
    with tl.watch() as run:
        train(sgd(model), lambda i: model.module(batch() + i + rank).sum(), 11)
    assert [it.code for it in run.findings] == ["ranks_differ"]


def fsdp_has_checkups(rank):
    model = sharded(net())
    labels = torch.zeros(3, dtype=torch.long)
    with tl.watch() as run:
        train(sgd(model), lambda _: F.cross_entropy(model(batch()).softmax(-1), labels), 3)
    assert ([it.code for it in run.findings], run.notices) == (["double_softmax"], ())


# In torch 2.6, FSDP needs an accelerator.
KINDS = ("ddp_", "fsdp_") if hasattr(torch.cpu.Stream, "record_event") else ("ddp_",)
CHECKS = {name: check for name, check in globals().items() if name.startswith(KINDS)}

if __name__ == "__main__":
    rank, outcomes = int(os.environ["RANK"]), {}
    store = Path("group").resolve().as_uri()
    distributed.init_process_group("gloo", store, timedelta(seconds=30), 2, rank)
    for name, check in CHECKS.items():
        try:
            check(rank)
            distributed.barrier()
            outcomes[name] = "passed"
        except BaseException:
            outcomes[name] = traceback.format_exc()
        Path(f"{rank}.json").write_text(json.dumps(outcomes))
    distributed.destroy_process_group()
