import re
from pathlib import Path

import msgspec
import pytest
import torch
from torch import nn

import torchlens_nb as tl
from tests.export.runs import RETURN, Report
from tests.export.snapshot_models import thread_on
from torchlens_nb.export.allowed_fields import SHARE_SAFE, SNAPSHOT, only_allowed
from torchlens_nb.export.privacy import for_sharing, without_homes
from torchlens_nb.records.notes import Camera, Notes, View
from torchlens_nb.records.schema import Notice, OpRecord
from torchlens_nb.rules.survey import with_findings

# As each is written somewhere in a plain report.
MARKERS = {
    "a value, in statistics": "7319.25",
    "a token id": "48611",
    "a literal in code and arguments": "0.918273",
    "a value that became an argument": "5647.5",
    "a gradient's norm": "8231.5",
    "a note": "9021.75",
    "an exception's message": "66778899",
}


class Leaky(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50_000, 2)

    def forward(self, ids, x, secret):
        y = (x * 0.918273).relu() + secret.item()
        (x * (4115.75 * 2)).sum().backward()
        self.table(ids)
        return y.neg().log()[ids * 1373 + 35996]


@pytest.fixture(scope="module")
def leaky():
    rules = [
        tl.when(tl.func("relu"), tl.scale(0.372819)),
        tl.when(tl.func("gelu"), tl.scale(0.564738)),
    ]
    model, x = Leaky(), torch.tensor([7319.25], requires_grad=True)
    inputs = torch.tensor([48611]), x, torch.tensor(5647.5)
    with pytest.raises(IndexError), tl.record(model, intervene=rules) as log:
        model(*inputs)
    view = View("v", "Look", "the loss was 9021.75", Camera(0, 0, 1), None, ())
    log.recording.notes = Notes(views=(view,))
    return log


@pytest.mark.filterwarnings("ignore:notes_set_aside")
@pytest.mark.parametrize("arrays", ["frontier", "flagged", tl.where(lambda op: True)], ids=repr)
def test_share_safe_removes_every_planted_value(leaky, arrays, tmp_path):
    def found(report):
        return [name for name, marker in MARKERS.items() if marker in report.html]

    plain = Report(leaky, tmp_path, arrays)
    assert found(plain) == list(MARKERS)
    assert plain.images
    safe = Report(leaky, tmp_path, arrays, share_safe=True)
    assert found(safe) == []
    assert "0.372819" not in safe.html
    assert "0.564738" not in safe.html
    assert safe.images == []
    assert "share_safe: every embedded value stripped" in safe.text("banner")
    assert "Failed: IndexError" in safe.text("banner")
    assert "NaN began at log_1" in safe.text("verdict")
    assert "notes on this graph are left out" in safe.text("honesty")

    # Rounded and derived values would escape a search, so no float at all may be left.
    floats = []
    text = msgspec.json.encode(safe.json("tl-data"))
    msgspec.json.Decoder(float_hook=floats.append).decode(text)
    assert floats == []
    assert "mean" not in safe.text("arrays")


@pytest.mark.parametrize("without_explorer", [{"graph": "none"}, {"max_explorer_ops": 1}], ids=str)
def test_notes_that_cannot_be_shown_are_not_hidden_in_the_file(leaky, without_explorer, tmp_path):
    report = Report(leaky, tmp_path, **without_explorer)
    assert "notes on this graph are left out" in report.text("honesty")
    assert MARKERS["a note"] not in report.html


def test_sharing_leaves_the_trace_whole(leaky, tmp_path):
    before = msgspec.json.encode(leaky.recording.document)
    Report(leaky, tmp_path, share_safe=True, deterministic=True)
    assert msgspec.json.encode(leaky.recording.document) == before


@pytest.mark.parametrize("fields", [SNAPSHOT, SHARE_SAFE])
def test_a_field_is_left_out_until_it_is_allowed(leaky, fields):
    document = leaky.recording.document
    assert any(op.source for op in only_allowed(document, fields, str).ops)
    fewer = {**fields, OpRecord: tuple(set(fields[OpRecord]) - {"source"})}
    assert not any(op.source for op in only_allowed(document, fewer, str).ops)
    for kind, names in fields.items():
        assert set(names) <= set(kind.__struct_fields__)


def test_share_safe_does_not_make_a_bad_weight_healthy():
    model = nn.Embedding(3, 2)
    model.weight.data[2, 1] = torch.nan
    log = tl.trace(model, torch.tensor([0]))
    safe = tl.Trace(for_sharing(log.recording, share_safe=True))
    assert (safe.health.ok, str(safe.health).splitlines()[0]) == (
        False,
        str(log.health).splitlines()[0],
    )


def test_share_safe_keeps_findings_without_their_numbers():
    model = nn.Sequential(nn.Linear(4, 4), nn.Softmax(-1))
    x, labels = torch.ones(3, 4), torch.tensor([0, 1, 2])
    with tl.record(model) as log:
        nn.functional.cross_entropy(model(x), labels)
    safe = tl.Trace(for_sharing(with_findings(log.recording), share_safe=True))
    assert [it.code for it in safe.findings] == [it.code for it in log.findings] != []
    kept = [it for result in safe.recording.document.surveyed.values() for it in result.findings]
    assert not any(it.evidence or it.numbers for it in kept)


def keyed_model(keys):
    heads = nn.ModuleDict({key: nn.Linear(2, 2) for key in keys})
    heads.forward = lambda x: sum(head(head(x)) for head in heads.values())
    return heads


@pytest.mark.filterwarnings("ignore:save_unmatched")
def test_share_safe_keeps_file_names_and_no_folder(tmp_path):
    code = compile("lambda x: model(x.log())", "/srv/My Secrets/net.py", "eval")
    model = keyed_model(["/mnt/secrets/a/best", r"D:\secrets\best", "train/loss"])
    run = eval(code, {"model": model})
    with tl.record(model, save=tl.module("/mnt/secrets/absent")) as log:
        run(-torch.ones(2))
    html = Report(log, tmp_path, share_safe=True).html
    assert "net.py:1" in html
    assert "best (2).weight" in html
    assert "train/loss.weight" in html
    assert "secrets" not in html.lower()
    assert str(Path(__file__).parent) not in html


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    "keys",
    [
        ["/home/first/best", "/home/second/best"],
        ["/home/first", "~", "/Users/second"],
        ["/data/first/best", "/data/second/best", "best"],
        ["first\udce9", "first\udcea"],
    ],
    ids=ascii,
)
def test_addresses_that_redaction_makes_alike_stay_apart(keys, nested, tmp_path):
    model = nn.Sequential(keyed_model(keys)) if nested else keyed_model(keys)
    log = tl.trace(model, torch.ones(2))
    last = "0." * nested + keys[-1]
    threads = thread_on("call", f"{last}:2"), thread_on("param", f"{last}.bias")
    log.recording.notes = Notes(threads=threads)
    for path in (log.save(tmp_path / "run.tl"), tl.export.snapshot(log, tmp_path / "a.json")):
        loaded = tl.load(path)
        assert len(set(loaded.params)) == 2 * len(keys)
        address = loaded.recording.document.modules[-1].address
        assert [it.key for it in loaded.notes.anchors()] == [f"{address}:2", f"{address}.bias"]
        assert b"/home/" not in path.read_bytes()


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("/nfs/people/ada/net.py", "~/net.py"),
        ("no file '/nfs/people/ada'.", "no file '~'."),
        ("first\n/home/bob/a.py and /Users/eve.x/b.py", "first\n~/a.py and ~/b.py"),
        (r"C:\Users\bob\net.py", r"~\net.py"),
        ("/nfs/people/adam/net.py", "/nfs/people/adam/net.py"),
        ("/data/caf\udce9/net.py", "/data/caf?/net.py"),
        ("/srv/home/pages/a.py", "/srv/home/pages/a.py"),
    ],
    ids=ascii,
)
def test_home_directories(text, shown, monkeypatch):
    monkeypatch.setenv("HOME", "/nfs/people/ada/")
    assert without_homes(Notice("code", text)).text == shown


def test_no_file_names_the_home_directory(tmp_path, monkeypatch, pytestconfig):
    home = str(pytestconfig.rootpath)
    monkeypatch.setenv("HOME", home)

    def model(x):
        raise OSError(f"no such file: {home}/data/{x.neg().numel()}.bin")

    log = tl.trace(model, torch.ones(2), options=RETURN)
    for path in (Report(log, tmp_path).path, log.save(tmp_path / "run.tl")):
        data = path.read_bytes()
        assert b"~/data/2.bin" in data
        assert b"~/tests/export/test_privacy.py" in data
        assert f"{home}/".encode() not in data


@pytest.mark.parametrize(
    "key", ["ann@example.com", "it's [ann]", ("ann", 3), 4155551234, "ann b", "ann\\'\"]"]
)
def test_keys_that_are_no_identifiers_stay_out_of_shared_files(tmp_path, key):
    def model(rows):
        return {key: rows[key]["pixels"] * 2, "logits": rows["mask"] + 1}

    log = tl.trace(model, {key: {"pixels": torch.tensor([torch.nan])}, "mask": torch.ones(1)})
    options = tl.options.HtmlReportOptions(share_safe=True)
    page = tl.export.html(log, tmp_path / "safe.html", options=options).read_text("utf-8")
    page = page.rpartition("<script>")[0]
    snapshot = tl.export.snapshot(log, tmp_path / "model.lens.json").read_text("utf-8")
    facts = str(log.for_sharing(True).to_dict())
    for text in (page, snapshot, facts):
        assert not re.search(r"\bann\b|4155551234", text)
    assert "the input rows[…]" in facts
    assert "rows['mask']" in page
    assert "['logits']" in snapshot


def test_a_snapshot_keeps_only_the_floats_that_the_code_explains(tmp_path):
    mean, rounded = torch.tensor([[731.25, 0.3]], dtype=torch.float64)[0].tolist()

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.gain = torch.nn.LayerNorm(2, eps=0.00123), 1.75

        def forward(self, x):
            x = (x - mean) * rounded  # They are 731.25 and 0.3.
            x = torch.nn.functional.normalize(self.norm(x) * self.gain + 2.5)
            return x.clamp(min=torch.finfo(x.dtype).min)

    path = tl.export.snapshot(tl.trace(Model(), torch.randn(3, 2)), tmp_path / "model.lens.json")
    texts = {arg.text for op in tl.load(path).recording.document.ops for arg in op.args}
    assert {"0.00123", "1.75", "2.5", "1e-12", "-3.4028234663852886e+38"} <= texts
    assert not {"731.25", "0.3"} & texts
