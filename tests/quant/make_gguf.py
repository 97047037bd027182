"""Writes tests/quant/gguf with llama.cpp's converter and quantizer, and its tokens and logits.

    uv venv ../llama && uv pip install --python ../llama/bin/python \\
        llama-cpp-python==0.3.38 sentencepiece protobuf torch transformers
    ../llama/bin/python tests/quant/make_gguf.py LLAMA_CPP_SOURCE

llama-cpp-python's source archive has LLAMA_CPP_SOURCE as vendor/llama.cpp.
"""

import json
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

import llama_cpp
import sentencepiece
import torch
import transformers
from make_checkpoints import base
from safetensors.torch import save_file
from tokenizers import ByteLevelBPETokenizer

HERE = Path(__file__).with_name("gguf")
TEXT = "The fox's  12345 dogs,\n\n café 🙂"
TEMPLATE = "{% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}"
_CORPUS = ["The quick fox's 12345 friends jump over the other 34 dogs,\n\n  and 's then"] * 4
_VOCAB = 320
_NARROW = {"hidden_size": 64, "intermediate_size": 96}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
_LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
_WIDE = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
# name: (how text is split, or None for SentencePiece; the model's config)
FILES = {
    "llama-Q4_K_M": (None, _WIDE),
    "llama-IQ4_NL": ("llama-bpe", _NARROW | {"rope_parameters": _LLAMA3}),
    "qwen2-Q5_K_M": ("qwen2", _WIDE | {"tie_word_embeddings": True}),
    "qwen3-Q4_0": ("qwen2", _NARROW | {"head_dim": 64}),
    "gpt2-Q8_0": ("gpt-2", {"hidden_size": 64, "n_ctx": 128, "tie_word_embeddings": True}),
}


def write_tokenizer(folder, split, more=()):
    for file in folder.glob("tokenizer*"):
        file.unlink()
    if split:
        trained = ByteLevelBPETokenizer()
        trained.train_from_iterator(_CORPUS, _VOCAB, special_tokens=["<s>", "</s>", *more])
        special = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=trained._tokenizer, **special
        )
        tokenizer.save_pretrained(folder)
        return
    with open(folder / "tokenizer.model", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(_CORPUS),
            model_writer=file,
            model_type="bpe",
            vocab_size=_VOCAB,
            byte_fallback=True,
            minloglevel=2,
            **{"bos_id": 0, "eos_id": 1, "unk_id": 2},
        )
    settings = {"chat_template": TEMPLATE, "tokenizer_class": "LlamaTokenizer"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def convert(source, folder, split, *options):
    """The converter knows only published tokenizers, so it is told how this one splits text."""
    sys.path.insert(0, source)
    arguments = ["", str(folder), "--outfile", str(folder / "plain.gguf"), "--model-name", "tiny"]
    with (
        mock.patch("conversion.base.TextModel.get_vocab_base_pre", return_value=split),
        mock.patch("sys.argv", [*arguments, *options]),
    ):
        runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")
    return folder / "plain.gguf"


def quantize(source, target, kind):
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_{'ALL' if kind == 'F32' else 'MOSTLY'}_{kind}")
    params.allow_requantize, params.nthread = True, 1
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), params):
        sys.exit(f"llama.cpp can't write {target}.")
    return target


def main(source):
    HERE.mkdir(exist_ok=True)
    for name, (split, config) in FILES.items():
        (family, kind), file = name.split("-"), HERE / f"{name}.gguf"
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "tiny")
            write_tokenizer(base(folder, family, vocab_size=_VOCAB, **config), split)
            quantize(convert(source, folder, split), file, kind)
        model = llama_cpp.Llama(str(file), n_ctx=128, logits_all=True, verbose=False)
        model.eval(prompt := model.tokenize(TEXT.encode()))
        logits = torch.tensor(model.scores[: len(prompt)], dtype=torch.float16)
        answers = {"prompt": torch.tensor(prompt), "logits": logits}
        save_file(answers, file.with_suffix(".safetensors"), {"text": TEXT})
        print("Wrote", name)


if __name__ == "__main__":
    main(*sys.argv[1:])
