"""The example plugins of the last release still work, as they were written.

test_packages.py runs the two that examples/ still holds. The model has a copy in support/.
"""

import hashlib
from pathlib import Path

import pytest

from support import released_starcoder2
from vllm.plugins.kinds import MODELS
from vllm.testing import ModelCase

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_source_is_the_releases():
    """Before you edit an example, keep a copy of it, with a test."""
    files = [Path(released_starcoder2.__file__)]
    for name in "platform", "compiler":
        files += sorted(EXAMPLES.glob(f"{name}/src/**/*.py"))
    digest = hashlib.sha256("".join(path.read_text("utf-8") for path in files).encode())
    assert digest.hexdigest().startswith("f0f4672f0bd095e8")


@pytest.mark.parametrize(
    ("arguments", "tolerance"),
    [
        ({}, 1e-3),
        ({"quantization": "int8"}, 0.1),
        pytest.param({"tensor_parallel_size": 2}, 1e-3, marks=pytest.mark.thorough),
    ],
)
def test_the_model(tmp_path, monkeypatch, arguments, tolerance):
    monkeypatch.setitem(MODELS._claims, "Starcoder2ForCausalLM", [])
    MODELS.register("Starcoder2ForCausalLM", released_starcoder2.Starcoder2)
    config = {"model_type": "starcoder2", "sliding_window": 24}
    case = ModelCase.tiny(tmp_path, config, tolerance=tolerance)
    with case.start(device="cpu", model_impl="vllm", **arguments) as llm:
        case.check(llm, case.prompts[1:])
