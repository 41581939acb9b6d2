"""Captures start and stop on one thread while another is inside torch's loop over its hooks."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torchlens_nb as tl
from tests.capture.helpers import Net, assert_nothing_installed
from torchlens_nb.capture.session import Session, is_capturing
from torchlens_nb.observe.observer import Listener, Observer
from torchlens_nb.observe.shared_hooks import optimizer_hooks


@pytest.fixture
def toggle():
    """Starts a capture on another thread, and at its next call stops it, and so on."""
    blocks = []

    def start_or_stop():
        if blocks:
            blocks.pop().__exit__(None, None, None)
        else:
            blocks.append(tl.record())
            blocks[0].__enter__()

    with ThreadPoolExecutor(1) as other:
        yield lambda *_: other.submit(start_or_stop).result()
        assert not blocks
    assert_nothing_installed()


def test_a_capture_may_start_and_stop_elsewhere_during_an_optimizer_step(toggle):
    optimizer, heard = torch.optim.SGD(nn.Linear(1, 1).parameters()), []

    def note(*_):
        heard.append(threading.get_ident())

    with optimizer_hooks(toggle, toggle), optimizer_hooks(note, note):
        optimizer.step()
    assert heard == [threading.get_ident()] * 2


def test_a_capture_may_stop_elsewhere_while_a_module_raises(toggle):
    class Toggling(Listener):
        def module_raised(self, module, args, error):
            toggle()

    with Observer([Toggling()]), Observer([Toggling()]), pytest.raises(ZeroDivisionError):
        Net(lambda self: 1 / 0)()


def test_a_session_steps_aside_for_a_block_and_gives_way_to_the_users_capture():
    session = Session([], "step", "none", None, tl.options.CaptureOptions(), open_ended=True)
    finished = []
    session.start(None, gives_way=lambda: finished.append(session.finish(None)[0]))
    x = torch.ones(2)
    with session.unobserved():
        assert not torch.overrides.has_torch_function((x.cos(),))
    x.sin()
    assert (session.op_count, is_capturing()) == (2, False)
    assert tl.trace(torch.exp, x).health.ok
    assert [op.func for op in finished[0].document.ops] == ["ones", "sin"]
    assert_nothing_installed()
