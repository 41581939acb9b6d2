import gc
import pickle
import weakref

import pytest
import torch

import torchlens_nb as tl
from tests.cards.samples import Loop, failed, loop, poisoned


def test_an_op_describes_its_call():
    model, x = Loop(), torch.randn(3, 4)
    log = tl.trace(model, x)
    op = log["linear_1_1:1"]
    assert (op.func_name, op.module, op.shape, op.dtype) == ("linear", "fc", (3, 4), torch.float32)
    assert (op.parents, op.children) == (("input_1",), ("relu_1_2:1",))
    assert [param.address for param in op.params] == ["fc.weight", "fc.bias"]
    assert op.source.text == "x = self.fc(x).relu()"
    assert torch.equal(op.out, model.fc(x))
    assert not op.out.requires_grad
    assert (log[0].is_input, log[-1].is_output, op.is_input, op.is_output) == (1, 1, 0, 0)
    assert (log["add_1"].params, log["add_1"].buffers) == ((), (log["shift"],))


def test_collections():
    log = loop()
    assert len(log.ops) == 8
    assert log.ops[1:3] == [log[1], log[2]]
    assert list(log) == log.ops
    assert [layer.num_passes for layer in log.layers] == [1, 2, 2, 1, 1, 1]
    assert log.layers["relu_1_2"] == log["relu_1"]
    assert list(log.params) == ["fc.weight", "fc.bias", "spare.weight", "spare.bias"]
    assert list(log.buffers) == ["shift"]
    assert list(log.modules) == ["", "fc", "head", "spare"]
    assert log.modules["fc"].outputs == log["fc"].ops
    assert log.find(tl.func("relu")) == [log[2], log[4]]
    with pytest.raises(IndexError):
        log.ops[8]
    with pytest.raises(tl.KeyLookupError, match=r"nearest: 'fc\.bias'"):
        log.params["fc.bais"]


def test_handles_are_equal_when_they_name_the_same_record():
    log, other = loop(), loop()
    assert len({log[1], log["linear_1_1:1"], log["fc:1"], log.ops[1]}) == 1
    assert log[1] != log[3]
    assert log[1] != other[1]
    assert log[0] != log["fc.weight"]


def test_a_parameter_is_live_and_says_when_it_has_changed():
    model = Loop()
    weight = tl.trace(model, torch.ones(1, 4))["fc.weight"]
    assert weight.used_by == ("linear_1_1:1", "linear_1_1:2", "linear_2_4")
    assert not weight.changed
    with torch.no_grad():
        model.fc.weight.fill_(3)
    assert weight.changed
    assert weight.value.eq(3).all()
    assert weight.stats().mean == 3


def test_the_gradient_of_a_tied_weight_is_split_by_use():
    weight = loop(backward=torch.sum)["fc.weight"]
    parts = weight.contributions
    assert tuple(part.consumer for part in parts) == weight.used_by
    torch.testing.assert_close(sum(part.value for part in parts), weight.grad)


def test_absent_values_say_how_to_capture_them():
    op = loop(save="none")[1]
    assert not op.has_saved_activation
    with pytest.raises(tl.ValueUnavailableError, match='save="all"'):
        _ = op.out
    with pytest.raises(tl.ValueUnavailableError, match="backward="):
        _ = op.grad


def test_health_failure_and_interventions_are_ops():
    log = poisoned()
    assert log.health.ok is False
    assert log.health.first_bad == log["fc:1"]
    assert [op.label for op in log.health.frontier] == ["input_1", "linear_1_1:1", "relu_1_2:1"]
    assert str(log.health).startswith("NaN began at linear_1_1:1")
    assert failed().failed_op.module == "1"
    assert log.failed_op is None
    ablated = loop(intervene=tl.when(tl.func("add"), tl.zero_ablate()))
    assert ablated.interventions == (ablated["add_1"],)


def test_health_and_verification_are_true_only_when_ok():
    log = loop()
    assert (bool(log.health), bool(poisoned().health), bool(log.verify())) == (True, False, True)
    log["fc.bias"].value.add_(1)
    assert not log.verify()


def test_a_layer_asked_for_one_value_says_how_to_pick_a_pass():
    with pytest.raises(AttributeError, match=r"use \.ops\[0\]\.out, .* 'linear_1_1:1'"):
        _ = loop()["fc"].out


def test_pickle_is_refused_except_for_the_error_of_a_worker():
    with pytest.raises(tl.UsageError, match=r"log\.save"):
        pickle.dumps(loop())
    with pytest.raises(RuntimeError) as caught:
        tl.trace(Loop(), torch.ones(5))
    arrived = pickle.loads(pickle.dumps(caught.value)).partial_log
    assert arrived.failed_op.module == "fc"
    assert "holds no values" in str(arrived)


def test_a_trace_used_inside_its_block_says_so():
    with tl.record() as log:
        for use in (lambda: log.ops, lambda: log[0], lambda: log.output, log.summary):
            with pytest.raises(tl.UsageError, match="still being recorded"):
                use()
        assert "still being recorded" in str(log)
        torch.ones(2) + 1
    assert log["add_1"].out.tolist() == [2, 2]


def test_dropping_a_trace_frees_its_tensors_without_the_collector():
    # Whatever torch imports on first use may leave frames, and so tensors, in cycles.
    loop().verify()
    gc.disable()
    try:
        log = loop()
        for shown in (log, log[1], log["fc"], log.summary(), log.verify(), log.health):
            assert "unavailable" not in shown.card()
        assert log.layers
        assert log.params
        value = weakref.ref(log[1].out)
        del log, shown
        assert value() is None
    finally:
        gc.enable()
