"""The fixtures for tests on an accelerator.

    def test_anywhere(device):             # on the stand-in, and on a real one if there is one
    def test_counts(device, stand_in):     # on the stand-in only, with its counters and switches

Loading the stand-in changes a process for good. So all the tests that need it run together in one
second pytest, and this one reports their outcomes as its own.
"""

import gc
import json
import os
import re
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from tests.device import stand_in as backend
from tests.scripts import run_script

# In the second pytest, the file to which outcomes are added.
OUTCOMES = "STAND_IN_OUTCOMES"
GROUP = "stand-in::"


def real_accelerators():
    if OUTCOMES in os.environ or not torch.accelerator.is_available():
        return []
    return [torch.accelerator.current_accelerator().type]


def pytest_sessionstart():
    if OUTCOMES in os.environ:
        backend.load()


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames and not _is_parametrized_by_test(metafunc):
        real = [] if "stand_in" in metafunc.fixturenames else real_accelerators()
        metafunc.parametrize("device", [backend.NAME, *real], indirect=True)


def _is_parametrized_by_test(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    return any(re.search(r"\bdevice\b", str(mark.args[0])) for mark in marks)


@pytest.fixture
def device(request):
    """The type of the accelerator, as `.to()` takes it."""
    if request.param == backend.NAME:
        request.getfixturevalue("stand_in")
    return request.param


@pytest.fixture
def stand_in():
    """A `StandIn`, alive and counting from zero."""
    gc.collect(1)
    backend.load().reset()
    yield backend.load()
    backend.load().reset()


def _needs_stand_in(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    names = getattr(item, "fixturenames", ())
    return "stand_in" in names or parameters.get("device") == backend.NAME


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if OUTCOMES in os.environ:
        return
    run = SecondRun(config.rootpath)
    for place, item in enumerate(items):
        if _needs_stand_in(item):
            # Workers take a file at a time, so under one name these all go to the same worker.
            nodeid = f"{GROUP}{item.nodeid}"
            items[place] = Relayed.from_parent(item.parent, name=item.name, nodeid=nodeid, run=run)
            run.tests.append(item.nodeid)


def pytest_runtest_logreport(report):
    if OUTCOMES in os.environ and (report.when == "call" or not report.passed):
        text = report.longrepr[2].removeprefix("Skipped: ") if _is_skip(report) else None
        text = text or f"{report.longreprtext}\n{report.capstdout}{report.capstderr}"
        with open(os.environ[OUTCOMES], "a", encoding="utf-8") as outcomes:
            print(json.dumps([report.nodeid, report.outcome, text]), file=outcomes)


def _is_skip(report):
    return isinstance(report.longrepr, tuple)


class SecondRun:
    def __init__(self, root):
        self.root, self.tests, self._outcomes, self._printed = root, [], None, ""

    def outcome_of(self, test):
        if self._outcomes is None:
            self._outcomes = self._run()
        return self._outcomes.get(test, ("failed", f"Its process ended early.\n{self._printed}"))

    def _run(self):
        try:
            backend.build()
        except backend.UnavailableError as error:
            return dict.fromkeys(self.tests, ("skipped", str(error)))
        with tempfile.TemporaryDirectory() as folder:
            outcomes = Path(folder, "outcomes")
            outcomes.touch()
            variables = {OUTCOMES: str(outcomes), "STAND_IN_TESTS": json.dumps(self.tests)}
            try:
                run_script(__file__, self.root, **variables)
            except AssertionError as crash:
                self._printed = str(crash)
            lines = outcomes.read_text(encoding="utf-8").splitlines()
        return {test: (outcome, text) for test, outcome, text in map(json.loads, lines)}


class Relayed(pytest.Item):
    def __init__(self, *, run, **kwargs):
        super().__init__(**kwargs)
        self.run, self.fixturenames = run, []

    def runtest(self):
        outcome, text = self.run.outcome_of(self.nodeid.removeprefix(GROUP))
        if outcome == "skipped":
            pytest.skip(text)
        if outcome == "failed":
            pytest.fail(text, pytrace=False)

    def reportinfo(self):
        return self.path, 0, self.name


if __name__ == "__main__":
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-p", "no:xdist"]
    pytest.main([*options, *json.loads(os.environ["STAND_IN_TESTS"])])
    sys.stdout.flush()
