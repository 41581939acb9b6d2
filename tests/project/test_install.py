"""A built wheel and a git URL install and work outside the checkout, with no Node or Graphviz.

Only the package itself is installed, into a folder ahead of the development environment.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
USE = """
import sys, torch, torchlens_nb as tl
assert tl.__file__.startswith(sys.argv[1]), tl.__file__
log = tl.trace(torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.ReLU()), torch.ones(1, 3))
assert "PROOF" in log._repr_html_()
assert "@generated" in str(tl.explore(log)._esm)
tl.export.svg(log, "graph.svg")
tl.export.html(log, "report.html")
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a command with nothing but git on PATH."""
    tools = tmp_path_factory.mktemp("tools")
    (tools / "git").symlink_to(shutil.which("git"))

    def run(*command, cwd=None, **variables):
        environment = os.environ | {"PATH": str(tools)} | variables
        done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="module", params=["wheel", "git"])
def site(request, run, tmp_path_factory):
    site, dist = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("dist")
    source = f"git+{ROOT.as_uri()}"
    if request.param == "wheel":
        # By default the wheel is made from the sdist, so this checks both.
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", dist, ROOT)
        (source,) = dist.glob("*.whl")
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    run(sys.executable, "-m", "pip", "install", *options, source)
    return site


def test_the_installed_package_traces_explores_and_exports(site, run, tmp_path):
    run(sys.executable, "-c", USE, site, cwd=tmp_path, PYTHONPATH=str(site))
    assert "<svg" in (tmp_path / "graph.svg").read_text(encoding="utf-8")
    assert "relu_1_2" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "report" in run(site / "bin/torchlens-nb", "--help", PYTHONPATH=str(site))


def test_it_ships_types_and_notices_and_no_ipython_settings(site):
    assert (site / "torchlens_nb/py.typed").exists()
    assert list(site.glob("*.dist-info/licenses/THIRD_PARTY_NOTICES.md"))
    etc = [path.relative_to(site).as_posix() for path in site.glob("etc/**/*.*")]
    assert [path for path in etc if not path.endswith(".pyc")] == [
        "etc/ipython/startup/50-torchlens-nb.py"
    ]


def test_every_package_that_can_be_bundled_has_its_licence_in_the_notices():
    notices = (ROOT / "THIRD_PARTY_NOTICES.md").read_text(encoding="utf-8")
    packages = json.loads((ROOT / "js/package-lock.json").read_text(encoding="utf-8"))["packages"]
    bundled = [path for path, package in packages.items() if path and not package.get("dev")]
    assert "node_modules/preact" in bundled
    assert [
        path for path in bundled if f"`{path.removeprefix('node_modules/')}`" not in notices
    ] == []
