"""Quantizes a real model with the real tools, on a CPU, for the table in docs/quantization.md.

    ../TOOL/bin/python tests/quant/quantize_model.py MODEL_FOLDER NAME OUT

make_checkpoints.py says how to install each tool. They calibrate in float32, since most CPUs are
far slower in 16 bits.
"""

import importlib
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import transformers

# Their docstrings are the calibration text. benchmarks/perplexity.py reads another.
MODULES = "argparse configparser doctest ftplib gettext heapq inspect io json optparse pickle "
MODULES += "random re statistics timeit turtle"
SAMPLES, LENGTH = 16, 256
GROUP = 64  # The usual 128 doesn't divide SmolLM2-360M's width.


def calibration(tokenizer):
    text = "\n".join(importlib.import_module(name).__doc__ for name in MODULES.split())
    ids = torch.tensor(tokenizer.encode(text, add_special_tokens=False, verbose=False))
    return ids.unfold(0, LENGTH, len(ids) // SAMPLES)[:SAMPLES]


def gptqmodel(source, out, samples, **settings):
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"
    from gptqmodel import GPTQModel, QuantizeConfig

    config = QuantizeConfig(device="cpu", offload_to_disk=False, group_size=GROUP, **settings)
    quantizer = GPTQModel.load(source, config, dtype=torch.float32)
    quantizer.quantize([{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in samples])
    quantizer.save(out)


def autoawq(source, out, samples):
    """Its searches are slow, so it gets half the samples, and doesn't look for clipping ranges."""
    from awq import AutoAWQForCausalLM

    quantizer = AutoAWQForCausalLM.from_pretrained(
        source, device_map="cpu", torch_dtype=torch.float32
    )
    # Its search backs weights up with `.cpu()` and then scales them in place. That call copies only
    # from a GPU, so on a CPU it would restore scaled weights, and save a ruined model.
    with mock.patch.object(torch.Tensor, "cpu", torch.Tensor.clone):
        quantizer.quantize(
            transformers.AutoTokenizer.from_pretrained(source),
            {"w_bit": 4, "q_group_size": GROUP, "zero_point": True, "version": "GEMM"},
            calib_data=samples[::2].tolist(),
            max_calib_seq_len=LENGTH,
            apply_clip=False,
        )
    quantizer.save_quantized(out)


def llmcompressor(source, out, samples, **settings):
    """It rounds to the nearest value. Only static scales for activations use the samples."""
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    rows = {"input_ids": samples.tolist(), "attention_mask": torch.ones_like(samples).tolist()}
    oneshot(
        model=transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32),
        recipe=QuantizationModifier(targets="Linear", ignore=["lm_head"], **settings),
        dataset=Dataset.from_dict(rows),
        num_calibration_samples=len(samples),
    ).save_pretrained(out, save_compressed=True)


_W4A16 = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": GROUP}}
RECIPES = {
    "gptq-8": partial(gptqmodel, bits=8),
    "gptq-4": partial(gptqmodel, bits=4),
    "gptq-3": partial(gptqmodel, bits=3, sym=False),
    "gptq-2": partial(gptqmodel, bits=2, sym=False),
    "awq": autoawq,
    "compressed-fp8": partial(llmcompressor, scheme="FP8_DYNAMIC"),
    "compressed-w8a8": partial(llmcompressor, scheme="W8A8"),
    "compressed-w4a16": partial(llmcompressor, config_groups={"all": _W4A16}),
}


def main(source, name, out):
    source, out = str(Path(source).resolve()), str(Path(out).resolve())
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # Some tools leave logs.
        RECIPES[name](source, out, calibration(tokenizer))
    tokenizer.save_pretrained(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
