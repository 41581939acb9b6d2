"""The command behind `make demo`."""

import re
import secrets
import shlex
import sys
from contextlib import closing

from playwright.sync_api import expect

from tests.browser.harness import ROOT, Tab, isolated_environment, server


def test_the_printed_url_opens_the_tour(browser, tmp_path):
    recipe = re.search(r"/jupyter lab (.*?) \$\(ARGS\)", (ROOT / "Makefile").read_text(), re.DOTALL)
    arguments = shlex.split(recipe[1].replace("\\\n", "").replace("$(CURDIR)", str(ROOT)))
    port = f"--port={20000 + secrets.randbelow(10000)}"
    command = [sys.executable, "-m", "jupyterlab", *arguments, "--no-browser", port]
    environment = isolated_environment(tmp_path)
    with server(command, ROOT, environment, "Control-C") as (_, log), closing(Tab(browser)) as tab:
        tab.page.goto(re.search(r"http://127\.0\.0\.1\S+token=\w+", log)[0])
        expect(tab.page.locator(".jp-mod-current")).to_contain_text("tour.ipynb", timeout=120_000)
