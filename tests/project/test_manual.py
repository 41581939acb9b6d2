"""The manual is true: its notebooks execute, its code blocks run and its links lead somewhere."""

import os
import re
import subprocess
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import torchlens_nb as tl
from tests.browser.harness import SOURCE, TIMEOUT_S, isolated_environment
from torchlens_nb.rules.registry import codes_of

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("jupyter-config/*.md")])
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def python_of(page):
    """The page with all but its Python blocks blanked, so a traceback has the page's lines."""
    lines, inside = [], False
    for line in page.read_text(encoding="utf-8").splitlines():
        is_fence = line.startswith("```")
        lines.append(line if inside and not is_fence else "")
        if is_fence:
            inside = line.strip() == "```python"
    return "\n".join(lines)


def outputs_of(page):
    """The lines of each `text` block that directly follows a Python block, but for any "…"."""
    blocks = re.findall(r"```python\n[^`]*```\n\n```text\n([^`]*)```", page.read_text("utf-8"))
    return [line for block in blocks for line in block.splitlines() if line.strip() != "…"]


def wording_of(text):
    """The text without its file names, numbers and spacing, which differ from run to run."""
    return re.sub(r"\w+\.py|[-+]?\d[-\d.e]*|\s", "", text)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), flags=re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def name_of(path):
    return path.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", [page for page in PAGES if python_of(page).strip()], ids=name_of)
def test_code_blocks_run_and_print_what_is_shown(page, tmp_path, forked):
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(python_of(page), encoding="utf-8")
    done = subprocess.run(
        [*forked.python, script],
        cwd=tmp_path,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(SOURCE)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=TIMEOUT_S,
    )
    assert done.returncode == 0, done.stdout
    printed = wording_of(done.stdout)
    assert wording_of("card unavailable") not in printed
    assert [line for line in outputs_of(page) if wording_of(line) not in printed] == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
    for name, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)", prose):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)
    for name in re.findall(r'\bsrc(?:set)?="([^"]*)"', prose):
        assert (page.parent / name).exists()


@pytest.mark.parametrize("path", NOTEBOOKS, ids=name_of)
def test_notebook_is_committed_clean_and_executes_offline(path, tmp_path, forked, monkeypatch):
    monkeypatch.setenv("JUPYTER_PATH", forked.variables["JUPYTER_PATH"])
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)

    environment = isolated_environment(tmp_path) | {
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": str(SOURCE),
    }
    NotebookClient(notebook, timeout=TIMEOUT_S).execute(cwd=str(tmp_path), env=environment)
    shown = [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", ())]
    assert any(data.keys() > {"text/plain"} for data in shown)
    assert [data for data in shown if "card unavailable" in data.get("text/html", "")] == []


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    hooks = {"__version__", "load_ipython_extension", "unload_ipython_extension"}
    assert [name for name in {*tl.__all__} - hooks if f"tl.{name}" not in reference] == []


def test_the_index_leads_to_every_page():
    index = (ROOT / "docs/README.md").read_text(encoding="utf-8")
    pages = {page.relative_to(ROOT / "docs").as_posix() for page in ROOT.glob("docs/**/*.md")}
    assert [name for name in pages - {"README.md"} if f"]({name})" not in index] == []


def test_the_symptoms_name_codes_that_exist():
    cells = (
        cell
        for page in ROOT.glob("docs/symptoms/*.md")
        for table in re.findall(
            r"^\| (?:Finding|You see) .*?\n\n", page.read_text("utf-8"), re.M | re.S
        )
        for cell in re.findall(r"`([a-z_]+)`", table)
    )
    assert (named := set(cells))
    assert named - set(codes_of()) == set()


def test_the_architecture_has_every_folder():
    architecture = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    folders = {path.parent.name for path in SOURCE.glob("torchlens_nb/*/**/*.py")}
    assert [name for name in folders if f"{name}/`" not in architecture] == []
