"""Shared fixtures. No browser or server starts until a test asks for one."""

import gc
import logging
import pkgutil
import signal

import pytest
from hypothesis import settings

from tests.browser.harness import FileTab, chromium, forks, jupyterlab

pytest_plugins = ["tests.device.plugin"]

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


def pytest_collection_modifyitems(items):
    # Once started, Playwright keeps an event loop running in this thread, which other tests may
    # need for themselves. Workers take a file at a time, so whole files go last.
    with_browser = {item.path for item in items if "browser" in item.fixturenames}
    items.sort(key=lambda item: (item.path in with_browser, "browser" in item.fixturenames))


def pytest_collection_finish():
    # Otherwise each collection of garbage walks all that torch and transformers have imported.
    gc.freeze()
    # Otherwise pytest gives this logger a handler, and Dynamo describes all that it compiles.
    logging.getLogger("torch.__trace").propagate = True


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        try:
            pkgutil.resolve_name(mark.args[0])
        except (ImportError, AttributeError):
            pytest.skip(f"this version has no {mark.args[0]}")


@pytest.fixture
def ctrl_c():
    """A process that a shell started in the background ignores the signal."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(scope="session")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def forked():
    with forks() as started:
        yield started


@pytest.fixture(scope="session")
def lab_server(browser, forked):
    """The one server of this worker. Whoever opens a notebook through this fixture closes it."""
    with jupyterlab(browser, **forked.variables) as lab:
        yield lab


@pytest.fixture
def lab(lab_server):
    """The server, with the notebooks that the test opened closed after it."""
    already_open = len(lab_server.notebooks)
    yield lab_server
    while len(lab_server.notebooks) > already_open:
        lab_server.notebooks.pop().close()


@pytest.fixture
def open_file(browser):
    """`open_file(path, javascript=True, theme="light")` gives a `FileTab`."""
    tabs = []

    def open_file(path, **options):
        tabs.append(FileTab(browser, path, **options))
        return tabs[-1]

    yield open_file
    for tab in tabs:
        tab.close()
