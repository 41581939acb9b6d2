"""All that a call can reach is put back, and nothing else is touched or copied."""

import collections
import copy
import dataclasses
import itertools
import logging
import queue
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import torchlens_nb as tl
from tests.rerun.tally import Tally
from torchlens_nb.rerun import writes
from torchlens_nb.rerun.iterators import moved
from torchlens_nb.rerun.snapshots import rebuild
from torchlens_nb.rerun.undo import State

CALLS, SEEN = 0, []
LARGE = 1 << 19


class Frozen(collections.OrderedDict):
    def __setitem__(self, key, value):
        if key in self:
            raise TypeError("read-only")
        super().__setitem__(key, value)

    def clear(self):
        raise TypeError("read-only")


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


def test_containers_of_any_class_and_depth():
    def make():
        inner = types.SimpleNamespace(keys=[1], slotted=Slotted([2]), cells=np.zeros(2))
        ordered = {"a": 1, "b": 2, "c": 3}
        return [Frozen(width=4), collections.deque([1, 2], 3), {3}, ordered, ((inner,),)]

    things = frozen, recent, members, ordered, ((inner,),) = make()
    with State(things).undone():
        frozen["more"] = 1
        recent.extend([3, 4])
        members ^= {3, 4}
        ordered["a"] = ordered.pop("a")
        inner.keys.clear()
        inner.slotted.value.append(3)
        inner.slotted.value, inner.new = None, 1
        inner.cells += 1
    assert repr(things) == repr(make())


def test_closures_globals_and_class_attributes_of_forward_and_hooks():
    hooked, count = [], 0

    class Counting(nn.Module):
        made = 0

        def forward(self, x):
            global CALLS
            CALLS += 1
            SEEN.append(x)
            Counting.made += 1

    def hook(*_):
        nonlocal count
        count += 1
        hooked.append(count)

    model = nn.Sequential(Counting())
    model[0].register_forward_hook(hook)
    with State(model).undone():
        model(torch.ones(1))
        assert (CALLS, len(SEEN), Counting.made, count, hooked) == (1, 1, 1, 1, [1])
    assert (CALLS, SEEN, Counting.made, count, hooked) == (0, [], 0, 0, [])


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_a_whole_training_step(options):
    model = nn.Sequential(nn.Linear(4, LARGE // 4), nn.BatchNorm1d(LARGE // 4), nn.Dropout())
    optimizer = torch.optim.Adam(model.parameters(), **options)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)

    def step():
        model(torch.randn(2, 4)).square().sum().backward()
        optimizer.step()
        schedule.step()

    def everything():
        grads = [weight.grad for weight in model.parameters()]
        rest = optimizer.param_groups[0]["lr"], schedule.last_epoch, torch.get_rng_state()
        return copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"], grads, rest))

    for _ in range(2):
        before = everything()
        with State(step, copies=False).undone():
            step()
        torch.testing.assert_close(everything(), before, rtol=0, atol=0)
        step()


def test_only_what_is_written_is_copied(monkeypatch):
    copied, save = queue.Queue(), writes.SavedValues.__init__

    def counted(self, tensor, on_cpu):
        copied.put(tensor.numel())
        save(self, tensor, on_cpu)

    monkeypatch.setattr(writes.SavedValues, "__init__", counted)
    model, data = nn.Linear(4, 4), torch.zeros(8, LARGE)
    model.table, model.weight.grad = nn.Buffer(torch.ones(LARGE)), torch.ones(4, 4)
    with State(model, data).undone():
        result = torch.tensor([1.0]).add_(model(data[0, :4]).relu_().sum() * 0 + model.table[0])
        data[1, :3] += 1
        data[1, 1:5] += 1
    assert (list(copied.queue), result.item(), data.any().item()) == ([3, 4], 2, False)


def test_a_tensor_keeps_its_memory_its_shape_and_its_place_in_autograd():
    weight, cache, sparse = nn.Parameter(torch.ones(2)), torch.zeros(2), torch.eye(2).to_sparse()
    address = weight.data_ptr()
    with State(weight, cache, sparse).undone():
        cache.add_(weight).unsqueeze_(0)
        weight.data = weight.data.double() * 2
        weight.requires_grad_(False)
        sparse.mul_(2)
    assert (weight.data_ptr(), weight.requires_grad, weight.tolist()) == (address, True, [1, 1])
    assert (cache.tolist(), cache.requires_grad, sparse.sum().item()) == ([0, 0], False, 2)


def test_generators_and_switches():
    own = torch.Generator(), np.random.default_rng(), np.random.RandomState(), random.Random()

    def draws():
        shared = torch.rand(1).item(), np.random.rand(), random.random()
        return shared, torch.rand(1, generator=own[0]).item(), [it.random() for it in own[1:]]

    with State(own).undone():
        first = draws()
        torch.set_grad_enabled(False)
        torch.set_default_dtype(torch.float64)
        torch.use_deterministic_algorithms(True)
        torch.set_autocast_enabled("cpu", True)
    assert torch.is_grad_enabled()
    assert not torch.are_deterministic_algorithms_enabled()
    assert not torch.is_autocast_enabled("cpu")
    assert draws() == first


def test_what_threads_share_is_left_alone():
    jobs, logger = queue.Queue(), logging.getLogger("undone")
    with State(jobs, logger).undone():
        jobs.put(1)
        logger.setLevel(3)
    assert (jobs.qsize(), logger.level) == (1, 3)


def test_a_module_and_an_optimizer_out_of_reach_are_found_when_they_run():
    norm = nn.BatchNorm1d(2)
    optimizer = torch.optim.Adam(norm.parameters())
    with State().undone():
        norm(torch.randn(3, 2)).exp().sum().backward()
        optimizer.step()
    assert (norm.num_batches_tracked, norm.weight.tolist(), norm.bias.grad) == (0, [1, 1], None)
    assert not optimizer.state


def test_a_part_that_fails_is_said_and_stops_no_other():
    class Stubborn(type):
        def __setattr__(cls, name, value):
            raise TypeError("no")

    class Counter(metaclass=Stubborn):
        count = 0

    first, last = [], []
    warned = pytest.warns(tl.TorchLensWarning, match="could not be put back")
    with warned, State(first, Counter, [[[last]]]).undone():
        type.__setattr__(Counter, "count", 1)
        first.append(1)
        last.append(1)
    assert first == last == []


def endless(loader):
    while True:
        yield from loader


@pytest.mark.parametrize(
    "make",
    [
        lambda: iter([1, 1, 1]),
        lambda: iter(range(3)),
        itertools.count,
        lambda: enumerate([1, 1, 1]),
        lambda: (n for n in [1, 1, 1]),
        lambda: map(abs, iter([1, 1, 1])),
        lambda: iter(DataLoader([1, 1, 1])),
        lambda: endless(DataLoader([1, 1, 1])),
    ],
)
def test_an_iterator_that_moves_is_noticed(make):
    holder = types.SimpleNamespace(batches=make())
    for _ in range(2):
        state = State(holder)
        assert not moved(state.positions)
        next(holder.batches)
        assert "cannot be wound back" in moved(state.positions)


def test_rebuild_reaches_every_container_and_shares_what_holds_no_tensor():
    one, plain = torch.ones(()), types.SimpleNamespace(name="x")
    shared = Slotted(one)
    cyclic = types.SimpleNamespace(x=one)
    cyclic.me = cyclic
    given = [Frozen(x=one), collections.deque([one]), shared, Slotted([shared]), cyclic, plain]
    frozen, recent, slotted, outer, cycle, same = rebuild(given, torch.Tensor, torch.neg)
    assert [frozen["x"], recent[0], slotted.value, cycle.x] == [-1] * 4
    assert (outer.value[0] is slotted, same is plain) == (True, True)
    assert [given[0]["x"], given[1][0], shared.value, cyclic.x] == [1] * 4


def test_a_diffusers_model_still_saves_and_loads(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    model = diffusers.UNet2DModel(4, block_out_channels=[8], norm_num_groups=2, **blocks).eval()
    config, x = dict(model.config), torch.randn(2, 3, 4, 4)
    assert not tl.check(model, x, 3).findings
    settings = {"action": tl.scale(1), "metric": lambda out: out.sample.sum()}
    assert tl.sweep(model, x, 3, sites="conv_in", **settings).to_pandas().effect.tolist() == [0]
    assert not tl.profile(model, x, 3).notices
    assert dict(model.config) == config
    model.save_pretrained(tmp_path)
    loaded = diffusers.UNet2DModel.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded(x, 3).sample, model(x, 3).sample)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("batch_dim", [None, 0])
def test_a_cache_of_transformers_does_not_grow(batch_dim):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=9)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(9, (2, 4))
    with torch.no_grad():
        given = {"past_key_values": model(ids[:, :3]).past_key_values}
    settings = {"action": lambda value: value, "metric": lambda out: out.logits[:, -1, 0]}
    sweep = tl.sweep(model, ids[:, 3:], sites="*.h.*", batch_dim=batch_dim, **settings, **given)
    assert sweep.values.tolist() == pytest.approx([sweep.baseline] * 2, abs=1e-6)
    assert not tl.check(model, ids[:, 3:], **given).findings
    assert given["past_key_values"].get_seq_length() == 3


@pytest.mark.parametrize("training", [True, False])
def test_recurrent_dropout_runs_without_cudnn_whose_masks_cannot_be_repeated(training, monkeypatch):
    model, enabled = nn.GRU(2, 2, 2, dropout=0.5, batch_first=True).train(training), Tally()
    model.register_forward_pre_hook(lambda *_: enabled.append(torch.backends.cudnn.enabled))
    monkeypatch.setattr(nn.Parameter, "is_cuda", True)
    x = torch.randn(3, 4, 2)
    tl.check(model, x)
    tl.sweep(model, x, sites=tl.func("gru"), action=tl.scale(2), metric=lambda y: y[0].sum())
    assert set(enabled) == {not training}
    assert torch.backends.cudnn.enabled
