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
def _quicker_interpreter(monkeypatch):
    if not torch.cuda.is_available():
        from support.interpreter import speed_up

        speed_up(monkeypatch)
