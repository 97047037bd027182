"""What would give garbage is refused at load, by name."""

import json

import pytest
import torch

from support.checkpoints import checkpoint, edit_json
from support.quantized import SAVED, copy_saved, engine
from vllm.exceptions import CheckpointError, PluginError, VLLMValidationError
from vllm.platform import Platform

DOWN = "model.layers.0.mlp.down_proj"


def refused(folder, message, **arguments):
    with pytest.raises((CheckpointError, PluginError, VLLMValidationError), match=message):
        engine(folder, **arguments)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gptq-4", {"quant_method": "bitsandbytes"}, "bitsandbytes.*gptq"),
        ("gptq-4", {"quant_method": None}, "unexpected.*g_idx"),
        ("gptq-4", {"quant_method": ["gptq"]}, "quant_method"),
        ("gptq-4", {"quant_method": "awq", "format": "gemm"}, "qweight"),
        ("gptq-4", {"bits": 5}, "bits to 5. Supported: 2 or 3 or 4 or 8"),
        ("gptq-4", {"bits": 8}, "qweight"),
        ("gptq-4", {"group_size": 64}, "qzeros|scales"),
        ("gptq-4", {"group_size": "128"}, "group_size"),
        ("gptq-4", {"checkpoint_format": "gptq_v2"}, "checkpoint_format"),
        ("gptq-4", {"checkpoint_format": "bitblas"}, "'bitblas'. Supported: 'gptq'"),
        ("gptq-4-order", {"desc_act": False}, "activation order"),
        ("gptq-3", {"sym": True}, "symmetric"),
        ("awq", {"version": "gemv"}, "'gemv'. Supported: 'gemm'"),
        ("fp8-block", {"weight_block_size": [64, 64]}, "weight_scale_inv"),
        ("fp8-block", {"activation_scheme": "static"}, "input_scale"),
        (
            "compressed-w4a16",
            {"format": "mxfp6-pack-quantized", "config_groups": {"a": {}}},
            "mxfp6",
        ),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ.*Supported: 'fp8'"),
        ("modelopt-nvfp4", {"group_size": 32}, "group_size to 32. Supported: 16"),
        ("modelopt-nvfp4", {"quant_algo": "FP8"}, "is stored as torch.uint8"),
        ("modelopt-fp8", {"kv_cache_quant_algo": "NVFP4"}, "kv_cache_quant_algo"),
        ("modelopt-nvfp4-fp8", {"quantized_layers": {"a": {"quant_algo": "MXFP8"}}}, "MXFP8"),
        ("aqlm-2x8", {"in_group_size": 16}, "in_group_size to 16. Supported: 8"),
    ],
)
def test_settings_that_dont_fit(name, settings, message, tmp_path):
    config = copy_saved(name, tmp_path) / "config.json"
    saved = json.loads(config.read_text())["quantization_config"]
    edit_json(config, quantization_config=saved | settings)
    refused(tmp_path, message)


@pytest.mark.parametrize("name", ["gptq-4", "compressed-fp8-dynamic", "compressed-w8a8"])
def test_packed_weights_with_no_settings(name, tmp_path):
    edit_json(copy_saved(name, tmp_path) / "config.json", remove=["quantization_config"])
    refused(tmp_path, "qweight|weight_scale")


@pytest.mark.parametrize(
    ("name", "kind", "edit", "message"),
    [
        ("gptq-4", "scales", lambda x: x / 0, "down_proj are not all finite"),
        ("gptq-4", "qweight", lambda x: x.float(), "stored as torch.float32"),
        ("gptq-4", "qzeros", None, "down_proj.qzeros"),
        ("compressed-fp8-static", "input_scale", torch.zeros_like, "must be positive"),
        ("compressed-fp8-dynamic", "weight_scale", None, "down_proj.weight_scale"),
        ("compressed-w8a8", "weight_scale", None, "down_proj.weight_scale"),
        ("fp8-block", "weight_scale_inv", None, "down_proj.weight_scale"),
    ],
)
def test_damaged_tensors(name, kind, edit, message, tmp_path):
    def damage(tensors):
        tensor = tensors.pop(f"{DOWN}.{kind}")
        tensors |= {f"{DOWN}.{kind}": edit(tensor)} if edit else {}

    refused(copy_saved(name, tmp_path, damage), message)


def test_a_file_cut_short(tmp_path):
    file = copy_saved("awq", tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    refused(tmp_path, "model.safetensors")


def test_flags_that_contradict_the_checkpoint():
    refused(SAVED / "gptq-4", "the checkpoint's 'gptq'", quantization="awq")
    refused(SAVED / "awq", "the checkpoint's 'awq'", quantization="int8")
    refused(checkpoint(), "use 'fp8', 'int8' or 'int4'", quantization="gptq")
    refused(checkpoint(), r"\.gguf file", quantization="gguf")
    refused(checkpoint(), "fp4.*fp8", quantization="fp4")
    refused(checkpoint(), "fp8_e5m2", kv_cache_dtype="int8")


def test_a_device_that_lacks_the_caches_type(monkeypatch):
    monkeypatch.setattr(Platform, "lacks", lambda self, dtype: dtype == torch.float8_e4m3fn)
    refused(checkpoint(), "auto or fp8_e5m2 on this device", kv_cache_dtype="fp8")
