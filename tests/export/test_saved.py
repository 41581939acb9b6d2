import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import torchlens_nb as tl
from tests.export.runs import Report, build, run
from torchlens_nb.explorer.array_requests import ArrayRequests
from torchlens_nb.export import saved
from torchlens_nb.export.privacy import without_homes
from torchlens_nb.records.notes import Anchor, Message, Notes, Thread

SAMPLES = Path(__file__).parent / "samples"


def assert_same(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("fault", [None, "nan", "shape"])
def test_a_loaded_trace_has_the_same_records_values_and_report(fault, tmp_path):
    log = run(fault, backward=None if fault == "shape" else torch.sum)
    message = Message("me", "why here?", "2024-01-01T00:00:00Z")
    log.recording.notes = Notes(threads=(Thread("t", Anchor("op", "input_1"), False, (message,)),))
    back = tl.load(log.save(tmp_path / "run.tl"))
    assert back.recording.document == without_homes(log.recording.document)
    assert back.recording.notes == log.recording.notes
    assert str(back.health) == str(log.health)
    for kind, slots in log.recording.values.items():
        for index, slot in slots.items():
            loaded = back.recording.slot(kind, index)
            assert loaded.missing == slot.missing
            if not slot.missing:
                assert_same(loaded.get(), slot.get())
    assert str(log.health).splitlines()[0] in back._repr_html_()
    first, second = (Report(each, tmp_path, deterministic=True).html for each in (log, back))
    assert first == second
    assert "why here?" in first


def test_why_a_value_is_missing_or_changed_is_kept(tmp_path):
    model, args = build()
    log = tl.trace(model, *args, save=tl.func("tanh"))
    with torch.no_grad():
        model.head.bias.fill_(7)
    back = tl.load(log.save(tmp_path / "run.tl"))
    assert_same(back["tanh_2"].out, log["tanh_2"].out)
    with pytest.raises(tl.ValueUnavailableError, match="it was not saved"):
        _ = back["add_1"].out
    assert "changed since capture, first head.bias" in back._repr_html_()


def test_without_parameters_only_the_blamed_one_is_kept(tmp_path):
    model, args = build("nan")
    model.head = nn.Linear(8, 10_000)
    log = tl.trace(model, *args, save=tl.func("tanh"), backward=torch.sum)
    with torch.no_grad():
        model.head.bias.fill_(7)
    path = log.save(tmp_path / "run.tl", parameters=False)
    assert path.stat().st_size < model.head.weight.nbytes
    back = tl.load(path)
    assert back.params["blocks.2.mlp.0.weight"].value[1, 3].isnan()
    assert_same(back["tanh_2"].out, log["tanh_2"].out)
    for name in ("value", "grad"):
        with pytest.raises(tl.ValueUnavailableError, match="this file"):
            getattr(back.params["head.weight"], name)
    assert back.num_params == log.num_params
    assert "changed since capture, first head.bias" in back._repr_html_()
    assert "blocks.2.mlp.0.weight" in Report(back, tmp_path).manifest["arrays"]["shown"]


def test_views_of_a_weight_add_nothing(tmp_path):
    layer = nn.Linear(256, 256, bias=False)
    layer.forward = lambda x: x @ layer.weight.T + layer.weight.view(-1)[:256]
    path = tl.trace(layer, torch.ones(256)).save(tmp_path / "run.tl")
    assert path.stat().st_size < 1.1 * layer.weight.nbytes


def test_values_are_read_only_when_and_where_asked(tmp_path, monkeypatch):
    x = torch.arange(1 << 24, dtype=torch.float32).view(4096, 4096)
    path = tl.trace(torch.neg, x).save(tmp_path / "run.tl")
    reads, read = [], saved._Values._read
    monkeypatch.setattr(saved._Values, "_read", lambda *args: reads.append(args) or read(*args))
    back = tl.load(path)
    assert "Healthy" in back._repr_html_() + back["neg_1"]._repr_html_()
    assert reads == []
    before = psutil.Process().memory_info().rss
    request = {"type": "array_tile", "target": {"kind": "op", "index": 1}}
    dtype, (tile,) = ArrayRequests().handle(
        back.recording, request | {"box": [[9, 10, 1], [0, 2, 1]]}
    )
    assert np.frombuffer(tile, dtype).tolist() == (-x[9, :2]).tolist()
    value = back["neg_1"].out
    assert value[4000, 5] == -x[4000, 5]
    assert psutil.Process().memory_info().rss - before < x.nbytes / 4
    value.zero_()
    assert back["neg_1"].out[4000, 5] == -x[4000, 5]


def test_a_trace_can_be_saved_over_its_own_file_and_outlives_it(tmp_path):
    log, path = run(), tmp_path / "run.tl"
    first = tl.load(log.save(path))
    second = tl.load(first.save(path))
    path.unlink()
    for back in (first, second):
        assert_same(back["output_1"].out, log.output.detach())


def test_a_file_rewritten_in_place_is_noticed(tmp_path):
    back = tl.load(path := run().save(tmp_path / "run.tl"))
    path.write_bytes(b"")
    with pytest.raises(tl.FileFormatError, match="has changed; load it again"):
        _ = back["tanh_1"].out


def test_it_opens_without_the_models_code_or_pickle(tmp_path):
    log = run()
    path = log.save(tmp_path / "run.tl")
    with safe_open(path, "pt") as file:
        assert file.metadata()["format"] == "torchlens_nb.trace"
    script = (
        "import pickle, sys, torch, torchlens_nb as tl; pickle.load = pickle.loads = None;"
        "print(tl.load('run.tl')['output_1'].out.tolist(), 'tests' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.strip() == f"{log.output.tolist()} False"


def test_the_kept_sample_of_each_version_opens(tmp_path):
    assert sorted(path.name for path in SAMPLES.glob("trace-*")) == [
        f"trace-{version}.tl" for version in range(1, saved.VERSION + 1)
    ]
    log = tl.load(SAMPLES / "trace-1.tl")
    # h = relu(x @ weight.T) for x = [[1, 2]]; the outputs are h.sum(), the loss, and log(h - 1).
    assert [op.label for op in log.ops] == (
        "input_1 linear_1_1 relu_1_2 sum_1_3 sub_1_4 log_1_5 output_1 output_2".split()
    )
    assert log["linear_1_1"].out.tolist() == [[5.0, -3.0]]
    assert log["linear_1_1"].grad.tolist() == [[1.0, 0.0]]
    assert log["linear_1_1"].module == "fc"
    assert log.params["fc.weight"].value.tolist() == [[1.0, 2.0], [5.0, -4.0]]
    assert log.params["fc.weight"].grad.tolist() == [[1.0, 2.0], [0.0, 0.0]]
    assert str(log.health).startswith("NaN began at log_1_5 (model.py:")
    assert log.recording.notes.threads[0].messages[0].text == "h is 0 here"
    assert Report(log, tmp_path).manifest["arrays"]["shown"] == ["log_1_5", "sub_1_4", "output_2"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return run().save(tmp_path_factory.mktemp("saved") / "run.tl")


def test_a_file_cut_anywhere_is_called_truncated(whole, tmp_path):
    data = whole.read_bytes()
    for length in (1, 7, 9, 30, 100, 511, 600, len(data) // 2, len(data) - 1):
        (tmp_path / "cut.tl").write_bytes(data[:length])
        with pytest.raises(tl.FileFormatError, match=r"cut\.tl.*truncated"):
            tl.load(tmp_path / "cut.tl")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'"version":"1"', b'"version":"2"', "version 2 and this release reads 1; upgrade"),
        (b"tanh_1_2", b"tanh_1_3", "checksum is wrong"),
        (b'"index":{', b'"other":{', "damaged"),
    ],
)
def test_a_newer_or_damaged_file(whole, tmp_path, old, new, cause):
    (tmp_path / "bad.tl").write_bytes(whole.read_bytes().replace(old, new, 1))
    with pytest.raises(tl.FileFormatError, match=cause):
        tl.load(tmp_path / "bad.tl")


@pytest.mark.parametrize(
    ("where", "value", "cause"),
    [
        (("document", "ops", 1, "parents"), [99], "op 99, which does not exist"),
        (("document", "ops", 1, "shape"), "wide", r"\$.document.ops\[1\].shape"),
        (("document", "ops", 1, "shape"), [3], "does not have its shape"),
        (("document", "schema"), "torchlens_nb/9", "unsupported version"),
        (("tables", "op", "1"), 999, "value 999, which does not exist"),
        (("entries", 0, "value", "parts", 0, 1), 1 << 40, "outside the file"),
        (("entries", 0, "value", "parts", 0, 3), [-1, 1], ">= 0"),
        (("entries", 0, "value", "dtype"), "load", "no dtype load"),
    ],
)
def test_an_inconsistent_index(whole, tmp_path, where, value, cause):
    arrays = {name: array.numpy().tobytes() for name, array in load_file(whole).items()}
    place = index = json.loads(arrays["index"])
    for step in where[:-1]:
        place = place[step]
    place[where[-1]] = value
    path = tmp_path / "bad.tl"
    with path.open("wb") as file:
        file.write(bytes(saved.HEADER_BYTES) + arrays["values"])
        saved._finish(file, "trace", index)
    with pytest.raises(tl.FileFormatError, match=cause):
        tl.load(path)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: torch.save(torch.ones(1), path), "torch.save"),
        (lambda path: save_file({"w": torch.ones(1)}, path), "another kind of safetensors"),
        (lambda path: tl.export.html(run(), path), "a web page"),
        (lambda path: path.write_text('{"hidden_size": 8}'), "snapshot"),
        (Path.touch, "it is empty"),
        (Path.mkdir, "Is a directory"),
        (lambda path: None, "No such file"),
    ],
)
def test_a_foreign_file_is_named(write, cause, tmp_path):
    write(tmp_path / "file")
    with pytest.raises(tl.TorchLensError, match=cause):
        tl.load(tmp_path / "file")


def test_a_snapshot_opens_through_the_same_door(tmp_path):
    log = run()
    path = tl.export.snapshot(log, tmp_path / "net.json", notes_from=log.save(tmp_path / "run.tl"))
    path.write_bytes(b"\xef\xbb\xbf\r\n " + path.read_bytes())
    back = tl.load(path)
    assert Report(back, tmp_path).rows == [op.label for op in log.ops]


def test_a_flipped_bit_is_found_in_its_value_and_its_views_alone(tmp_path):
    log = tl.trace(lambda x: (x.exp()[1:], x.sin()), torch.randn(4, 8))
    path = log.save(tmp_path / "trace.tl")
    data = bytearray(path.read_bytes())
    data[data.find(log["exp_1"].out.numpy().tobytes()) + 40] ^= 0x01
    path.write_bytes(data)
    loaded = tl.load(path)
    for label in ("exp_1", "getitem_1", "exp_1"):
        with pytest.raises(tl.FileFormatError, match="is damaged: its checksum is wrong"):
            _ = loaded[label].out
    assert loaded["sin_1"].out.equal(log["sin_1"].out)


def test_every_piece_of_a_large_value_is_checked(tmp_path, monkeypatch):
    monkeypatch.setattr("torchlens_nb.export.packing.PIECE", 100)
    x = torch.randn(300)
    path = tl.trace(torch.sin, x).save(tmp_path / "trace.tl")
    whole = path.read_bytes()
    for place in (0, 601, 1199):
        data = bytearray(whole)
        data[whole.find(x.numpy().tobytes()) + place] ^= 0x80
        path.write_bytes(data)
        with pytest.raises(tl.FileFormatError, match="checksum"):
            _ = tl.load(path)["input_1"].out
