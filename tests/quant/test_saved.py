"""Checkpoints that real quantizers wrote, against those tools' own logits."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Mxfp4Config

from support.checkpoints import checkpoint, copy_checkpoint, edit_json, random_prompts
from support.gpu import needs_gpu
from support.oracle import oracle
from support.quantized import SAVED, copy_saved, engine, error, expected, logprobs
from vllm.api import CheckpointError, QuantScheme
from vllm.testing import QuantizationSuite, QuantizedCase

NAMES = sorted(folder.name for folder in SAVED.iterdir())
ROUNDS_ACTIVATIONS = {name for name in NAMES if "fp8" in name or "w8a8" in name}
# Only the reference rounds their activations to 4 bits, as the tools do.
ROUNDS_TO_FP4 = {name for name in NAMES if name.removesuffix("-fp8").endswith("fp4")}


def check(folder, name, device="cpu", **arguments):
    prompt, logits = expected(name)
    if name == "compressed-fp8-static":
        arguments["kv_cache_dtype"] = "fp8"
    with engine(folder, device, **arguments) as llm:
        found = error(logprobs(llm, prompt), logits)
    # Some tools run in float16. Elsewhere, a last bit's difference can round an activation apart.
    exact = device == "cpu"
    assert found < (0.005 if exact else 0.2 if name in ROUNDS_ACTIVATIONS else 0.04)


class TestSaved(QuantizationSuite):
    @pytest.fixture(params=NAMES)
    def case(self, request, monkeypatch):
        name = request.param
        if name == "fp8-block":  # Transformers expands it, and leaves the activations as they are.
            monkeypatch.setattr(QuantScheme, "quantize_activations", lambda self, x, scale: x)
        cache = "fp8" if name == "compressed-fp8-static" else "auto"
        arguments = {"device": "cpu", "kv_cache_dtype": cache}
        return QuantizedCase(SAVED / name, *expected(name), arguments=arguments)


@needs_gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("name", sorted(set(NAMES) - ROUNDS_TO_FP4))
def test_logits_match_the_tools(name, device):
    check(SAVED / name, name, device)


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("gptq-4", "gptq_marlin"),
        ("awq", "AWQ_Marlin"),
        ("marlin", "marlin"),
        ("modelopt-nvfp4", "modelopt_fp4"),
    ],
)
def test_a_flag_may_name_the_method(name, flag):
    check(SAVED / name, name, quantization=flag)


def test_settings_in_a_file_of_their_own(tmp_path):
    edit_json(copy_saved("gptq-4", tmp_path) / "config.json", remove=["quantization_config"])
    (tmp_path / "quantize_config.json").write_bytes(
        b'\xef\xbb\xbf{"bits": 4,\r\n"group_size": 128}'
    )
    check(tmp_path, "gptq-4", quantization="gptq")


@pytest.mark.parametrize("name", ["modelopt-fp8", "modelopt-nvfp4-fp8"])
def test_modelopt_s_settings_only_in_its_own_file(name, tmp_path):
    edit_json(copy_saved(name, tmp_path) / "config.json", remove=["quantization_config"])
    check(tmp_path, name)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)], indirect=True)
@pytest.mark.parametrize("name", ["compressed-mxfp4", "modelopt-nvfp4"])
def test_kernels_keep_more_of_the_activations_than_fp4_would(name, device):
    prompt, logits = expected(f"{name}a16")  # The same weights.
    with engine(SAVED / name, device, dtype="float16") as llm:
        assert not [line for line in llm.llm_engine.info.kernels if ": reference" in line]
        assert error(logprobs(llm, prompt), logits) < 0.04


def test_gpt_oss_in_mxfp4(tmp_path):
    """Transformers expands the same blocks."""
    file = Path(copy_checkpoint(tmp_path, "gpt-oss"), "model.safetensors")
    tensors, generator = load_file(file), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if ".experts." in name and name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = experts, outputs, inputs // 32
        blocks = torch.randint(256, (*shape, 16), generator=generator)
        tensors[f"{name}_blocks"] = blocks.to(torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, shape, generator=generator).byte()
    save_file(tensors, file, {"format": "pt"})
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    expand = Mxfp4Config(dequantize=True)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=expand).float()
    (prompt,) = random_prompts(40)
    with engine(tmp_path) as llm, torch.no_grad():
        assert "QuantizedLinearOp: CpuQuantizedLinear" in llm.llm_engine.info.kernels
        assert error(logprobs(llm, prompt), theirs(torch.tensor([prompt])).logits[0]) < 0.005


def test_settings_under_the_older_key(tmp_path):
    file = copy_saved("compressed-w4a16", tmp_path) / "config.json"
    settings = json.loads(file.read_text())["quantization_config"]
    edit_json(file, remove=["quantization_config"], compression_config=settings)
    check(tmp_path, "compressed-w4a16")


def test_command_r_plus_with_biases_that_its_layers_lack(tmp_path):
    """Its heads' norms are matrices too, and its head is its embedding."""
    plain = checkpoint("command-r-plus")
    file = Path(copy_checkpoint(tmp_path, "command-r-plus"), "model.safetensors")
    tensors = load_file(file)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight, module = tensors.pop(name), name.removesuffix("weight")
        scales = weight.abs().amax(1) / 127
        values = (weight / scales[:, None] + 128).round().to(torch.uint8)
        zeros = torch.full((1, len(weight)), 127, dtype=torch.uint8)
        tensors[module + "qweight"] = values.view(torch.int32).T.contiguous()
        tensors[module + "qzeros"], tensors[module + "scales"] = (
            zeros.view(torch.int32),
            scales[None],
        )
        tensors[module + "bias"] = torch.zeros(len(weight))
    save_file(tensors, file)
    settings = {"quant_method": "gptq", "bits": 8, "group_size": -1}
    edit_json(tmp_path / "config.json", quantization_config=settings)
    (prompt,) = random_prompts(20)
    with engine(tmp_path) as llm:
        assert error(logprobs(llm, prompt), oracle(plain).logits(prompt)) < 0.04

    tensors[module + "bias"] += 1
    save_file(tensors, file)
    with pytest.raises(CheckpointError, match="bias that is not zero"):
        engine(tmp_path)


@pytest.mark.parametrize("name", ["compressed-fp8-static", "compressed-fp8-dynamic"])
def test_the_plain_fp8_format_holds_the_same_tensors(name, tmp_path):
    def respell(tensors):
        for key in list(tensors):
            if key.endswith(("k_scale", "v_scale")):
                tensors[key.replace("_scale", "_proj.output_scale")] = tensors.pop(key).squeeze()
            elif key.endswith("_scale"):
                tensors[key] = tensors[key].float().squeeze()

    settings = {"quant_method": "fp8", "activation_scheme": name.rpartition("-")[2]}
    edit_json(copy_saved(name, tmp_path, respell) / "config.json", quantization_config=settings)
    check(tmp_path, name)

    def as_transformers_spells_them(tensors):
        respell(tensors)
        for key in list(tensors):
            new = key.replace("input_scale", "activation_scale")
            tensors[new.replace("weight_scale", "weight_scale_inv")] = tensors.pop(key)

    settings |= {"fmt": "float8_e4m3fn", "weight_block_size": None}
    file = copy_saved(name, tmp_path, as_transformers_spells_them) / "config.json"
    edit_json(file, quantization_config=settings)
    check(tmp_path, name)
