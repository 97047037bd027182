import pytest
import torch

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _exact_fp8(monkeypatch):
    from support.gpu import mend_interpreters_fp8

    mend_interpreters_fp8(monkeypatch)


@pytest.fixture(autouse=True)
def _patched_once_a_launch(monkeypatch):
    """The interpreter patches Triton's language anew for each call, in a quarter of its time."""
    from triton.runtime import interpreter

    modules, launch = set(), interpreter.GridExecutor.__call__

    def start(self, *arguments, **keywords):
        modules.clear()
        return launch(self, *arguments, **keywords)

    def call(self, *arguments, **keywords):
        if self.fn.__module__ not in modules:
            modules.add(self.fn.__module__)
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*arguments, **keywords)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", start)
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)
