"""Checks that run on both ranks of `torchrun`. Each leaves its outcome in the working directory."""

import inspect
import json
import os
import traceback
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torchlens_nb as tl
from tests.capture.helpers import ancestors

X = torch.linspace(-1, 1, 12).view(3, 4)


def mlp():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    layers.steps = nn.Buffer(torch.zeros(3))
    return layers


def ddp():
    return nn.parallel.DistributedDataParallel(mlp())


def fsdp():
    model, mesh = mlp(), init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel():
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return parallelize_module(mlp(), init_device_mesh("cpu", (2,)), plan)


WRAPPED = {ddp: "broadcast", fsdp: "all_gather", tensor_parallel: "all_reduce"}
# In torch 2.6, FSDP needs an accelerator.
FSDP_RUNS = hasattr(torch.cpu.Stream, "record_event")
SEES_COLLECTIVES = "has_torch_function" in inspect.getsource(distributed.all_reduce)
if not FSDP_RUNS:
    del WRAPPED[fsdp]


def collectives_started():
    return distributed.group.WORLD._get_sequence_number_for_group()


def train(model):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        loss = model(X).square().sum()
        loss.backward()
        optimiser.step()
    return loss


def check_forward(rank):
    for wrap, collective in WRAPPED.items():
        log = tl.trace(wrap(), X)
        assert log.find(tl.where(lambda op, name=collective: op.func_name.startswith(name)))
        document = log.recording.document
        torch.testing.assert_close(log["output_1"].out, mlp()(X))
        assert (log.outcome, log.health.ok, log.verify().ok) == ("complete", True, True)
        assert (document.conditions.rank, document.conditions.world_size) == (rank, 2)
        assert all(op.collective == op.func.startswith(collective) for op in document.ops)
        assert {"input_1", log["linear_1"].label} <= ancestors(log, "output_1")
        assert "constant" not in {param.kind for param in document.params}


def check_local_shards(rank):
    rows = slice(4 * rank, 4 * rank + 4)
    log = tl.trace(tensor_parallel(), X)
    assert log["linear_1"].record.placements == "Shard(dim=1)"
    assert log["linear_2"].record.placements == "Partial(sum)"
    torch.testing.assert_close(log["linear_1"].out, mlp()[0](X)[:, rows])
    assert torch.equal(log.params["0.weight"].value, mlp()[0].weight[rows])


def check_the_shards_of_fsdp(rank):
    rows = slice(4 * rank, 4 * rank + 4)
    log = tl.trace(fsdp(), X)
    assert torch.equal(log.params["0.weight"].value, mlp()[0].weight[rows])
    assert not any(op.has_saved_activation for op in log.ops if op.record.collective)
    kept = {slot.get().shape for slot in log.recording.initial_params.values()}
    assert not kept & {weight.shape for weight in mlp().parameters() if weight.ndim == 2}


def check_training_steps(rank):
    expected = train(mlp())
    for wrap in WRAPPED:
        model = wrap()
        with tl.record(model) as log:
            loss = train(model)
        torch.testing.assert_close(loss, expected)
        assert log["linear_1"].num_passes == 2
        assert (log.outcome, log.health.ok, log.verify().ok) == ("complete", True, True)


def check_a_profile_leaves_gathered_weights_out_of_what_is_saved(rank):
    for wrap in WRAPPED:
        # The input, and the part of the hidden layer that this rank computes.
        expected = X.nbytes + 3 * (4 if wrap is tensor_parallel else 8) * 4
        model = wrap()
        log = tl.profile(model, X, backward=torch.sum)
        assert (log.saved_for_backward_bytes, log.notices) == (expected, ())
        torch.testing.assert_close(train(model), train(mlp()))


def check_one_rank_alone_starts_no_collective(rank):
    for wrap in WRAPPED:
        plain, traced = wrap(), wrap()
        start = collectives_started()
        plain(X).sum().item()
        middle = collectives_started()
        if rank == 0:
            log = tl.trace(traced, X)
            log.verify(), str(log.summary()), tl.explore(log).close()
            for shown in (log, *log.ops, *log.params.values()):
                assert "card unavailable" not in shown._repr_html_()
            tl.export.html(log, "alone.html", arrays=tl.in_module("")), log.save("alone.tl")
        else:
            traced(X).sum().item()
        assert collectives_started() - middle == middle - start > 0


def check_a_nan_from_the_other_rank(rank):
    def run(x, async_op):
        h = (x - 2 * rank).sqrt()
        if handle := distributed.all_reduce(h, async_op=async_op):
            handle.wait()
        return h + 1

    for async_op in (False, True):
        log = tl.trace(run, X + 1.5, async_op)
        first_bad = log.health.first_bad
        assert first_bad.record.collective if rank == 0 else first_bad.func_name == "sqrt"
        assert rank == 1 or first_bad.func_name == ("all_reduce" if SEES_COLLECTIVES else "opaque")
        assert rank == 1 or log["sqrt_1"].out.isfinite().all()


def check_weights_that_fsdp_has_freed_are_never_read(rank):
    model = mlp()
    model[2].weight.data[1, 3] = torch.nan
    model[2].forward = lambda x: x @ model[2].weight[1:].T
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    with tl.record(model) as log:
        model(X).sum().backward()
    assert "2.weight[1, 3] is nan" in str(log.health)
    assert not log["T_1"].has_saved_activation
    log.save("freed-{rank}.tl")


CHECKS = {
    name: check
    for name, check in list(globals().items())
    if name.startswith("check_") and (FSDP_RUNS or "fsdp" not in name)
}

if __name__ == "__main__":
    rank, outcomes = int(os.environ["RANK"]), {}
    store = Path("group").resolve().as_uri()
    distributed.init_process_group("gloo", store, timedelta(seconds=60), 2, rank)
    for name, check in CHECKS.items():
        try:
            check(rank)
            outcomes[name] = "passed"
        except Exception:
            outcomes[name] = traceback.format_exc()
        Path(f"{rank}.json").write_text(json.dumps(outcomes))
    distributed.destroy_process_group()
