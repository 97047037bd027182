from functools import cache

import pytest

from support.constraints import Masks
from support.engines import start


@pytest.fixture(scope="package")
def engine_for():
    """The tiny Llama with a given backend. Its weights are random, so only masks give form."""
    engines = []

    @cache
    def engine_for(backend):
        engines.append(start(guided_decoding_backend=backend, async_scheduling=True))
        return engines[-1]

    yield engine_for
    for llm in engines:
        llm.close()


@pytest.fixture
def llm(engine_for):
    return engine_for("auto")


@pytest.fixture(scope="package")
def masks():
    masks = Masks()
    yield masks
    masks.close()


@pytest.fixture(params=["guidance", "lm-format-enforcer"])
def either(engine_for, request):
    return engine_for(request.param)
