"""Other tests conclude much from an empty `errors` or a removed script, so prove those can fail."""

import subprocess
import urllib.error
import urllib.request

import pytest
from playwright.sync_api import expect

from tests.browser.harness import code_cell

PAGE = "<p>static</p><img src='absent.png'><script>document.body.append('ran'); boom()</script>"


def test_the_demo_server_is_on_loopback_and_wants_its_token(lab):
    assert lab.url.startswith("http://127.0.0.1:")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="403"):
        direct.open(f"{lab.url}api/contents")
    assert direct.open(f"{lab.url}api/contents?token={lab.token}").status == 200


def test_notebooks_run_and_their_saved_outputs_are_untrusted(lab):
    saved = code_cell("", html="<b>kept</b><script>window.ran = true</script>")
    notebook = lab.open(saved, "x = 6 * 7; x", "1 / 0")
    expect(notebook.output(0)).to_have_text("kept")
    assert notebook.page.evaluate("window.ran") is None

    expect(notebook.run(1)).to_contain_text("42")
    assert notebook.evaluate("[x, 'x']") == [42, "x"]
    notebook.set_theme("dark")
    with pytest.raises(AssertionError, match="division by zero"):
        notebook.run_all()
    assert notebook.save().cells[1].outputs[0].data["text/plain"] == "42"


@pytest.mark.parametrize(("last", "status"), [("pass", 0), ("1 / 0", 1), ("os._exit(0)", 1)])
def test_a_forked_script_succeeds_only_if_it_runs_to_its_end(forked, tmp_path, last, status):
    (tmp_path / "a.py").write_text(f"import os\nprint('began', flush=True)\n{last}")
    done = subprocess.run([*forked.python, "a.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, "began\n")


@pytest.mark.parametrize("javascript", [True, False])
def test_a_file_reports_its_requests_and_errors(open_file, tmp_path, javascript):
    path = tmp_path / "page.html"
    path.write_text(PAGE)
    tab = open_file(path, javascript=javascript)
    assert tab.requests == [(tmp_path / "absent.png").as_uri()]
    assert ("ran" in tab.page.inner_text("body")) == javascript
    assert any("boom" in error for error in tab.errors) == javascript
