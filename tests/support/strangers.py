"""Plugin packages as a stranger has them: from wheels, in an environment of their own."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import xml.etree.ElementTree as ElementTree
from importlib import metadata
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement


def declared_environment(package, folder):
    """The Python of a new environment, with links to only what `package[test]` requires."""
    project = tomllib.loads((package / "pyproject.toml").read_text())["project"]
    lines = [*project["dependencies"], *project["optional-dependencies"]["test"]]
    return environment(lines, folder)


def environment(lines, folder, without=()):
    """The same, for the requirements in `lines`, less the packages in `without` and their needs."""
    waiting, seen, entries = list(map(Requirement, lines)), set(), set()
    while waiting:
        requirement = waiting.pop()
        if requirement.name in without:
            continue
        distribution = metadata.distribution(requirement.name)
        assert requirement.specifier.contains(distribution.version, prereleases=True)
        for extra in "", *requirement.extras:
            if (distribution.name, extra) not in seen:
                seen.add((distribution.name, extra))
                entries |= {path.parts[0] for path in distribution.files}
                needs = map(Requirement, distribution.requires or ())
                waiting += [x for x in needs if not x.marker or x.marker.evaluate({"extra": extra})]
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for entry in entries - {"..", "__pycache__"}:
        (site / entry).symlink_to(Path(sysconfig.get_path("purelib"), entry))
    return folder / "bin/python"


def run_own_tests(packages, home, *arguments, python=sys.executable, variables=()):
    """Builds and installs the folders in `home`. Returns each one's tests, as JUnit's elements."""
    wheels = []
    for package in packages:
        wheels += WheelBuilder(str(package)).build(directory=home / "dist", versions=["standard"])
        shutil.rmtree(package / "src")
    install = ["uv", "pip", "install", "--python", python, "--no-deps", "--no-index"]
    subprocess.run([*install, "--no-cache", "--target", "site", *wheels], cwd=home, check=True)
    env = os.environ | {"PYTHONPATH": str(home / "site"), **dict(variables)}
    command = [python, "-m", "pytest", "--rootdir=.", "--junit-xml=report.xml", *arguments]
    subprocess.run([*command, *packages], cwd=home, env=env)
    cases = list(ElementTree.parse(home / "report.xml").iter("testcase"))
    return {
        package.name: [x for x in cases if x.get("classname").startswith(f"{package.name}.tests.")]
        for package in packages
    }


def assert_passed(cases):
    assert not [x.text for case in cases for x in case if x.tag in ("failure", "error")]
    assert sum(case.find("skipped") is None for case in cases) >= 2
