"""A tiny model of each family that llama.cpp converted and quantized, against its answers.

The slow tests write the files anew, and wider, for the types whose blocks have 256 weights. They
need llama-cpp-python, and LLAMA_CPP_SOURCE, as `make_gguf_families.py` does.
"""

import os
import subprocess
import sys
import unicodedata
from pathlib import Path
from statistics import median

import pytest
from safetensors import safe_open
from safetensors.torch import load_file

from support.engines import complete, greedy
from support.quantized import engine, error, logprobs
from vllm import SamplingParams
from vllm.config.tokenizer import get_tokenizer

HERE = Path(__file__).parent
FILES = {file.stem: file for file in sorted(HERE.glob("gguf/families/*.gguf"))}


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch, request):
    if "cuda" not in request.node.name:  # There it also holds the kernels.
        monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))


def row_errors(found, logits):
    return [error(a[None].float(), b[None].float()) for a, b in zip(found, logits, strict=True)]


def check(file, limit, device="cpu", tie=0):
    answers = load_file(saved := file.with_suffix(".safetensors"))
    prompt, tokens = answers["prompt"].tolist(), answers["tokens"].tolist()
    with engine(file, device, skip_tokenizer_init=False) as llm, safe_open(saved, "pt") as opened:
        tokenizer, text = llm.get_tokenizer(), opened.metadata()["text"]
        assert tokenizer.encode(text) == prompt
        assert tokenizer.decode(prompt, skip_special_tokens=True) == text
        (chat,) = llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=1))
        assert chat.prompt == "[user]Hi"
        kernels = [line for line in llm.llm_engine.info.kernels if "QuantizedLinearOp" in line]
        assert kernels and not any("reference" in line for line in kernels)
        errors = row_errors(logprobs(llm, prompt), answers["logits"])
        if device != "cpu":  # In 16 bits, a few tokens may choose other experts.
            assert median(errors) < 0.1
            return
        assert max(errors) < limit
        ours = complete(llm, prompt, greedy(len(tokens))).token_ids
        if list(ours) != tokens:  # Only a near tie may go the other way.
            rows = logprobs(llm, prompt + tokens)[len(prompt) - 1 : -1]
            assert (rows.amax(1) - rows[range(len(tokens)), tokens]).max() < tie


@pytest.mark.thorough
@pytest.mark.parametrize("name", FILES)
def test_llama_cpps_tokens_and_logits(name, device):
    check(FILES[name], 0.005, device)


@pytest.fixture(scope="module")
def source():
    if not (folder := os.environ.get("LLAMA_CPP_SOURCE")):
        pytest.skip("needs LLAMA_CPP_SOURCE")
    return Path(folder)


@pytest.fixture(scope="module")
def wide(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    script = HERE / "make_gguf_families.py"
    subprocess.run([sys.executable, script, source, "--wide", "--out", folder], check=True)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_types_with_large_blocks(name, wide):
    check(wide / f"{name}.gguf", 0.02, tie=0.01)  # Their scales are multiplied out, to 16 bits.


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_bfloat16_loses_about_as_much_as_llama_cpps_own_rounding(name, wide):
    answers = load_file(wide / f"{name}.safetensors")
    with engine(wide / f"{name}.gguf", dtype="bfloat16") as llm:
        ours = row_errors(logprobs(llm, answers["prompt"].tolist()), answers["logits"])
    assert median(ours) < 0.02 + 1.5 * median(row_errors(answers["rounded"], answers["logits"]))


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_an_unquantized_file_is_the_transformers_model(name, wide):
    answers = load_file(wide / f"{name}.safetensors")
    with engine(wide / f"{name}.f32.gguf") as llm:
        assert error(logprobs(llm, answers["prompt"].tolist()), answers["transformers"]) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma-4", "gpt-2", "llama-bpe", "phi-3", "qwen2", "qwen35"])
def test_published_vocabularies(name, source, tmp_path):
    """llama.cpp keeps them, with no weights, beside texts and their ids."""
    from vllm_quant.gguf.header import Header
    from vllm_quant.gguf.tokenizer import tokenizer_files

    file = source / f"models/ggml-vocab-{name}.gguf"
    (tmp_path / "tokenizer.json").write_text(tokenizer_files(Header.read([file]))[0])
    tokenizer = get_tokenizer(tmp_path)
    texts = Path(f"{file}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = Path(f"{file}.out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(texts, lines, strict=False):
        if "qwen" in name and not unicodedata.is_normalized("NFC", text):
            continue  # Its own tokenizer normalizes, as ours does and llama.cpp doesn't.
        assert tokenizer.encode(text, add_special_tokens=False) == list(map(int, line.split()))
