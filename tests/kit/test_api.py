"""`vllm.api` is as its snapshot says, and the snapshot only grows."""

import subprocess
import sys
from abc import abstractmethod
from importlib import import_module
from types import SimpleNamespace

import pytest

from support.api_snapshot import COMMAND, SNAPSHOT, breaks, describe
from vllm import api

AUDIENCES = ("common", "models", "kernels", "platforms", "executors", "parsers", "serving")
HTTP_LIBRARIES = {"aiohttp", "fastapi", "prometheus_client", "starlette", "uvicorn", "zmq"}


def test_the_snapshot():
    old, new = SNAPSHOT.read_text(), describe()
    assert not breaks(old, new), "These could break plugins. docs/plugins.md has the rule."
    assert new == old, f"vllm.api has grown. Run `{COMMAND}`."


def snapshot(**members):
    return describe(SimpleNamespace(__all__=["Part"], Part=type("Part", (), members)))


@pytest.mark.parametrize(
    ("members", "allowed"),
    [
        ({"run": lambda self, a, b=1, c=2, *, d=3: 0}, True),
        ({"run": lambda self, a=0, b=1: 0, "more": lambda self: 0, "size": 3}, True),
        ({}, False),
        ({"run": 3}, False),
        ({"run": lambda self, a: 0}, False),
        ({"run": lambda self, a, b: 0}, False),
        ({"run": lambda self, x, b=1: 0}, False),
        ({"run": lambda self, a, c=2, b=1: 0}, False),
        ({"run": lambda self, a, *, b=1: 0}, False),
        ({"run": lambda self, a, b=1, *, c: 0}, False),
        ({"run": abstractmethod(lambda self, a, b=1: 0)}, False),
        ({"run": lambda self, a, b=1: 0, "more": abstractmethod(lambda self: 0)}, False),
    ],
)
def test_the_rule(members, allowed):
    assert (not breaks(snapshot(run=lambda self, a, b=1: 0), snapshot(**members))) == allowed


def test_each_name_has_one_audience():
    audiences = [import_module(f"vllm.api.{name}") for name in AUDIENCES]
    assert sorted(name for audience in audiences for name in audience.__all__) == api.__all__
    for audience in audiences:
        for name in audience.__all__:
            assert getattr(api, name) is getattr(audience, name)
    with pytest.raises(ImportError, match="Linear"):
        from vllm.api.parsers import Linear  # noqa: F401


@pytest.mark.parametrize(
    ("audiences", "unwanted"),
    [
        (["common", "parsers"], {"torch", *HTTP_LIBRARIES}),
        (["common", "serving"], {"torch"}),
        (["models", "kernels", "platforms", "executors"], HTTP_LIBRARIES),
    ],
)
def test_an_audience_imports_only_what_it_needs(audiences, unwanted):
    program = "".join(f"from vllm.api.{name} import *\n" for name in audiences)
    program += "import sys; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not unwanted & set(imported)
