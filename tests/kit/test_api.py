"""`vllm.api` is as its snapshot says, and exports every type that its signatures use."""

import subprocess
import sys
import textwrap
from importlib import import_module

import pytest

from support.api_snapshot import COMMAND, SNAPSHOT, Description, breaks
from support.definitions import scope
from vllm import api

AUDIENCES = (
    "common",
    "models",
    "kernels",
    "platforms",
    "executors",
    "parsers",
    "engine",
    "serving",
    "training",
)
HTTP_LIBRARIES = {"aiohttp", "fastapi", "prometheus_client", "starlette", "uvicorn", "zmq"}
RUN = "def run(self, a: Sizes, b=1) -> int: ..."


def test_the_snapshot():
    old, new = SNAPSHOT.read_text(), str(Description())
    assert not breaks(old, new), "These could break plugins. docs/plugins.md has the rule."
    assert new == old, f"vllm.api has grown. Run `{COMMAND}`."


def test_every_type_in_a_signature_is_exported():
    assert Description().unexported == {}, "Add each to its audience's module in vllm/api."


@pytest.fixture
def describe(tmp_path, monkeypatch):
    """Describes a package that exports the class `Part`, given that class's body."""
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "vllm_sample").mkdir()

    def describe(body):
        header = '__all__ = ["Part"]\nclass Hidden: ...\nSizes = list[int]\n'
        header += "from abc import abstractmethod\nclass Part:\n"
        (tmp_path / "vllm_sample/__init__.py").write_text(header + textwrap.indent(body, " "))
        scope.cache_clear()
        return Description("vllm_sample")

    yield describe
    del sys.modules["vllm_sample"]


@pytest.mark.parametrize(
    ("body", "allowed"),
    [
        ("def run(self, a: Sizes, b=1, c=2, *, d=3) -> int: ...", True),
        ("def run(self, a: 'list[int]' = 0, b=1) -> int: ...\ndef more(self): ...\nsize = 3", True),
        ("pass", False),
        ("run = 3", False),
        ("def run(self, a: Sizes) -> int: ...", False),
        ("def run(self, a: Sizes, b) -> int: ...", False),
        ("def run(self, x: Sizes, b=1) -> int: ...", False),
        ("def run(self, a: Sizes, c=2, b=1) -> int: ...", False),
        ("def run(self, a: Sizes, *, b=1) -> int: ...", False),
        ("def run(self, a: Sizes, b=1, *, c) -> int: ...", False),
        ("def run(self, a: list[str], b=1) -> int: ...", False),
        ("def run(self, a: Sizes, b=1) -> int | None: ...", False),
        (f"async {RUN}", False),
        (f"@abstractmethod\n{RUN}", False),
        (f"{RUN}\n@abstractmethod\ndef more(self): ...", False),
    ],
)
def test_the_rule(describe, body, allowed):
    assert (not breaks(str(describe(RUN)), str(describe(body)))) == allowed


def test_a_field_may_not_change_its_type(describe):
    assert breaks(str(describe("size: int")), str(describe("size: float"))) == ["Part.size"]


def test_a_type_that_is_not_exported_is_noticed(describe):
    found = describe("def run(self) -> 'list[Hidden] | None': ...").unexported
    assert found == {"vllm_sample.Hidden": "Part.run"}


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
