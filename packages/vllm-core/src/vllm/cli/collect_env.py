"""`vllm collect-env`."""

import argparse
import os
import platform
import re
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from vllm.cli.plugins import listing
from vllm.plugins.kinds import PLATFORMS
from vllm.process.startup import upstream_version
from vllm.version import __version__

_VARIABLES = re.compile(r"(VLLM|CUDA|HIP|ROCR|NCCL|PYTORCH|TORCH|TRITON|OMP|MKL|HF)_")
_SECRET = re.compile(r"KEY|TOKEN(?!S|IZER)|SECRET|PASSWORD|CREDENTIAL")
_ADDRESS_WITH_LOGIN = re.compile(r"://[^/]*@")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> None:
    system = {
        "vllm": __version__,
        "python": platform.python_version(),
        "os": platform.platform(),
        "cores": str(os.cpu_count()),
    }
    if version := upstream_version():
        system["conflict"] = f"upstream vLLM {version} is installed too; uninstall it"
    _section("system", system)
    _section("packages", _packages())
    for name in PLATFORMS.names():
        try:
            kind = PLATFORMS.load(name)
            facts = {"unavailable": reason} if (reason := kind.unavailable()) else kind.describe()
        except Exception as error:  # This report matters most when something is broken.
            facts = {"broken": str(error)}
        _section(f"platform {name}", facts)
    names = sorted(filter(_VARIABLES.match, os.environ))
    _section("environment", {name: _shown(name) for name in names})
    print(listing())


def _packages() -> dict[str, str]:
    """Whatever has a part in vLLM, and what those need directly."""
    installed = {canonicalize_name(each.name or ""): each for each in metadata.distributions()}
    ours = {
        name
        for name, each in installed.items()
        if name == "vllm" or any(entry.group.startswith("vllm.") for entry in each.entry_points)
    }
    needs = (need for name in ours for need in installed[name].requires or ())
    names = ours | {canonicalize_name(Requirement(need).name) for need in needs}
    return {name: installed[name].version for name in sorted(names & installed.keys())}


def _shown(name: str) -> str:
    value = os.environ[name]
    return "(hidden)" if _SECRET.search(name) or _ADDRESS_WITH_LOGIN.search(value) else value


def _section(title: str, facts: dict[str, str]) -> None:
    print(title, *(f"  {key}: {value}" for key, value in facts.items()), "", sep="\n")
