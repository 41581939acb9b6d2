import importlib
import os
import stat
import subprocess
from pathlib import Path

import pytest
import torch
from tqdm import tqdm

import torchlens_nb as tl
from torchlens_nb.errors import UsageError
from torchlens_nb.export import files
from torchlens_nb.export.files import FileAccessError, atomic, write_text


def test_rank_home_and_missing_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert write_text("~/run{rank}/{x}.{rank}.html", "é", 3) == tmp_path / "run3/{x}.3.html"
    assert (tmp_path / "run3/{x}.3.html").read_bytes() == "é".encode()
    assert write_text("~/{rank}.html", "").name == "0.html"


def test_an_interrupted_write_leaves_the_old_file_and_no_draft(tmp_path):
    path = write_text(tmp_path / "report.html", "old")

    def interrupted():
        with atomic(path) as draft:
            draft.write_text("half of the new")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


def test_a_link_stays_a_link_and_a_private_file_private(tmp_path):
    real, link = write_text(tmp_path / "real", "old"), tmp_path / "latest"
    real.chmod(0o600)
    link.symlink_to(real)
    write_text(link, "new")
    assert link.is_symlink()
    assert (real.read_text(), stat.S_IMODE(real.stat().st_mode)) == ("new", 0o600)


def test_what_is_not_a_file_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FileAccessError, match="pipe: it is not a regular file"):
        write_text(tmp_path / "pipe", "")
    with pytest.raises(FileAccessError, match="it is a directory"):
        write_text(tmp_path, "")
    with pytest.raises(UsageError, match="not a NoneType"):
        write_text(None, "")


def test_the_draft_of_a_killed_save_goes_with_the_next_save(tmp_path):
    drafts = []
    for _ in range(3):
        with files.atomic(tmp_path / "first") as draft:
            drafts.append(draft)
    with subprocess.Popen(["true"]) as ended:
        pass
    killed = drafts[0].with_name(drafts[0].name.replace(f"-{os.getpid()}-", f"-{ended.pid}-"))
    running, old, foreign = drafts[1], drafts[2], tmp_path / ".download.part"
    for path in (killed, running, old, foreign):
        path.touch()
    for path in (old, foreign):
        os.utime(path, (0, 0))
    files.write_text(tmp_path / "second", "")
    assert set(tmp_path.glob(".*")) == {running, foreign}


def test_a_file_that_windows_will_not_replace_stays_whole(tmp_path, monkeypatch):
    path = tmp_path / "run.tl"
    tl.trace(torch.neg, torch.ones(2)).save(path)
    loaded = tl.load(path)

    def refuse(source, target):
        raise PermissionError(13, "Access is denied")

    monkeypatch.setattr(Path, "replace", refuse)
    with pytest.raises(tl.TorchLensError, match="loaded from it; save under another name"):
        loaded.save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert loaded["neg_1"].out.tolist() == tl.load(path)["neg_1"].out.tolist() == [-1, -1]


def test_a_progress_bar_ends_full_in_a_notebook(monkeypatch, capsys):
    importlib.import_module("ipykernel")
    monkeypatch.setattr(files, "tqdm", lambda *args, delay, **options: tqdm(*args, **options))
    assert list(files.progress(range(3), "Saving", "value")) == [0, 1, 2]
    assert capsys.readouterr().err.rpartition("\r")[2].startswith("Saving: 100%")
