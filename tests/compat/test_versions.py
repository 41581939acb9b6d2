"""The environments of `make compat` are what the docs say, and between them try every floor."""

import os
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

HERE = Path(__file__).parent
PYPROJECT = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text(encoding="utf-8"))


def pins_of(environment):
    lines = (HERE / f"{environment}.txt").read_text(encoding="utf-8").splitlines()
    pins = (line.split("==") for line in lines if "==" in line)
    return {(name, Version(number)) for name, number in pins}


def test_installing_the_package_replaced_nothing():
    if "COMPAT_ENVIRONMENT" not in os.environ:
        pytest.skip("runs in `make compat`")
    pins = pins_of(os.environ["COMPAT_ENVIRONMENT"])
    assert {(name, Version(version(name))) for name, _ in pins} == pins
    assert Path(sys.prefix).name == os.environ["COMPAT_ENVIRONMENT"]


def test_the_newest_environment_pins_nothing_and_has_a_later_torch():
    assert pins_of("newest") == set()
    assert "torch" not in dict(pins_of("tools"))
    if os.environ.get("COMPAT_ENVIRONMENT") == "newest":
        assert Version(version("torch")) > dict(pins_of("../../constraints"))["torch"]


def test_every_floor_is_installed_somewhere():
    project = PYPROJECT["project"]
    extras = {**project["optional-dependencies"], "dev": []}
    declared = [*project["dependencies"], *PYPROJECT["build-system"]["requires"]]
    declared += [requirement for extra in extras.values() for requirement in extra]
    floors = set()
    for requirement in map(Requirement, declared):
        (bound,) = requirement.specifier
        assert bound.operator == ">="
        floors.add((requirement.name, Version(bound.version)))
    assert floors - pins_of("oldest") - pins_of("colab") == set()


@pytest.mark.parametrize(
    ("system", "machine", "kernel", "has_wheel"),
    [
        ("linux", "x86_64", "6.1.0-18-amd64", True),
        ("linux", "aarch64", "6.1.109-118.189.amzn2023.aarch64", True),
        ("darwin", "arm64", "24.1.0", True),
        ("win32", "AMD64", "11", True),
        ("win32", "ARM64", "11", False),
        ("linux", "ppc64le", "5.14.0-427.el9.ppc64le", False),
        ("linux", "x86_64", "3.10.0-1160.el7.x86_64", False),
        ("linux", "x86_64", "5.10.227-219.884.amzn2.x86_64", False),
    ],
)
def test_pygraphviz_is_required_only_where_it_has_a_wheel(system, machine, kernel, has_wheel):
    requirements = map(Requirement, PYPROJECT["project"]["dependencies"])
    marker = next(each.marker for each in requirements if each.name == "pygraphviz")
    platform = {"sys_platform": system, "platform_machine": machine, "platform_release": kernel}
    assert marker.evaluate(platform) == has_wheel
