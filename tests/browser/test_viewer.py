"""The viewer page: it names what a file is, and a bad one disturbs nothing."""

import gzip

import pytest
import torch
from PIL import Image
from playwright.sync_api import expect
from safetensors.torch import save_file

import torchlens_nb as tl
from tests.browser.harness import FileTab
from tests.export.snapshot_cases import KEPT, LEFT_TO_PYTHON, SOUND, UNSOUND, edit, write_case
from tests.export.snapshot_models import trace_net
from torchlens_nb.export.viewer import write_viewer

NEWER = edit("document.schema", "torchlens_nb/2", "document.ops.1.shape", "2x4")
DROP = """([name, text]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([text], name));
    window.dispatchEvent(new DragEvent("drop", { dataTransfer, cancelable: true }));
}"""


@pytest.fixture(scope="module")
def tab(browser, tmp_path_factory):
    tab = FileTab(browser, write_viewer(tmp_path_factory.mktemp("viewer") / "viewer.html"))
    yield tab
    tab.close()
    assert (tab.requests, tab.errors) == ([], [])


def pick(page, path):
    page.locator("input[type=file]").set_input_files(path)


@pytest.mark.parametrize("name", SOUND)
def test_sound_files_open(name, tab, tmp_path):
    path = write_case(tmp_path, SOUND[name]).rename(tmp_path / f"{name}.json")
    pick(tab.page, path)
    expect(tab.page.locator("h1")).to_contain_text(f"{path.name} · 8 ops · complete capture")
    expect(tab.page.locator('[data-label="head"]').first).to_be_attached()
    if name in ("indented", "CRLF", "byte-order mark", "UTF-16"):
        tab.page.get_by_role("button", name="Discussions").click()
        expect(tab.page.locator(".notes-text").first).to_have_text("Größe → 🙂")


def test_unsound_files_are_refused_with_the_cause_and_change_nothing(tab, tmp_path):
    page = tab.page
    pick(page, KEPT)
    expect(page.locator("h1")).to_contain_text(KEPT.name)
    page.get_by_label("Title").fill("A draft")
    refused = [case for name, case in UNSOUND.items() if name not in LEFT_TO_PYTHON]
    for number, (content, cause) in enumerate(refused):
        pick(page, write_case(tmp_path, content).rename(tmp_path / f"{number}.json"))
        expect(page.get_by_role("alert")).to_contain_text(f"Cannot open {number}.json")
        assert cause in page.get_by_role("alert").inner_text()
        (tmp_path / f"{number}.json").unlink()
    expect(page.locator("h1")).to_contain_text(KEPT.name)
    expect(page.locator(".node.selected")).to_have_attribute("data-label", "relu_1_2")
    expect(page.get_by_label("Title")).to_have_value("A draft")
    assert page.evaluate("({}).polluted") is None
    page.get_by_label("Title").clear()


def test_what_is_left_to_python_does_not_break_the_page(tab, tmp_path):
    for name in sorted(LEFT_TO_PYTHON):
        path = write_case(tmp_path, UNSOUND[name][0]).rename(tmp_path / f"{name}.json")
        pick(tab.page, path)
        expect(tab.page.locator("h1")).to_contain_text(path.name)
        expect(tab.page.locator('[data-label="head"]').first).to_be_attached()
    assert tab.errors == []


def test_other_files_are_named_with_what_to_do(tab, tmp_path):
    log, weights = trace_net(), {"w": torch.ones(1)}
    for number, (write, words) in enumerate(
        [
            (log.save, "a saved trace or a saved run, which holds values. Write a snapshot"),
            (lambda path: tl.export.html(log, path), "Open it in the browser itself"),
            (lambda path: save_file(weights, path), "a safetensors file"),
            (lambda path: torch.save(weights, path), "such as torch.save writes"),
            (lambda path: path.write_bytes(gzip.compress(KEPT.read_bytes())), "Unpack it first"),
            (lambda path: Image.new("L", (1, 1)).save(path, "PNG"), "a picture, not a snapshot"),
            (lambda path: path.write_bytes(bytes(range(256))), "a binary file"),
            (lambda path: path.write_bytes(NEWER), "If a newer release wrote it"),
        ]
    ):
        write(tmp_path / f"file{number}")
        pick(tab.page, tmp_path / f"file{number}")
        expect(tab.page.get_by_role("alert")).to_contain_text(words)


def test_a_dropped_file_opens_and_its_names_stay_text(tab, tmp_path):
    log = tl.load(KEPT)
    log.recording.document.name = "<img src=x onerror=alert(1)>"
    text = tl.export.snapshot(log, tmp_path / "a.json").read_text("utf-8")
    tab.page.evaluate(DROP, ["<i>.json", text])
    expect(tab.page.locator("h1")).to_contain_text("<img src=x onerror=alert(1)> <i>.json")
    expect(tab.page.locator("header")).to_contain_text("one execution path")
    expect(tab.page.get_by_role("alert")).to_have_count(0)
