import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.overrides import handle_torch_function, has_torch_function_unary

import torchlens_nb as tl
from tests.export.snapshot_cases import KEPT, SOUND, UNSOUND, write_case
from tests.export.snapshot_models import NOTES, Net, annotated, thread_on, trace_net
from torchlens_nb.errors import FileFormatError
from torchlens_nb.export import snapshots
from torchlens_nb.records.notes import Notes
from torchlens_nb.records.redaction import REDACTED


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.lens.json"


def test_the_kept_file_of_format_1_opens():
    log = tl.load(KEPT)
    assert [op.func_name for op in log.ops][1:-1] == [
        *("linear", "relu", "linear", "add", "tanh", "linear")
    ]
    assert log.num_params == 50
    assert log.notes == NOTES


@pytest.mark.parametrize("name", SOUND)
def test_sound_files_open(name, tmp_path):
    log = tl.load(write_case(tmp_path, SOUND[name]))
    assert log["add_1_4"].parents == tl.load(KEPT)["add_1_4"].parents
    if name in ("indented", "CRLF", "byte-order mark", "UTF-16"):
        assert log.notes.threads[0].messages[0].text == "Größe → 🙂"


@pytest.mark.parametrize("name", UNSOUND)
def test_unsound_files_are_refused_with_the_cause(name, tmp_path):
    content, cause = UNSOUND[name]
    with pytest.raises(FileFormatError, match=r"cannot open .*case\.lens\.json") as refusal:
        snapshots.read_snapshot(write_case(tmp_path, content))
    assert cause in str(refusal.value)


def test_it_keeps_the_architecture_and_says_what_it_lacks(path):
    def run(x):
        y = model(x)
        y.view(-1).mul_(2)
        return y

    model = Net()
    log = tl.trace(run, torch.ones(2, 4))
    loaded = tl.load(tl.export.snapshot(log, path))

    def facts(trace):
        ops = trace.recording.document.ops
        return [(op.label, op.args, op.shape, op.nbytes, op.mutates, op.aliases) for op in ops]

    assert facts(loaded) == facts(log)
    assert any(op.mutates == 0 for op in loaded.recording.document.ops)
    assert loaded.recording.document.calls == log.recording.document.calls
    assert (loaded.num_params, loaded.outcome, loaded.health.ok) == (50, "complete", None)
    assert "one execution path" in loaded.notices[0]
    assert "one execution path" in loaded._repr_html_()
    with pytest.raises(tl.TorchLensError, match="not in this file"):
        _ = loaded["relu_1_2"].out


def test_writing_a_loaded_snapshot_gives_the_same_bytes(path):
    first = tl.export.snapshot(annotated(), path).read_bytes()
    assert tl.export.snapshot(tl.load(path), path).read_bytes() == first


def cached(x, *args, **kwargs):
    """A function that torch's modes see as one op, with whatever arguments it is given."""
    if has_torch_function_unary(x):
        return handle_torch_function(cached, (x,), x, *args, **kwargs)
    return x * 2


def test_no_value_source_text_path_or_credential_is_written(path):
    def run(x):
        x = x / x.max().item() + torch.tensor([86421, 97531])  # marker_in_source
        x = cached(x, "/srv/markerdir/w", mode="fast", api_key="markerkey")
        raise RuntimeError(f"marker_message {x}")

    options = tl.options.CaptureOptions(on_error="return")
    log = tl.trace(run, torch.tensor([1.0, 13579.25]), options=options)
    text = tl.export.snapshot(log, path).read_text()
    for marker in ("13579", "86421", "marker", "absmax", str(Path(__file__).parent)):
        assert marker not in text.replace(run.__qualname__, "")
    loaded = tl.load(path)
    [op] = [op for op in loaded.recording.document.ops if op.func == "cached"]
    assert [arg.text for arg in op.args[1:]] == [REDACTED, "'fast'", REDACTED]
    assert op.source.file == "test_snapshots.py"
    assert loaded.outcome == "failed"


@pytest.mark.parametrize("save", ["all", "none"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_a_number_read_out_of_a_tensor_is_redacted(path, save, dtype):
    x = torch.tensor([1.0, -0.123456789], dtype=dtype)
    log = tl.trace(lambda x: x / x.min().item(), x, save=save)
    division = tl.load(tl.export.snapshot(log, path)).recording.document.ops[2]
    assert division.args[1].text == REDACTED


READS = {
    "tolist": lambda x: x / x.tolist()[0],
    "computed with": lambda x: x / (x[0].item() / 10),
    "in a tuple": lambda x: torch.stack([x, x]).roll((int(x.tolist()[0]), 1), (0, 1)),
    "by keyword": lambda x: x.clamp(max=float(x[0])),
    "also an operand": lambda x: x / (top := x.max()) + top.item(),
    "through NumPy": lambda x: x - float(x.numpy()[0]),
    "as a key of the output": lambda x: {f"top {x[0].item()}": x.neg()},
}


@pytest.mark.parametrize("listed", [True, False], ids=["this release", "an older trace"])
@pytest.mark.parametrize("route", READS)
def test_a_number_that_was_read_is_hidden_by_any_route(route, listed, path):
    log = tl.trace(READS[route], torch.tensor([73519.25, 1.0]), save="none")
    assert "7351" in str(log.recording.document.ops[1:])
    if not listed:
        log.recording.document.quoting_ops = None
    assert "7351" not in tl.export.snapshot(log, path).read_text()


@pytest.mark.parametrize(
    "read",
    [lambda ids, p: ids[0].item(), lambda ids, p: int(ids[0]), lambda ids, p: round(p.item())],
    ids=["item", "int", "a parameter"],
)
def test_a_small_number_that_was_read_is_hidden_also_after_saving(read, path):
    weight = nn.Parameter(torch.tensor(7.0))
    log = tl.trace(lambda x, ids: x[read(ids, weight)], torch.ones(9), torch.tensor([7]))
    assert log.recording.document.ops[-2].args[1].text == "7"
    written = tl.export.snapshot(tl.load(log.save(path)), path)
    assert tl.load(written).recording.document.ops[-2].args[1].text == REDACTED


def test_settings_stay_after_a_read(path):
    norm = nn.LayerNorm(12)
    log = tl.trace(lambda x: norm(x / x.sum().item()) * 0.375, torch.rand(12) + 1)
    ops = tl.load(tl.export.snapshot(log, path)).recording.document.ops
    assert {"(12,)", "1e-05", "0.375", REDACTED} <= {arg.text for op in ops for arg in op.args}


def test_a_nan_and_gradients_leave_no_trace(path):
    log = tl.trace(nn.Linear(2, 1), torch.tensor([[1.0, torch.nan]]), backward=True)
    document = json.loads(tl.export.snapshot(log, path).read_text())["document"]
    fields = {name for record in document["ops"] + document["params"] for name in record}
    assert fields.isdisjoint({"nonfinite", "absmax", "grad", "check"})


def test_a_comparison_counts_a_redacted_argument_as_not_compared(tmp_path):
    before, after = (
        tl.export.snapshot(
            tl.trace(lambda x, p=name: cached(x, f"/data/{p}"), torch.ones(2)), tmp_path / name
        )
        for name in "ab"
    )
    assert "1 redacted argument" in str(tl.compare(before, after))


def test_what_would_be_refused_is_not_written(path, monkeypatch):
    path.write_text("the old file")
    deep = nn.ReLU()
    for _ in range(65):
        deep = nn.Sequential(deep)
    with pytest.raises(FileFormatError, match="65 levels of modules"):
        tl.export.snapshot(tl.trace(deep, torch.ones(1)), path)
    with pytest.raises(FileFormatError, match="gone_1_1, which does not exist"):
        tl.export.snapshot(annotated(Notes(threads=(thread_on("op", "gone_1_1"),))), path)
    for limit, cause in (("MAX_BYTES", "bytes, past the limit"), ("MAX_OPS", "8 ops, past")):
        monkeypatch.setattr(snapshots, limit, 7)
        with pytest.raises(FileFormatError, match=cause):
            tl.export.snapshot(trace_net(), path)
    assert path.read_text() == "the old file"
