"""Files that llama.cpp wrote, against its own tokens and logits, and the gguf package's values."""

import io
import random
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
from safetensors import safe_open

from support.engines import complete, scripted
from support.quantized import engine, error, logprobs
from vllm import SamplingParams
from vllm.api import CheckpointError
from vllm.config.tokenizer import get_tokenizer
from vllm_quant.gguf.blocks import PACKED

FILES = {file.stem: file for file in sorted(Path(__file__).with_name("gguf").glob("*.gguf"))}
SMALL, PIECES = FILES["qwen3-Q4_0"], FILES["llama-Q4_K_M"]


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch, request):
    if "cuda" not in request.node.name:  # There it also holds the kernels.
        monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))


def rewritten(path, without=(), source=SMALL, add=None, **values):
    """A copy of a file, with other values, without some values or tensors, and after `add`."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, values.pop("architecture", source.stem.partition("-")[0]))
    if add:
        add(writer)
    for key, field in reader.fields.items():
        if key not in without and not key.startswith(("GGUF.", "general.")):
            value = values.get(key.rpartition(".")[2], field.contents())
            writer.add_key_value(key, value, field.types[0], field.types[-1])
    for tensor in reader.tensors:
        if tensor.name not in without:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("name", FILES)
def test_one_file_gives_llama_cpps_tokens_and_logits(name, device):
    with safe_open(FILES[name].with_suffix(".safetensors"), "pt") as saved:
        text, prompt = saved.metadata()["text"], saved.get_tensor("prompt").tolist()
        logits = saved.get_tensor("logits").float()
    with engine(FILES[name], device, skip_tokenizer_init=False) as llm:
        tokenizer = llm.get_tokenizer()
        assert tokenizer.encode(text) == prompt
        assert tokenizer.decode(prompt, skip_special_tokens=True) == text
        # llama.cpp rounds activations to 8 bits.
        assert error(logprobs(llm, prompt), logits) < 0.05
        (chat,) = llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=1))
        assert chat.prompt == "[user]Hi"
        packed = any(line.startswith("QuantizedLinearOp") for line in llm.llm_engine.info.kernels)
    assert packed


@pytest.mark.parametrize("name", PACKED)
def test_packed_blocks_hold_the_librarys_values(name):
    kind, rng = PACKED[name], np.random.default_rng(0)
    blocks = rng.integers(256, size=(5, 3, kind.bytes), dtype=np.uint8)
    if name == "MXFP4":
        blocks[..., 0] = rng.integers(105, 130, blocks.shape[:2])
    else:
        count = 2 + 2 * kind.scheme.offsets
        halves = slice(-count, None) if kind.scheme.group == 16 else slice(count)
        scales = blocks[..., halves].view(np.float16)
        scales[:] = rng.integers(-1, 3, scales.shape) / 2  # No product of these is rounded.
    rows = blocks.reshape(5, -1)
    expected = gguf.dequantize(rows, gguf.GGMLQuantizationType[name])
    found = kind.scheme.dequantize(kind.convert(torch.from_numpy(rows)))
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("kept", [0, 3, 30, 3000, -1000, -40])
def test_a_file_cut_short_is_refused(kept, tmp_path):
    (file := tmp_path / "cut.gguf").write_bytes(SMALL.read_bytes()[:kept])
    with pytest.raises(CheckpointError, match=r"cut\.gguf.*cut short"):
        engine(file)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "bert"}, "'bert'. Supported in GGUF: .*llama"),
        ({"without": ["qwen3.block_count"]}, "lacks the value qwen3.block_count"),
        ({"without": ["blk.0.ffn_up.weight"]}, "up_proj"),
        ({"feed_forward_length": 128}, "mlp"),
        ({"head_count": 0}, "doesn't describe a qwen3 model"),
        ({"block_count": 2**31}, "isn't a whole model"),
        ({"architecture": "llama", "source": PIECES, "dimension_count": 8}, "only some of a head"),
        ({"add": lambda file: file.add_causal_attention(False)}, "both directions"),
        ({"add": lambda file: file.add_uint32("prism.hadamard.version", 1)}, "Hadamard"),
        ({"pre": "viking"}, "'viking'.*Name the original model with `tokenizer`"),
    ],
)
def test_what_cant_be_served_is_refused(changes, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        engine(rewritten(tmp_path / "odd.gguf", **changes), skip_tokenizer_init=False)


def test_ends_by_their_spelling_named_templates_and_sampling(tmp_path):
    template = "{{ tools[0].function.name }}: {{ messages[0].content }}"

    def add(writer):
        writer.add_string("tokenizer.chat_template.tool_use", template)
        writer.add_float32("general.sampling.temp", 0.6)

    tokens = gguf.GGUFReader(PIECES).fields["tokenizer.ggml.tokens"].contents()
    tokens[-4:] = "<|eot_id|>", "<|im_end|>", "<|file_sep|>", "<|header|>"
    *ends, other = range(len(tokens) - 4, len(tokens))
    file = rewritten(tmp_path / "ends.gguf", source=PIECES, add=add, tokens=tokens)
    with engine(file, skip_tokenizer_init=False) as llm:
        for end in ends:
            output = complete(llm, "The", scripted([other, end, other]))
            assert (output.token_ids, output.finish_reason) == ([other, end], "stop")
            assert output.text == "<|header|>"
        messages, params = [{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=1)
        tools = [{"type": "function", "function": {"name": "weather"}}]
        assert llm.chat(messages, params)[0].prompt == "[user]Hi"
        assert llm.chat(messages, params, tools=tools)[0].prompt == "weather: Hi"
        assert llm.get_default_sampling_params().temperature == 0.6


def test_sentencepiece_encodes_each_text_between_special_tokens(tmp_path):
    """As llama.cpp does, so each gets a space, even if it starts with one."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the other   fox's     friends,  then the        dogs"] * 4),
        model_writer=(proto := io.BytesIO()),
        model_type="bpe",
        vocab_size=310,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    reference, ids = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue()), range(310)
    file = rewritten(
        tmp_path / "pieces.gguf",
        source=PIECES,
        tokens=list(map(reference.id_to_piece, ids)),
        scores=list(map(reference.get_score, ids)),
        token_type=[2, 3, 3] + [6] * 256 + [1] * 51,
        bos_token_id=1,
        eos_token_id=2,
    )
    tokenizer, rng = get_tokenizer(file), random.Random(0)
    words = " ", "   ", "the", " other", "fox's", "\n", "é🙂"
    for _ in range(300):
        first, second = ("".join(rng.choices(words, k=rng.randrange(6))) for _ in range(2))
        expected = [1, *reference.encode(first), 2, *reference.encode(second)]
        assert tokenizer.encode(f"{first}</s>{second}") == expected


def test_a_replaced_file_is_read_again(tmp_path):
    for name in "qwen3-Q4_0", "gpt2-Q8_0":
        with engine(shutil.copyfile(FILES[name], tmp_path / "My Model.GGUF")) as llm:
            assert name.startswith(llm.model_config.hf_config.model_type)
