"""Settings for the whole run. Libraries read some when they are imported."""

import gc
import os

if "PYTEST_XDIST_WORKER" in os.environ:  # The workers already take a core each.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

if not torch.cuda.is_available():  # Triton's kernels then run in its interpreter.
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_configure(config):
    # Or else files with a few long tests go last, and one worker runs them alone.
    config.option.loadscopereorder = False


@pytest.fixture(autouse=True, scope="module")
def _frozen_imports():
    """Closing an engine collects garbage, which would walk all imported objects each time."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Or else native libraries report what is left as leaks.
