"""Real Chromium, a real Jupyter server and real files, for tests and for scripts.

    with chromium() as browser, jupyterlab(browser) as lab:
        notebook = lab.open("import torch", "torch.eye(3)").run_all()
        notebook.output(1).screenshot(path="output.png")

Every server has its own port, token and folders, so several can run at once.
"""

import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import nbformat
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).resolve().parents[2]
SOURCE = ROOT / "python"
# Generous, because a kernel's first `import torch` is slow on a busy machine.
TIMEOUT_S = 120
VIEWPORT = {"width": 1400, "height": 1000}
KERNEL_IS_IDLE = (
    "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'"
)
# The shell is the same engine without the browser's own windows, which take a second for each tab.
PROGRAMS = ["chromium-headless-shell", "chromium", "chromium-browser"]
# Without a GPU, Chromium would emulate one to draw each frame.
FLAGS = ["--disable-quic", "--disable-gpu"]
LAB_SETTINGS = {
    # The theme follows the colour scheme of each page, so tests do not share it.
    "apputils-extension/themes": {"adaptive-theme": True},
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    # Keeps off-screen cells in the document, where locators can find them.
    "notebook-extension/tracker": {"windowingMode": "none"},
    "docmanager-extension/plugin": {"autosave": False},
}
# Panels and viewers that never touch an output, and which each page would have to load and update.
UNUSED_EXTENSIONS = """
    audio cell-toolbar celltags completer console csvviewer debugger extensionmanager fileeditor
    help htmlviewer hub imageviewer inspector json launcher logconsole markdownviewer pdf
    pluginmanager settingeditor terminal tooltip vega5 video
""".split()


@contextmanager
def chromium():
    """The Chromium on PATH, or else Playwright's own."""
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        path = next(filter(None, map(shutil.which, PROGRAMS)), None)
        with playwright.chromium.launch(executable_path=path, args=FLAGS) as browser:
            yield browser


class Tab:
    """A page in a browser context of its own, with the URLs it requested and its errors."""

    def __init__(self, browser, *, theme="light", javascript=True, page=None, **context_options):
        options = {"viewport": VIEWPORT, "permissions": ["clipboard-read", "clipboard-write"]}
        options |= {"color_scheme": theme, "java_script_enabled": javascript, **context_options}
        self.page = page or browser.new_context(**options).new_page()
        self.context = self.page.context
        self.page.set_default_navigation_timeout(TIMEOUT_S * 1000)
        self.requests = []
        self.errors = []
        self._listeners = ExitStack()
        self._listen("request", lambda request: self.requests.append(request.url))
        self._listen("pageerror", lambda error: self.errors.append(str(error)))
        self._listen("console", self._on_console)

    def _listen(self, event, listener):
        self.page.on(event, listener)
        self._listeners.callback(self.page.remove_listener, event, listener)

    def _on_console(self, message):
        if message.type == "error":
            self.errors.append(message.text)

    def set_theme(self, theme):
        self.page.emulate_media(color_scheme=theme)

    def close(self):
        self.context.close()


class FileTab(Tab):
    """A file opened through file://. `requests` lists what it fetched besides itself."""

    def __init__(self, browser, path, **options):
        super().__init__(browser, **options)
        url = Path(path).resolve().as_uri()
        self.page.goto(url)
        self.requests.remove(url)


class Notebook(Tab):
    """An open notebook, with a new kernel. Cells are numbered from 0.

    Loading JupyterLab costs more than most tests do. Given a list of `spare_pages`, the notebook
    opens in one of them if it can, and leaves its own page there when it closes.
    """

    def __init__(self, browser, url, path, spare_pages=None, **options):
        spare = spare_pages.pop() if spare_pages else None
        super().__init__(browser, page=spare, **options)
        self.path = path
        self._spare_pages = spare_pages
        self._closed = False
        # The size in bytes of each message from the server.
        self.received = []
        self._listen("websocket", lambda socket: socket.on("framereceived", self._on_frame))
        if spare:
            self.page.set_viewport_size(VIEWPORT)
            self.set_theme("light")
            self.command("docmanager:open", path=path.name)
        else:
            self.page.goto(url)
        self.page.wait_for_function(KERNEL_IS_IDLE, timeout=TIMEOUT_S * 1000, polling=100)
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")
        self.page.evaluate("jupyterapp.shell.collapseLeft()")

    def command(self, name, **args):
        """Runs a JupyterLab command, such as "notebook:clear-all-cell-outputs", to its end."""
        self.page.evaluate(
            """([name, args, seconds]) => new Promise((resolve, reject) => {
                jupyterapp.commands.execute(name, args).then(() => resolve(), reject);
                setTimeout(() => reject(new Error(`${name} did not finish`)), seconds * 1000);
            })""",
            [name, args, TIMEOUT_S],
        )

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def output(self, index):
        """All the outputs of a cell. Locators below it reach into shadow roots."""
        return self.cell(index).locator(".jp-OutputArea").first

    def set_source(self, index, source):
        call = f"notebook.model.cells.get({index}).sharedModel.setSource(arg)"
        self._on_notebook(call, source)

    def run_all(self):
        self.command("notebook:run-all-cells")
        self.raise_errors(self._cells())
        return self

    def run(self, index, *, wait=True):
        """Runs one cell. With `wait=False` it returns while the kernel is still busy."""
        self._on_notebook("{ notebook.deselectAll(); notebook.activeCellIndex = arg }", index)
        if wait:
            self.command("notebook:run-cell")
            self.raise_errors([self._cells()[index]])
        else:
            self.page.evaluate("void jupyterapp.commands.execute('notebook:run-cell')")
        return self.output(index)

    def evaluate(self, expression):
        """The value of a Python expression in the kernel, which must be JSON-serialisable."""
        reply = self.page.evaluate(
            """async (value) => {
                const { kernel } = jupyterapp.shell.currentWidget.sessionContext.session;
                const request = { code: "", silent: true, user_expressions: { value } };
                return (await kernel.requestExecute(request).done).content.user_expressions.value;
            }""",
            f"__import__('IPython').display.Pretty(__import__('json').dumps(({expression})))",
        )
        assert reply["status"] == "ok", f"{reply['ename']}: {reply['evalue']}"
        return json.loads(reply["data"]["text/plain"])

    def set_theme(self, theme):
        super().set_theme(theme)
        is_light = json.dumps(theme == "light")
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-light", is_light)
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def save(self):
        """Saves the notebook and returns it as it is on disk."""
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
        return nbformat.read(self.path, as_version=4)

    def close(self):
        if self._closed or self.page.is_closed():
            return
        self._closed = True
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        if self._spare_pages is None or self.page.locator(".jp-Dialog, :fullscreen").count():
            super().close()
            return
        self.page.evaluate("jupyterapp.shell.currentWidget.dispose()")
        self.page.mouse.move(0, 0)
        self._listeners.close()
        self._spare_pages.append(self.page)

    def _on_frame(self, payload):
        self.received.append(len(payload))

    def _on_notebook(self, body, arg=None):
        call = f"((notebook) => {body})(jupyterapp.shell.currentWidget.content)"
        return self.page.evaluate(f"(arg) => {call}", arg)

    def _cells(self):
        return self._on_notebook("notebook.model.toJSON().cells")

    @staticmethod
    def raise_errors(cells):
        for cell in cells:
            if "raises-exception" not in cell["metadata"].get("tags", ()):
                for output in cell.get("outputs", ()):
                    assert output["output_type"] != "error", "\n".join(output["traceback"])


def code_cell(source, *, html=None, raises=False):
    """A cell with a saved HTML output, or one that is meant to raise."""
    outputs = [nbformat.v4.new_output("display_data", {"text/html": html})] if html else []
    tags = ["raises-exception"] if raises else []
    return nbformat.v4.new_code_cell(source, outputs=outputs, metadata={"tags": tags})


def notebook_of(cells):
    return nbformat.v4.new_notebook(
        cells=[code_cell(cell) if isinstance(cell, str) else cell for cell in cells],
        metadata={"kernelspec": {"name": "python3", "display_name": "Python 3"}},
    )


class Lab:
    """A running server. Its kernels work in `folder` and can import `tests` and `benchmarks`."""

    def __init__(self, browser, url, token, folder):
        self.browser, self.url, self.token, self.folder = browser, url, token, folder
        self.notebooks = []
        self._spare_pages = []

    def open(self, *cells, app="lab", fresh=False, **options):
        """Opens a new notebook in JupyterLab, or in Notebook 7 with `app="notebook"`.

        Cells are source strings or nbformat cells. The file is unsigned, so any outputs that they
        bring are untrusted, as in a notebook from a colleague. A test that changes the page for
        good, or measures its loading, asks for a `fresh` one.
        """
        url, path = self.write(*cells, app=app)
        spare_pages = None if fresh or options or app != "lab" else self._spare_pages
        self.notebooks.append(Notebook(self.browser, url, path, spare_pages, **options))
        return self.notebooks[-1]

    def write(self, *cells, app="lab"):
        """Writes a new notebook, and gives its URL and its path."""
        name = secrets.token_hex(4)
        path = self.folder / f"{name}.ipynb"
        nbformat.write(notebook_of(cells), path)
        route = {"lab": f"lab/workspaces/{name}/tree", "notebook": "notebooks"}[app]
        return f"{self.url}{route}/{path.name}?token={self.token}", path


def isolated_environment(home):
    """An environment in which Jupyter and IPython neither read nor write the user's own files."""
    folders = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    own = {name: str(home / name) for name in folders}
    return os.environ | own | {"PYTHONPATH": os.pathsep.join([str(SOURCE), str(ROOT)])}


class Forks(NamedTuple):
    # What to run in place of `python`, and the variables that make Jupyter do so for its kernels.
    python: list[str]
    variables: dict[str, str]


@contextmanager
def forks():
    """Starts the process of `forks.py`."""
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        program = [str(Path(__file__).with_name("forks.py")), str(home / "socket")]
        python = [sys.executable, "-IS", *program]
        arguments = [*python, "ipykernel_launcher", "-f", "{connection_file}"]
        spec = {"argv": arguments, "display_name": "Python 3", "language": "python"}
        (home / "kernels/python3").mkdir(parents=True)
        (home / "kernels/python3/kernel.json").write_text(json.dumps(spec))
        environment = isolated_environment(home) | {"PYTHONPATH": ""}
        with server([sys.executable, "-P", *program], home, environment, "ready to fork"):
            yield Forks(python, {"JUPYTER_PATH": scratch})


@contextmanager
def jupyterlab(browser, **variables):
    """Starts JupyterLab with the demo's configuration: on loopback, with a token."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        home = Path(scratch)
        environment = isolated_environment(home) | variables
        settings = Path(environment["JUPYTER_CONFIG_DIR"], "lab/user-settings/@jupyterlab")
        for plugin, values in LAB_SETTINGS.items():
            path = settings / f"{plugin}.jupyterlab-settings"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(values))
        disabled = {f"@jupyterlab/{name}-extension": True for name in UNUSED_EXTENSIONS}
        path = Path(environment["JUPYTER_CONFIG_DIR"], "labconfig/page_config.json")
        path.parent.mkdir()
        path.write_text(json.dumps({"disabledExtensions": disabled}))
        folder = home / "notebooks"
        folder.mkdir()
        command = [
            *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"),
            f"--config={ROOT / 'jupyter-config/jupyter_lab_config.py'}",
            f"--port={20000 + secrets.randbelow(10000)}",
            "--LabApp.expose_app_in_browser=True",
            "--JupyterNotebookApp.expose_app_in_browser=True",
        ]
        with server(command, folder, environment, "is running at") as (process, _):
            runtime = Path(environment["JUPYTER_RUNTIME_DIR"])
            info = json.loads((runtime / f"jpserver-{process.pid}.json").read_text())
            yield Lab(browser, info["url"], info["token"], folder)


@contextmanager
def marimo(browser, source):
    """Runs a marimo notebook on loopback, with a token, and yields the `Tab` that shows it."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        home, token = Path(scratch), secrets.token_hex(16)
        (home / "app.py").write_text(source)
        own = dict.fromkeys(["XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME"], scratch)
        environment = isolated_environment(home) | own | {"MARIMO_SKIP_UPDATE_CHECK": "1"}
        command = [
            *(sys.executable, "-u", "-m", "marimo", "run", "app.py", "--headless"),
            *("--host=127.0.0.1", f"--port={20000 + secrets.randbelow(10000)}"),
            *("--token", f"--token-password={token}"),
        ]
        with server(command, home, environment, "access_token=") as (_, log):
            url = re.search(r"http://\S+access_token=\w+", log)[0]
            with closing(Tab(browser)) as tab:
                # It prints its address just before it listens.
                _wait_until(lambda: _is_listening(urlsplit(url).port), lambda: log)
                tab.page.goto(url)
                yield tab


@contextmanager
def server(command, folder, environment, ready):
    """Yields the process and its log so far, once that contains `ready`."""
    with tempfile.NamedTemporaryFile() as sink:
        log = Path(sink.name).read_text
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=sink, stderr=sink)
        with process:
            try:
                _wait_until(lambda: ready in log() or process.poll() is not None, log)
                assert process.poll() is None, log()
                yield process, log()
            finally:
                process.terminate()
                try:
                    process.wait(10)
                except subprocess.TimeoutExpired:
                    # Jupyter sometimes hangs when it is told to stop just after a page has opened.
                    process.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _wait_until(condition, explain):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.1)
