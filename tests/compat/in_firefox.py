"""The widget, a report and the viewer in Firefox. `make compat` names this file to run it.

Playwright drives only its own patched Firefox, so Selenium drives the released one.
"""

import json
import sys
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.common import StaleElementReferenceException
from selenium.webdriver.support.wait import WebDriverWait

import torchlens_nb as tl
from tests.browser.explorer import SETUP
from tests.browser.harness import KERNEL_IS_IDLE, TIMEOUT_S, VIEWPORT, jupyterlab
from tests.graph.models import stack
from torchlens_nb.export.viewer import write_viewer

PROGRAMS = Path(sys.prefix, "compat/firefox/bin")
# A selector does not reach into shadow roots by itself.
FIND = """
const roots = [...document.querySelectorAll("div")].flatMap((each) => each.shadowRoot ?? []);
return [...roots, document].map((root) => root.querySelector(arguments[0])).find(Boolean);
"""


class Firefox:
    def __init__(self, driver):
        self.driver = driver

    def wait_for(self, condition):
        redrawn = [StaleElementReferenceException]
        return WebDriverWait(self.driver, TIMEOUT_S, 0.1, redrawn).until(lambda _: condition())

    def find(self, selector):
        return self.wait_for(lambda: self.driver.execute_script(FIND, selector))

    def select(self, label):
        self.find(".explorer [aria-label=Search]").send_keys(label, webdriver.Keys.ENTER)
        self.wait_for(lambda: self.find(".inspector h2").text == label)
        assert self.find(f".explorer .node.selected[data-label='{label}']").rect["width"] > 20

    def check_a_value(self, op):
        self.select(op.label)
        canvas = self.find(".inspector canvas[aria-busy=false]")
        self.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", canvas)
        webdriver.ActionChains(self.driver).move_to_element(canvas).perform()
        value = float(self.find(".array-value").text)
        index = tuple(json.loads(self.find(".array-index").text))
        assert value == pytest.approx(op.out[index].item(), 1e-5)


@pytest.fixture(scope="module")
def firefox():
    options = webdriver.FirefoxOptions()
    options.add_argument("-headless")
    options.binary_location = str(PROGRAMS / "FirefoxApp/firefox")
    service = webdriver.FirefoxService(str(PROGRAMS / "geckodriver"))
    with webdriver.Firefox(options, service) as driver:
        driver.set_window_size(**VIEWPORT)
        yield Firefox(driver)


def test_the_widget(firefox):
    with jupyterlab(browser=None) as lab:
        url, _ = lab.write(SETUP, "log")
        firefox.driver.get(url)
        firefox.wait_for(lambda: firefox.driver.execute_script(f"return {KERNEL_IS_IDLE}"))
        firefox.driver.execute_script("jupyterapp.commands.execute('notebook:run-all-cells')")
        firefox.check_a_value(stack()["linear_2_3"])
        assert "Healthy" in firefox.find(".jp-OutputArea-output").text


def test_a_report(firefox, tmp_path):
    log = stack()
    report = tl.export.html(log, tmp_path / "report.html", arrays=tl.label("linear_2"))
    firefox.driver.get(report.as_uri())
    firefox.select("linear_2_3")
    assert firefox.find(".inspector img[alt='Heatmap of linear_2_3']").get_property("naturalWidth")


def test_the_viewer(firefox, tmp_path):
    snapshot = tl.export.snapshot(stack(), tmp_path / "stack.lens.json")
    firefox.driver.get(write_viewer(tmp_path / "viewer.html").as_uri())
    firefox.find("input[type=file]").send_keys(str(snapshot))
    firefox.select("linear_2_3")
