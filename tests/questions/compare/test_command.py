import sys
from pathlib import Path

import pytest

from torchlens_nb.cli.main import main

MODEL = """
import torch
from checkout_layers.act import net

def build():
    return net, (torch.arange(6.0).reshape(3, 2){rows},)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def checkout(name, body, rows=""):
    Path(name, "checkout_layers").mkdir(parents=True)
    Path(name, "checkout_layers", "act.py").write_text(f"def net(x):\n    return {body}\n")
    Path(name, "checkout_model.py").write_text(MODEL.format(rows=rows))
    return f"{name}/checkout_model.py:build"


def test_each_checkout_runs_its_own_modules(capsys):
    assert main(["compare", checkout("a", "x.relu()"), checkout("b", "x.tanh()")]) == 0
    assert capsys.readouterr().out.startswith("Values first diverge at tanh_1_1")


def test_targets_in_one_folder_import_a_neighbour_once(capsys):
    target = checkout("a", "x.relu()\nprint('imported')")
    assert main(["compare", target, target]) == 0
    assert capsys.readouterr().out.count("imported") == 1


def test_flags_for_a_part_and_for_values_and_gradients(capsys):
    whole, row = checkout("a", "x.exp()"), checkout("b", "x.exp()", "[2:]")
    assert main(["compare", whole, row, "--part", "0=-1:"]) == 0
    assert capsys.readouterr().out.startswith("Equal by values on x[2:3, :]")
    sums = checkout("c", "(x * x).sum()"), checkout("d", "(x * x.detach()).sum()")
    assert main(["compare", *sums, "--match", "values", "--backward"]) == 0
    assert capsys.readouterr().out.startswith("Gradients first diverge at detach_1_1")
    assert main(["compare", *sums, "--module", "h.*=layers.*"]) == 2
    assert "no module of before matches 'h.*'" in capsys.readouterr().err


@pytest.mark.parametrize("flag", [["--part", "7:8"], ["--part", "1=a"], ["--module", "h.*"]])
def test_a_malformed_flag_is_refused(flag, capsys):
    with pytest.raises(SystemExit):
        main(["compare", "a.tl", "b.tl", *flag])
    assert "is not like" in capsys.readouterr().err
