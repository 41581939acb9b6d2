"""Notes where people write them: the viewer, the report and the widget."""

import re

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

import torchlens_nb as tl
from tests.export.snapshot_cases import KEPT
from tests.export.snapshot_models import NOTES, annotated, trace_net
from tests.graph.models import stack
from torchlens_nb.export.viewer import write_viewer
from torchlens_nb.records.notes import Anchor

MARKUP = "</script><b>not bold</b>\n  second line 🙂"
OFF_CENTRE = """(node) => {
    const [box, all] = [node, node.closest(".surface")].map((it) => it.getBoundingClientRect());
    return [box.x - all.x - all.width / 2, box.y - all.y - all.height / 2, box.width];
}"""


class Reader:
    """Works the notes panel of the explorer inside `root`."""

    def __init__(self, root):
        self.root = root
        self.selected = root.locator(".node.selected")
        self.items = root.locator(".notes-item")

    def click(self, name, within=None):
        (within or self.root).get_by_role("button", name=name, exact=True).click()

    def node(self, label):
        return self.root.locator(f'.node[data-label="{label}"]')

    def select(self, label):
        self.node(label).dispatch_event("click")
        self.expect_selected(label)

    def expect_selected(self, label):
        expect(self.selected).to_have_attribute("data-label", label)

    def section(self, name):
        self.root.get_by_role("tab", name="Notes").click()
        self.root.locator(".notes-sections").get_by_role("button", name=name).click()

    def item(self, text):
        return self.items.filter(has_text=text)

    def save_view(self, title, note="", action="Save this view"):
        self.root.get_by_label("Title").fill(title)
        self.root.get_by_label("Note", exact=True).fill(note)
        self.click(action)
        expect(self.item(title)).to_be_visible()

    def discuss(self, text):
        self.section("Discussions")
        self.root.locator(".notes-discuss").click()
        expect(self.root.get_by_label("Message")).to_be_focused()
        self.root.get_by_label("Message").fill(text)
        self.click("Post")
        expect(self.root.locator(".notes-draft")).to_have_count(0)

    def choose(self, button, path):
        with self.root.expect_file_chooser() as chooser:
            self.click(button)
        chooser.value.set_files(path)

    def download(self, folder):
        with self.root.expect_download() as started:
            self.root.get_by_role("button", name="Download").click()
        path = folder / "downloads" / started.value.suggested_filename
        started.value.save_as(path)
        return path


@pytest.fixture(scope="module")
def viewer(tmp_path_factory):
    return write_viewer(tmp_path_factory.mktemp("viewer") / "viewer.html")


@pytest.fixture
def view(viewer, open_file):
    """Opens a snapshot in a new tab."""
    tabs = []

    def view(path, **options):
        tabs.append(open_file(viewer, **options))
        tabs[-1].page.locator("input[type=file]").set_input_files(path)
        return Reader(tabs[-1].page)

    yield view
    assert [tab.errors for tab in tabs] == [[]] * len(tabs)


@pytest.fixture
def kept(tmp_path):
    return tl.export.snapshot(annotated(), tmp_path / "kept.lens.json")


def test_export_annotate_download_reopen_and_carry_over(view, tmp_path):
    original = tl.export.snapshot(trace_net(), tmp_path / "net.lens.json")
    author = view(original)
    page = author.root
    author.click("Expand all")
    author.select("relu_1_2")
    page.get_by_role("application").press("+")
    page.get_by_role("application").press("ArrowDown")
    author.select("relu_1_2")
    author.section("Views")
    author.save_view("Inside", MARKUP)
    page.get_by_label("Open on this").check()
    placed = author.selected.evaluate(OFF_CENTRE)
    author.select("tanh_1_5")
    author.section("Walkthrough")
    author.save_view("Squash", action="Add this view as a step")
    author.discuss("Is this needed?")
    page.locator('[data-edge="2-3"]').first.dispatch_event("click")
    expect(page.locator(".notes-discuss")).to_have_text("Discuss this edge")
    author.discuss("Sparse here")
    saved = author.download(tmp_path)

    assert saved.name == original.name
    loaded = tl.load(saved)
    assert loaded.recording.document == tl.load(original).recording.document
    [inside] = loaded.notes.views
    assert (inside.note, inside.selection) == (MARKUP, Anchor("op", "relu_1_2"))
    assert [thread.anchor for thread in loaded.notes.threads] == [
        Anchor("op", "tanh_1_5"),
        Anchor("edge", "linear_2_3", "relu_1_2"),
    ]

    reader = view(saved, viewport={"width": 1000, "height": 640})
    reader.expect_selected("relu_1_2")
    assert reader.selected.evaluate(OFF_CENTRE) == pytest.approx(placed, abs=1.5)
    assert reader.root.locator(".notes-text").text_content() == MARKUP

    changed = trace_net(norm=True, squash=False)
    later = view(tl.export.snapshot(changed, tmp_path / "new.lens.json", notes_from=saved))
    later.expect_selected("relu_1_3")
    later.section("Discussions")
    lost, edge = later.item("Is this needed?"), later.item("Sparse here")
    expect(lost.get_by_role("button", name="Show target")).to_be_disabled()
    lost.get_by_text("target missing", exact=True).click()
    expect(lost.locator("pre")).to_contain_text("tanh: float32[2, 4]")
    expect(edge.locator(".notes-tag")).to_have_text("unchanged")
    later.click("Collapse all")
    later.click("Show target", edge)
    expect(later.root.locator(".wire.lit")).to_have_attribute("data-edge", "3-4")


def test_views_are_reordered_updated_and_deleted(view, kept, tmp_path):
    reader = view(kept)
    reader.expect_selected("relu_1_2")
    reader.save_view("Other")
    reader.click("Move up", reader.item("Other"))
    reader.select("add_1_4")
    reader.click("Update to this view", reader.item("Other"))
    reader.click("Edit", reader.item("Other"))
    reader.items.get_by_label("Title").fill("Renamed")
    reader.click("Save")
    reader.click("Delete", reader.item("Inside"))
    reader.click("Undo")
    expect(reader.root.locator(".notes-title")).to_have_text(["Renamed", "Inside"])
    reader.click("Inside")
    reader.expect_selected("relu_1_2")
    reader.click("Delete", reader.item("Inside"))
    notes = tl.load(reader.download(tmp_path)).notes
    assert [(it.title, it.selection.key) for it in notes.views] == [("Renamed", "add_1_4")]
    assert notes.opening is None


def test_a_double_click_deletes_one_note_and_every_deletion_can_be_undone(view, kept, tmp_path):
    reader = view(kept)
    titles = reader.root.locator(".notes-title")
    reader.section("Walkthrough")
    reader.click("Delete", reader.item("First"))
    reader.click("Delete", reader.item("Second"))
    reader.save_view("Third", action="Add this view as a step")
    reader.click("Undo")
    reader.click("Undo")
    expect(titles).to_have_text(["1. First", "2. Second", "3. Third"])
    # With the line for Undo already there, the next Delete moves under the pointer.
    reader.click("Delete", reader.item("Third"))
    reader.item("First").get_by_role("button", name="Delete").dblclick()
    expect(titles).to_have_text(["1. Second"])
    reader.click("Undo")

    reader.select("tanh_1_5")
    reader.root.get_by_role("tab", name="Inspector").click()
    reader.click("Delete")
    expect(reader.items).to_have_count(0)
    reader.click("Undo")
    assert tl.load(reader.download(tmp_path)).notes == NOTES


def test_a_view_becomes_a_step_whose_title_reads_on_a_phone(view, kept):
    reader = view(kept, viewport={"width": 375, "height": 800})
    reader.click("Add to walkthrough")
    reader.section("Walkthrough")
    reader.click("3. Inside")
    title = reader.root.get_by_role("region", name="Walkthrough").locator("h2")
    expect(title).to_have_text("Step 3 of 3 Inside")
    assert title.evaluate("(it) => it.scrollWidth <= it.clientWidth && it.clientWidth > 200")


def test_a_comparison_with_an_older_snapshot_leaves_notes_and_drafts(view, kept, tmp_path):
    older = tl.export.snapshot(trace_net(norm=True, squash=False, width=8), tmp_path / "older.json")
    reader = view(kept)
    page, rows = reader.root, reader.root.locator(".compare-row")
    reader.save_view("Unsaved")
    page.get_by_label("Title").fill("A draft")
    reader.choose("Compare with…", older)
    for words in ("removed norm", "added tanh_1_5 in Net", "resized block.up.weight"):
        expect(rows.filter(has_text=words)).to_have_count(1)
    reader.click("norm", rows)
    expect(page.locator(".compare-headline")).to_contain_text("Showing Before")
    reader.choose("Compare with…", tl.export.html(trace_net(), tmp_path / "report.html"))
    expect(page.get_by_role("alert")).to_contain_text("Cannot compare with report.html")
    reader.click("After")
    expect(page.locator(".compare-headline")).to_contain_text("Showing After")
    reader.select("input_1")
    page.get_by_role("tab", name="Inspector").click()
    expect(page.locator(".compare-verdict")).to_contain_text("a snapshot holds no values")
    reader.click("Close comparison")
    expect(reader.item("Unsaved")).to_be_visible()
    expect(page.get_by_label("Title")).to_have_value("A draft")
    reader.expect_selected("relu_1_2")


def test_the_architecture_is_updated_under_the_notes(view, kept, tmp_path):
    changed = trace_net(norm=True, squash=False)
    newer = tl.export.snapshot(changed, tmp_path / "newer.json")
    reader = view(KEPT)
    page = reader.root
    reader.expect_selected("relu_1_2")
    reader.section("Discussions")
    reader.click("Discuss relu_1_2")
    page.get_by_label("Message").fill("A draft")
    reader.choose("Update architecture…", kept)
    expect(page.get_by_role("alert")).to_contain_text("it has notes of its own")
    reader.choose("Update architecture…", newer)
    expect(page.locator(".context")).to_contain_text("1 target missing")
    expect(page.get_by_role("button", name="Download (unsaved notes)")).to_be_visible()
    reader.section("Discussions")
    expect(page.locator(".notes-draft")).to_contain_text("New discussion on relu_1_3")
    reader.click("Post")
    *carried, posted = tl.load(reader.download(tmp_path)).notes.anchors()
    changed.carry_notes(KEPT)
    marks = [(anchor.label, anchor.status) for anchor in changed.notes.anchors()]
    assert [(anchor.label, anchor.status) for anchor in carried] == marks
    assert posted.key == "relu_1_3"


def test_a_wrong_file_is_asked_about_can_be_undone_and_loses_nothing(view, kept, tmp_path):
    other = tl.trace(nn.Conv1d(2, 2, 1), torch.ones(2, 4))
    wrong = tl.export.snapshot(other, tmp_path / "wrong.json")
    right = tl.export.snapshot(trace_net(width=8), tmp_path / "right.json")
    reader, questions = view(kept), []
    page = reader.root

    def answer(dialog):
        questions.append(dialog.message)
        dialog.dismiss() if len(questions) == 1 else dialog.accept()

    page.on("dialog", answer)
    reader.expect_selected("relu_1_2")
    with page.expect_event("dialog"):
        reader.choose("Update architecture…", wrong)
    expect(page.locator("h1")).to_contain_text(kept.name)
    reader.choose("Update architecture…", wrong)
    expect(page.locator(".context")).to_contain_text("7 target")
    assert questions[0].startswith("7 of 7 notes would have no target in wrong.json")
    reader.click("Undo the update")
    assert tl.load(reader.download(tmp_path)).notes == NOTES

    reader.choose("Update architecture…", wrong)
    expect(page.locator("h1")).to_contain_text(wrong.name)
    reader.choose("Open a snapshot…", reader.download(tmp_path).rename(tmp_path / "later.json"))
    expect(page.locator("h1")).to_contain_text("later.json")
    reader.choose("Update architecture…", right)
    expect(page.locator("h1")).to_contain_text(right.name)
    reader.section("Discussions")
    expect(reader.item("About linear_2_3").get_by_label("What changed")).to_contain_text(
        "now: from relu in block: float32[2, 8]"
    )
    anchors = tl.load(reader.download(tmp_path)).notes.anchors()
    assert [(it.label, it.lost) for it in anchors] == [(it.label, False) for it in NOTES.anchors()]


def test_a_lost_note_is_attached_to_the_selection_and_an_undo_keeps_it(view, kept, tmp_path):
    reader = view(kept)
    reader.expect_selected("relu_1_2")
    newer = tl.export.snapshot(trace_net(norm=True, squash=False), tmp_path / "newer.json")
    reader.choose("Update architecture…", newer)
    reader.expect_selected("relu_1_3")
    reader.section("Discussions")
    reader.click("Attach to relu_1_3", reader.item("About tanh_1_5"))
    expect(reader.item("About tanh_1_5").locator(".notes-title")).to_have_text("relu_1_3")
    reader.click("Undo the update")
    moved, *others = tl.load(reader.download(tmp_path)).notes.threads
    assert (moved.anchor.key, tuple(others)) == ("relu_1_2", NOTES.threads[1:])


def test_a_longer_row_is_one_added_block_and_the_sides_can_be_swapped(view, tmp_path):
    four, five = (tl.export.snapshot(stack(it), tmp_path / f"{it}.json") for it in (4, 5))
    reader = view(five)
    rows = reader.root.locator(".compare-row")
    reader.choose("Compare with…", four)
    expect(rows).to_have_text([re.compile(r"added one Block among h.0 to h.44 became 5\.")])
    reader.click("Swap")
    expect(rows).to_have_text([re.compile(r"removed one Block among h.0 to h.45 became 4\.")])
    expect(reader.root.locator(".context")).to_contain_text("Before is 5.json and After is 4.json")


def test_a_walkthrough_is_played(view, kept):
    reader = view(kept)
    player = reader.root.get_by_role("region", name="Walkthrough")
    reader.click("Start walkthrough")
    expect(player).to_contain_text("Step 1 of 2 First")
    expect(player.get_by_role("button", name="Previous")).to_be_disabled()
    reader.expect_selected("linear_1_1")
    reader.click("Next")
    reader.expect_selected("add_1_4")
    reader.select("tanh_1_5")
    reader.click("Collapse all")
    reader.click("Back to the step's view")
    reader.expect_selected("add_1_4")
    reader.click("Previous")
    reader.expect_selected("linear_1_1")
    reader.click("Exit")
    expect(player).to_have_count(0)


def test_a_draft_keeps_its_target_and_a_thread_is_answered_and_resolved(view, kept, tmp_path):
    reader = view(kept)
    page = reader.root
    reader.expect_selected("relu_1_2")
    reader.section("Discussions")
    reader.click("Discuss relu_1_2")
    page.get_by_label("Message").fill("x" * 4001)
    page.get_by_label("Your name").fill("Grace")
    reader.click("Post")
    expect(page.get_by_role("alert")).to_contain_text("4,001 characters, past the limit of 4,000")
    expect(page.get_by_label("Message")).to_have_value("x" * 4001)
    page.get_by_label("Message").fill("Why ReLU?")
    reader.select("add_1_4")
    page.get_by_role("tab", name="Inspector").click()
    reader.click("Discuss add_1_4")
    reader.click("Post")
    thread, badge = reader.item("Why ReLU?"), reader.node("relu_1_2").locator(".badge")
    expect(badge).to_have_text("✎ 1")

    reader.click("Show target", thread)
    page.get_by_role("tab", name="Inspector").click()
    reader.click("Reply", thread)
    page.get_by_label("Message").fill("It is cheap.")
    reader.click("Post reply")
    reader.click("Resolve", thread)
    expect(badge).to_have_count(0)
    new = tl.load(reader.download(tmp_path)).notes.threads[-1]
    assert (new.anchor, new.resolved) == (Anchor("op", "relu_1_2"), True)
    assert [(it.author, it.text) for it in new.messages] == [
        ("Grace", "Why ReLU?"),
        ("Grace", "It is cheap."),
    ]
    reader.click("Reopen", thread)
    expect(badge).to_have_text("✎ 1")


def test_unsaved_notes_ask_before_a_reload_or_another_file(view, kept, tmp_path):
    reader = view(kept)
    page = reader.root
    other = tl.export.snapshot(trace_net(), tmp_path / "other.lens.json")
    asked = []
    page.on("dialog", lambda dialog: (asked.append(dialog.type), dialog.dismiss()))
    reader.save_view("Unsaved")
    with page.expect_event("dialog"):
        page.evaluate("setTimeout(() => location.reload())")
    with page.expect_event("dialog"):
        page.locator("input[type=file]").set_input_files(other)
    expect(reader.item("Unsaved")).to_be_visible()
    reader.download(tmp_path)
    page.locator("input[type=file]").set_input_files(other)
    expect(page.locator("h1")).to_contain_text(other.name)
    page.reload()
    assert asked == ["beforeunload", "confirm"]


def test_a_report_shows_its_notes_and_downloads_itself_with_more(open_file, tmp_path):
    path = tl.export.html(annotated(), tmp_path / "report.html")
    for count, text in enumerate((MARKUP, "Once more"), len(NOTES.threads)):
        tab = open_file(path)
        reader = Reader(tab.page)
        reader.expect_selected("relu_1_2")
        reader.section("Discussions")
        expect(reader.items).to_have_count(count)
        reader.discuss(text)
        path = reader.download(tmp_path / str(count))
        assert (tab.requests, tab.errors) == ([], [])
    assert reader.item("not bold").locator(".notes-text").text_content() == MARKUP
    assert tl.load(path).notes.threads[-2].messages[0].text == MARKUP
    assert trace_net().carry_notes(path) == {"unchanged": NOTES.count + 2}
    expect(open_file(path, javascript=False).page.locator("#static-graph")).to_be_visible()


def test_notes_in_the_widget_reach_python_its_other_widgets_and_exports(lab):
    notebook = lab.open(
        "import torchlens_nb as tl\nfrom tests.export.snapshot_models import trace_net\n"
        "log = trace_net()\ntl.explore(log['relu_1_2'])",
        "tl.explore(log)",
    ).run_all()
    writer, other = Reader(notebook.output(0)), Reader(notebook.output(1))
    writer.expect_selected("relu_1_2")
    writer.section("Discussions")
    writer.click("Discuss relu_1_2")
    # Typed key by key, since Jupyter has shortcuts for these letters and for Ctrl+Enter.
    writer.root.get_by_label("Message").press_sequentially("From the notebook")
    notebook.page.keyboard.press("Control+Enter")
    other.section("Discussions")
    expect(other.item("From the notebook")).to_be_visible()
    other.click("Delete")
    expect(writer.items).to_have_count(0)
    other.click("Undo")
    expect(writer.items).to_have_count(1)
    writer.section("Views")
    writer.save_view("Here")
    expect(other.root.locator(".notes-sections")).to_contain_text("Views 1")

    exported = "tl.load(tl.export.snapshot(log, 'widget.lens.json')).notes"
    assert notebook.evaluate(f"{exported} == log.notes")
    assert notebook.evaluate("log.notes.views[0].selection.key") == "relu_1_2"
    assert notebook.evaluate("'From the notebook' in tl.export.html(log).read_text()")
    assert notebook.errors == []


def test_nothing_typed_is_lost_to_a_busy_kernel_or_a_cell_that_runs_again(lab):
    notebook = lab.open(
        "%load_ext torchlens_nb\nimport os, time, torchlens_nb as tl\n"
        "from tests.export.snapshot_models import trace_net\nnorm = False",
        "log = trace_net(norm=norm)\nnorm = True\nlog",
        "while not os.path.exists('go'): time.sleep(0.05)\nos.remove('go')",
        "tl.export.snapshot(log, 'busy.json')",
    )
    # As with a kernel that has no subshells, on which a widget's messages wait behind a cell.
    kernel = "jupyterapp.shell.currentWidget.sessionContext.session.kernel"
    notebook.page.evaluate(f"{kernel}.commsOverSubshells = 'disabled'")
    notebook.run(0)
    writer = Reader(notebook.run(1))
    writer.select("tanh_1_5")
    count = "len(tl.load('busy.json').notes.threads)"

    notebook.run(2, wait=False)
    for text in ("One", "Two", "Three"):
        writer.discuss(text)
    notebook.run(3, wait=False)
    writer.discuss("After the save was queued")
    (lab.folder / "go").touch()
    assert notebook.evaluate(count) == 3
    expect(writer.root.get_by_role("alert")).to_contain_text("saved without your latest notes")
    writer.click("Discuss tanh_1_5")
    writer.root.get_by_label("Message").fill("A draft")
    notebook.run(3)
    assert notebook.evaluate(count) == 4
    expect(writer.root.get_by_role("alert")).to_contain_text("busy.json was saved without a draft")

    expect(notebook.run(1)).to_contain_text("had 4 notes. To bring them to the new one, run log.")
    expect(notebook.run(3)).to_contain_text("the old file is kept as busy-notes-1.json")
    writer.click("Carry them over")
    expect(writer.item("Three")).to_contain_text("tanh_1_6")
    writer.select("tanh_1_6")
    writer.click("Discuss tanh_1_6")
    expect(writer.root.get_by_label("Message")).to_have_value("A draft")
