"""Which modules a `quantization_config`'s entries mean."""

import pytest

from vllm_quant.settings import NameList

NAME = "model.layers.11.mlp.gate_proj"


@pytest.mark.parametrize(
    "entry", [NAME, f"{NAME}.weight", "layers.11", "mlp.", "model.layers.*.mlp", "re:.*gate_proj$"]
)
def test_an_entry_that_means_a_module(entry):
    assert NameList(["lm_head", entry, "model"]).first(NAME) == entry


def test_a_part_ends_at_a_dot():
    assert NameList(["layers.1", "mlp.gate", "*.gate", "re:mlp", ""]).first(NAME) is None
