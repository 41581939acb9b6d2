import msgspec
import pytest
import torch

import torchlens_nb as tl
from torchlens_nb.explorer.gradient_requests import PAGE_BYTES, handle


def halving(x):
    for _ in range(1000):
        x = x * 0.999
    return x


def test_rows_come_in_bounded_pages():
    log = tl.trace(halving, torch.tensor(1.0), backward=True)
    rows = []
    while page := handle(log.recording, {"type": "gradient_rows", "start": len(rows)})[0]:
        assert len(msgspec.json.encode(page)) < PAGE_BYTES * 1.1
        rows += page
    assert [row.label for row in rows] == [op.label for op in log.ops]
    assert rows[0].grad.norm == pytest.approx(0.999**1000, rel=1e-3)


def test_shares_of_a_parameter_and_a_bad_index():
    recording = tl.trace(torch.nn.Linear(2, 1), torch.tensor([3.0, 4.0]), backward=True).recording
    request = {"type": "gradient_shares", "param": True, "index": 0}
    [share] = handle(recording, request)[0].shown
    assert (share.consumer, share.operand, share.size.norm) == ("linear_1_1", 1, 5)
    with pytest.raises(tl.TorchLensError, match="no record 9"):
        handle(recording, request | {"index": 9})
