"""The manual's examples, and tiny stand-ins for the models and files that they name."""

import re
import shlex
import tempfile
from functools import cache
from pathlib import Path

from support.adapters import adapter
from support.checkpoints import checkpoint, save_checkpoint
from support.engines import SMOL
from support.pooling import pooling_model
from support.quantized import SAVED

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
_FOLDER = tempfile.TemporaryDirectory()


@cache
def _roomy():
    """A Llama that holds the reference workloads, and shards among ranks."""
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 8, "max_position_embeddings": 16384}
    return save_checkpoint(_FOLDER.name, hidden_size=256, intermediate_size=256, **sizes)


_STAND_INS = {
    SMOL: _roomy,
    "HuggingFaceTB/SmolLM2-360M-Instruct": _roomy,
    "meta-llama/Meta-Llama-3-70B-Instruct": _roomy,
    "benchmarks/shapes/llama-3-8b": _roomy,
    "benchmarks/shapes/llama-3-70b": _roomy,
    "meta-llama/Llama-3.1-8B": checkpoint,
    "adapters/sql": lambda: adapter()[0].lora_path,
    "Qwen/Qwen3-8B": lambda: checkpoint("qwen3"),
    "Qwen/Qwen3-30B-A3B": lambda: ROOT / "benchmarks/shapes/qwen3-30b-a3b",
    "Qwen/Qwen2.5-7B-Instruct-AWQ": lambda: SAVED / "awq",
    "Qwen/Qwen2.5-7B-Instruct-1M": lambda: checkpoint("qwen2-dual-chunk"),
    "Qwen/Qwen2.5-VL-3B-Instruct": lambda: checkpoint("qwen2.5-vl"),
    "llava-hf/llava-1.5-7b-hf": lambda: checkpoint("llava"),
    "sentence-transformers/all-MiniLM-L6-v2": lambda: pooling_model()[0],
    "./smollm2-360m-q4_0.gguf": lambda: ROOT / "tests/quant/gguf/qwen3-Q4_0.gguf",
}


def shrunk(example, keep=()):
    def stand_in(match):
        return match[0] if match[0] in keep else str(_STAND_INS[match[0]]())

    return re.sub("|".join(map(re.escape, _STAND_INS)), stand_in, example)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text("utf-8"), re.DOTALL)


def command_lines():
    """Each distinct shell command, less its comment and any `uv run`."""
    text = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", "")
    lines = (x.strip().removeprefix("uv run ") for x in re.split(r"\n|&&", text))
    return sorted({shlex.join(shlex.split(line, comments=True)) for line in lines} - {""})
