"""The files in jupyter-config/ do what they say. The browser tests run on the Lab settings."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.browser.harness import isolated_environment
from torchlens_nb.extension.magics import TorchLens

CONFIG = Path(__file__).resolve().parents[2] / "jupyter-config"


def test_the_template_lists_every_setting_at_its_default():
    lines = re.findall(r"# c\.TorchLens\.(\w+) = (.*)", (CONFIG / "ipython_config.py").read_text())
    defaults = {name: t.default_value for name, t in TorchLens.class_traits(config=True).items()}
    assert {name: ast.literal_eval(value) for name, value in lines} == defaults


@pytest.mark.parametrize(("switch", "loaded"), [("1", True), ("", False)])
def test_the_startup_file_loads_the_extension_only_when_asked(tmp_path, switch, loaded):
    environment = isolated_environment(tmp_path) | {"TORCHLENS_NB_AUTOLOAD": switch}
    startup = Path(environment["IPYTHONDIR"], "profile_default/startup")
    startup.mkdir(parents=True)
    shutil.copy(CONFIG / "50-torchlens-nb.py", startup)
    code = "print('torchlens_nb' in get_ipython().extension_manager.loaded)"
    command = [sys.executable, "-m", "IPython", "-c", code]
    assert subprocess.check_output(command, env=environment, text=True).strip() == str(loaded)
