"""CUDA graphs that were captured before a reload use the new weights."""

import pytest

from support.checkpoints import checkpoint
from support.engines import start
from support.gpu import needs_gpu
from support.reloading import disturbed, load_singly, reloadable, scores, tensors_of

pytestmark = needs_gpu


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_a_reload_answers_as_a_new_engine_does(quantization, tmp_path):
    settings = {
        "device": "cuda",
        "dtype": "bfloat16",
        "quantization": quantization,
        "enforce_eager": False,
        "max_cudagraph_capture_size": 64,
    }
    llm, load = reloadable(disturbed(tmp_path, "llama"), **settings)
    with llm, start(checkpoint(), **settings) as fresh:
        before = scores(llm)
        load_singly(load, tensors_of(checkpoint()))
        assert scores(llm) == scores(fresh) != before
