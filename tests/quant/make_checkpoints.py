"""Writes tests/quant/checkpoints with the real quantizers, each checkpoint with its tool's logits.

The tools' needs conflict, so give each an environment of its own, outside the checkout:

    uv venv ../TOOL && uv pip install --python ../TOOL/bin/python PACKAGES
    ../TOOL/bin/python tests/quant/make_checkpoints.py TOOL [NAME ...]

    TOOL           PACKAGES
    gptqmodel      gptqmodel==7.7.* torchvision
    autoawq        autoawq==0.2.9
    autogptq       torch transformers, then --no-deps auto-gptq==0.7.1
    llmcompressor  llmcompressor==0.15.*
    modelopt       "nvidia-modelopt[hf]==0.49.*" "torch<2.15"
    finegrained    torch transformers accelerate
    aqlm           aqlm==1.1.7 "torch<2.15" transformers accelerate
"""

import copy
import importlib.util
import json
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file

HERE = Path(__file__).with_name("checkpoints")
VOCAB = 96
PROMPT = torch.randint(4, VOCAB, (1, 24), generator=torch.Generator().manual_seed(1))
SAMPLES = torch.randint(4, VOCAB, (16, 64), generator=torch.Generator().manual_seed(2))
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 128,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 64}


def base(folder, model_type="llama", dtype=torch.float16, **values):
    """Saves a random model, and a tokenizer for the tools that want one."""
    from tokenizers import Tokenizer, models

    config = transformers.AutoConfig.for_model(model_type, **SIZES | values)
    model = transformers.AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    for name, tensor in model.named_parameters():
        is_norm = tensor.ndim == 1 and name.endswith("weight")
        tensor.data.normal_(float(is_norm), 0.3 if is_norm else config.hidden_size**-0.5)
    model.to(dtype).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(token): token for token in range(VOCAB)}, "3"))
    special = {"bos_token": "0", "eos_token": "1", "pad_token": "2"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)
    tokenizer.save_pretrained(folder)
    return folder


def gptqmodel(source, out, model=None, **settings):
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(device="cpu", offload_to_disk=False, **settings)
    quantizer = GPTQModel.load(base(source, **model or {}), config)
    samples = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in SAMPLES]
    quantizer.quantize(samples)
    quantizer.save(out)
    backend = BACKEND.AWQ_TORCH if settings.get("method") == "awq" else BACKEND.GPTQ_TORCH
    return GPTQModel.load(out, backend=backend, device="cpu", dtype=torch.float16).model


def autoawq(source, out, model=None, **settings):
    from awq import AutoAWQForCausalLM
    from awq.modules.linear import gemm

    gemm.TRITON_AVAILABLE = False
    folder = base(source, **model or {})
    quantizer = AutoAWQForCausalLM.from_pretrained(folder, device_map="cpu")
    quantizer.quantize(
        transformers.AutoTokenizer.from_pretrained(folder),
        {"w_bit": 4, "zero_point": True, "version": "GEMM"} | settings,
        calib_data=SAMPLES.tolist(),
        max_calib_seq_len=64,
    )
    quantizer.save_quantized(out)
    return quantizer.model


def autogptq(source, out, group_size):
    """It needs a GPU to quantize or run, so we round, it packs, and the rounded model answers."""
    package = Path(importlib.util.find_spec("auto_gptq").origin).parent
    path = package / "nn_modules/qlinear/qlinear_marlin.py"
    spec = importlib.util.spec_from_file_location("marlin", path)
    spec.loader.exec_module(marlin := importlib.util.module_from_spec(spec))
    size = 256 if group_size == -1 else group_size

    def replace(name, linear):
        groups = linear.weight.float().view(linear.out_features, -1, size)
        scales = (groups.abs().amax(2, keepdim=True) / 7).half()
        linear.weight.data = ((groups / scales).round() * scales).flatten(1).half()
        with mock.patch("torch.cuda.get_device_capability", return_value=(8, 0)):
            packer = marlin.QuantLinear(4, size, 256, linear.out_features, False)
        packer.pack(linear, scales.flatten(1))
        return packer.state_dict()

    folder = base(source, hidden_size=256, num_attention_heads=4, num_key_value_heads=4)
    config = {"quant_method": "gptq", "bits": 4, "group_size": group_size, "sym": True}
    return rewrite(folder, out, replace, config | {"desc_act": False, "is_marlin_format": True})


def rewrite(folder, out, replace, config):
    """Saves the model with the tensors that `replace` gives for each linear layer but the head."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16)
    tensors = load_file(Path(folder, "model.safetensors"))
    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.Linear) and name != "lm_head":
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{kind}": each for kind, each in replace(name, module).items()}
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, Path(out, "model.safetensors"), {"format": "pt"})
    values = json.loads(Path(folder, "config.json").read_text()) | {"quantization_config": config}
    Path(out, "config.json").write_text(json.dumps(values))
    return model.float()


def llmcompressor(source, out, model=None, gptq=False, **settings):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier

    folder = base(source, dtype=torch.bfloat16, **model or {})
    load = transformers.AutoModelForCausalLM.from_pretrained
    settings = {"targets": "Linear", "ignore": ["lm_head", "re:.*mlp.gate$"]} | settings
    samples = {"input_ids": SAMPLES.tolist(), "attention_mask": torch.ones_like(SAMPLES).tolist()}
    quantized = oneshot(
        model=load(folder),
        recipe=(GPTQModifier if gptq else QuantizationModifier)(**settings),
        dataset=Dataset.from_dict(samples),
        num_calibration_samples=len(SAMPLES),
    )
    quantized.save_pretrained(out, save_compressed=True)
    # In float32, so that its activations round as ours do. It would expand FP4 to bfloat16.
    with mock.patch.object(unpack_fp4_from_uint8, "__defaults__", (torch.float32,)):
        if model == _MOE and "FP4" in settings.get("scheme", ""):  # Transformers can't read these.
            ModelCompressor.from_pretrained_model(quantized).decompress_model(quantized)
            return quantized.float()
        expanded = load(out, dtype=torch.float32)
        expanded(PROMPT)
    return expanded


def modelopt(source, out, recipe, model=None, fp8=()):
    """`fp8` has patterns for the modules that get FP8 in place of the recipe's format."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.nn import TensorQuantizer
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    config = copy.deepcopy(getattr(mtq, recipe))
    for pattern in fp8:
        config["quant_cfg"].append({"quantizer_name": pattern, "cfg": {"num_bits": (4, 3)}})
    load = transformers.AutoModelForCausalLM.from_pretrained
    quantized = load(base(source, dtype=torch.bfloat16, **model or {}))
    mtq.quantize(quantized, config, lambda model: model(SAMPLES))
    export_hf_checkpoint(quantized, export_dir=out)

    # Its own simulation of FP4 needs a GPU. Its routines that pack and unpack a tensor don't.
    def through_fp4(x, scale):
        packed, scales, _ = NVFP4QTensor.quantize(x, 16, weights_scaling_factor_2=scale)
        return packed.dequantize(scale=scales, double_scale=scale, block_sizes={-1: 16})

    def round_inputs(fp4, scale, module, inputs):
        if fp4:
            return through_fp4(inputs[0], scale)
        quantizer = TensorQuantizer(mtq.QuantizerAttributeConfig(num_bits=(4, 3)), amax=448 * scale)
        return quantizer(inputs[0])

    plain, stored = load(source, dtype=torch.float32), load_file(Path(out, "model.safetensors"))
    for name, module in plain.named_modules():
        if (scales := stored.get(f"{name}.weight_scale")) is None:
            continue
        weight, outer = stored[f"{name}.weight"], stored.get(f"{name}.weight_scale_2")
        if outer is None:
            module.weight.data = weight.float() * scales.reshape(-1, 1)
        else:
            packed = NVFP4QTensor(module.weight.shape, torch.float32, weight)
            sizes = {-1: 16}
            module.weight.data = packed.dequantize(
                scale=scales, double_scale=outer, block_sizes=sizes
            )
        if (scale := stored.get(f"{name}.input_scale")) is not None:
            module.register_forward_pre_hook(partial(round_inputs, outer is not None, scale))
    return plain


def finegrained(source, out):
    """The format of DeepSeek-V3 and Qwen3-FP8. Transformers packs it, and expands it again."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    quantizer = Fp8Quantize(mock.Mock(quantization_config=transformers.FineGrainedFP8Config()))

    def replace(name, linear):
        tensors = quantizer.convert({"x.weight": [linear.weight.data]})
        return {key.removeprefix("x."): each for key, each in tensors.items()}

    rewrite(base(source, num_key_value_heads=2), out, replace, config)
    dequantize = transformers.FineGrainedFP8Config(dequantize=True)
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(out, dtype=torch.float32, quantization_config=dequantize)


def aqlm(source, out, books, bits):
    """Its package only runs models, so its layers get random codes."""
    from aqlm import QuantizedLinear
    from aqlm.utils import _dequantize_weight, pack_int_data, unpack_int_data

    # A table of 2**16 entries takes 1 MB, so only one layer has it.
    kept = ("down_proj",) if bits == 16 else ("_proj",)
    plain = []

    def replace(name, linear):
        if not name.endswith(kept):
            plain.append(f"{name}.weight")
            return linear.state_dict()
        inputs, outputs = linear.in_features, linear.out_features
        layer = QuantizedLinear(inputs, outputs, 8, 1, books, bits, False, dtype=torch.float16)
        layer.codebooks.data = (torch.randn(layer.codebooks.shape) * 4).round().half() / 4
        layer.codes.data = pack_int_data(torch.randint(2**bits, layer.codes.shape), bits)
        layer.scales.data.uniform_(0.5, 1.5).mul_((inputs * books) ** -0.5)
        codes = unpack_int_data(layer.codes, bits)
        linear.weight.data = _dequantize_weight(
            codes, layer.codebooks.float(), layer.scales.float()
        )
        return layer.state_dict()

    config = {"quant_method": "aqlm", "in_group_size": 8, "out_group_size": 1}
    config |= {"num_codebooks": books, "nbits_per_codebook": bits}
    return rewrite(base(source), out, replace, config | {"linear_weights_not_to_quantize": plain})


def groups(**weights):
    return {"config_groups": {"all": {"targets": ["Linear"], "weights": weights}}}


_MOE = {"model_type": "qwen3_moe", **EXPERTS}
_FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
RECIPES = {
    "gptq-4": partial(gptqmodel, bits=4, group_size=128, desc_act=False, sym=True),
    "gptq-4-order": partial(
        gptqmodel, model={"model_type": "qwen2"}, bits=4, group_size=32, desc_act=True, sym=False
    ),
    "gptq-2": partial(gptqmodel, bits=2, group_size=16, sym=False),
    "gptq-3": partial(gptqmodel, bits=3, group_size=64, sym=False),
    "gptq-8-v2": partial(
        gptqmodel, bits=8, group_size=-1, sym=False, format="gptq_v2", act_group_aware=False
    ),
    "gptq-mixed": partial(
        gptqmodel,
        bits=4,
        group_size=64,
        lm_head=True,
        dynamic={r"-:.*o_proj": {}, r"+:.*v_proj": {"bits": 8, "group_size": 32}},
    ),
    "gptq-experts": partial(gptqmodel, model=_MOE, bits=4, group_size=32),
    "awq": partial(autoawq, q_group_size=64, model={"model_type": "qwen2"}),
    "marlin": partial(autogptq, group_size=128),
    "marlin-rows": partial(autogptq, group_size=-1),
    "compressed-fp8-static": partial(llmcompressor, scheme="FP8", kv_cache_scheme=_FP8_CACHE),
    "compressed-fp8-dynamic": partial(llmcompressor, scheme="FP8_DYNAMIC"),
    "compressed-fp8-block": partial(
        llmcompressor, model={"num_key_value_heads": 2}, scheme="FP8_BLOCK"
    ),
    "compressed-fp8-experts": partial(  # Transformers rounds no expert's activations.
        llmcompressor, model=_MOE, **groups(num_bits=8, type="float", strategy="channel")
    ),
    "compressed-w8a8": partial(llmcompressor, scheme="W8A8"),
    "compressed-w4a16": partial(llmcompressor, scheme="W4A16"),
    "compressed-w4a16-zeros": partial(
        llmcompressor, **groups(num_bits=4, strategy="group", group_size=32, symmetric=False)
    ),
    "compressed-nvfp4": partial(llmcompressor, scheme="NVFP4"),
    "compressed-nvfp4-experts": partial(llmcompressor, model=_MOE, scheme="NVFP4A16"),
    "compressed-mxfp4": partial(llmcompressor, scheme="MXFP4"),
    "compressed-mxfp4a16": partial(llmcompressor, scheme="MXFP4A16"),
    "modelopt-fp8": partial(modelopt, recipe="FP8_DEFAULT_CFG"),
    "modelopt-nvfp4": partial(modelopt, recipe="NVFP4_DEFAULT_CFG"),
    "modelopt-nvfp4a16": partial(modelopt, recipe="W4A16_NVFP4_CFG"),
    "modelopt-nvfp4-fp8": partial(
        modelopt,
        recipe="NVFP4_DEFAULT_CFG",
        fp8=["*_attn.?_proj.input_quantizer", "*_attn.?_proj.weight_quantizer"],
    ),
    "fp8-block": partial(finegrained),
    "aqlm-2x8": partial(aqlm, books=2, bits=8),
    "aqlm-1x16": partial(aqlm, books=1, bits=16),
}


def main(tool, *names):
    for name, recipe in RECIPES.items():
        if recipe.func.__name__ != tool or (names and name not in names):
            continue
        with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as out:
            os.chdir(source)  # Some tools leave logs.
            model = recipe(source, out)
            with torch.no_grad():
                logits = model.eval()(PROMPT).logits[0].float()
            (HERE / name).mkdir(parents=True, exist_ok=True)
            save_file({"prompt": PROMPT[0], "logits": logits}, HERE / name / "expected.safetensors")
            shutil.copy(Path(out, "model.safetensors"), HERE / name)
            if (own := Path(out, "hf_quant_config.json")).exists():
                shutil.copy(own, HERE / name)
            config = json.loads(Path(out, "config.json").read_text())
            config["quantization_config"].pop("meta", None)  # It holds paths and addresses.
            (HERE / name / "config.json").write_text(json.dumps(config, indent=1) + "\n")
            print("Wrote", name)


if __name__ == "__main__":
    main(*sys.argv[1:])
