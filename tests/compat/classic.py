"""Notebook 6, the nearest thing to Colab that runs offline, with the calls of the main harness."""

import json
import secrets
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import nbformat

from tests.browser.harness import (
    TIMEOUT_S,
    Notebook,
    Tab,
    isolated_environment,
    notebook_of,
    server,
)

IDLE = "window.Jupyter?.notebook?.kernel?.info_reply?.status && !Jupyter.notebook.kernel_busy"


class ClassicNotebook(Tab):
    def output(self, index):
        return self.page.locator("#notebook .cell").nth(index).locator(".output").first

    def run_all(self):
        # Widgets that are made before their manager has loaded never show.
        self._wait_for(f"{IDLE} && Jupyter.notebook.kernel.widget_manager")
        self.page.evaluate("Jupyter.notebook.execute_all_cells()")
        self._wait_for("Jupyter.notebook.get_cells().every((c) => c.input_prompt_number !== '*')")
        self._wait_for(IDLE)
        Notebook.raise_errors(self.page.evaluate("Jupyter.notebook.toJSON().cells"))
        return self

    def _wait_for(self, condition):
        self.page.wait_for_function(f"() => !!({condition})", timeout=TIMEOUT_S * 1000, polling=100)


@contextmanager
def classic_notebook(browser, *cells):
    """Starts a server, on loopback and with a token, and yields its one notebook."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        home = Path(scratch)
        environment = isolated_environment(home)
        nbformat.write(notebook_of(cells), home / "a.ipynb")
        command = [
            *(sys.executable, "-m", "notebook", "--no-browser", "--allow-root"),
            *("--ip=127.0.0.1", f"--port={20000 + secrets.randbelow(10000)}"),
        ]
        with server(command, home, environment, "nbserver-") as (process, _):
            runtime = Path(environment["JUPYTER_RUNTIME_DIR"])
            info = json.loads((runtime / f"nbserver-{process.pid}.json").read_text())
            with closing(ClassicNotebook(browser)) as notebook:
                notebook.page.goto(f"{info['url']}notebooks/a.ipynb?token={info['token']}")
                yield notebook
