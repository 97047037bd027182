"""A model's files, in the other ways that real tools save them."""

import base64
import json
import math

import pytest
import sentencepiece
import tiktoken
import torch
import transformers
from safetensors.torch import load_file, save_file

from support.checkpoints import checkpoint, copy_checkpoint, edit_json, random_prompts
from support.engines import complete, greedy, start
from support.oracle import oracle
from vllm import EngineArgs
from vllm.exceptions import CheckpointError, VLLMValidationError

TEXT = "the quick fox's 12345 dogs,\n café 🙂"


def check(folder, **arguments):
    (prompt,) = random_prompts(9)
    with start(folder, **arguments) as llm:
        assert complete(llm, prompt, greedy(4)).token_ids == oracle(checkpoint()).greedy(prompt, 4)


@pytest.fixture
def weights(tmp_path):
    """The tensors of a model in `tmp_path`, which is left with none."""
    copy_checkpoint(tmp_path)
    tensors = {name: x.clone() for name, x in load_file(tmp_path / "model.safetensors").items()}
    (tmp_path / "model.safetensors").unlink()
    return tensors


@pytest.mark.parametrize("layout", ["one", "pickled", "shards", "indexed"])
def test_weights_under_another_name(layout, weights, tmp_path):
    stem = "gptq_model-4bit-128g"
    save_file({"other": torch.zeros(1)}, tmp_path / "adapter_model.safetensors")
    torch.save({}, tmp_path / "training_args.bin")
    if layout == "one":
        save_file(weights, tmp_path / f"{stem}.safetensors")
    elif layout == "pickled":
        torch.save(weights, tmp_path / f"{stem}.bin")
    else:
        places = {x: f"{stem}-0000{i % 2 + 1}-of-00002.safetensors" for i, x in enumerate(weights)}
        for file in set(places.values()):
            save_file({x: weights[x] for x in weights if places[x] == file}, tmp_path / file)
        if layout == "indexed":
            index = json.dumps({"weight_map": places})
            (tmp_path / f"{stem}.safetensors.index.json").write_text(index)
    check(tmp_path)


def test_the_config_chooses_among_checkpoints(weights, tmp_path):
    save_file(weights, tmp_path / "right.safetensors")
    save_file({name: -x for name, x in weights.items()}, tmp_path / "wrong.safetensors")
    with pytest.raises(CheckpointError, match=r"several.*right\.safetensors, wrong\.safetensors"):
        start(tmp_path)
    (tmp_path / "wrong.safetensors").rename(tmp_path / "model.safetensors")
    check(tmp_path, hf_overrides={"transformers_weights": "right.safetensors"})
    with pytest.raises(VLLMValidationError, match="a file in the model's folder"):
        start(tmp_path, hf_overrides={"transformers_weights": "../right.safetensors"})


def test_floats_that_json_lacks(tmp_path):
    transformers.Mamba2Config(architectures=["Mamba2ForCausalLM"]).save_pretrained(tmp_path)
    assert "__float__" in (tmp_path / "config.json").read_text()
    config = EngineArgs(tmp_path, max_model_len=64).create_model_config().hf_config
    assert list(config.time_step_limit) == [0, math.inf]


def test_a_config_for_each_version_of_transformers(tmp_path):
    file = tmp_path / "config.json"
    copy_checkpoint(tmp_path)
    (tmp_path / "config.5.0.0.json").write_text(file.read_text())
    edit_json(file, configuration_files=["config.5.0.0.json"], rms_norm_eps=0.5)
    expected = transformers.AutoConfig.from_pretrained(tmp_path).rms_norm_eps
    assert EngineArgs(tmp_path).create_model_config().hf_config.rms_norm_eps == expected != 0.5


@pytest.fixture
def vocabulary(tmp_path):
    """Where a model in `tmp_path` keeps its only tokenizer file."""
    copy_checkpoint(tmp_path)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    return tmp_path / "tokenizer.model"


def prompt_ids(folder):
    with start(folder) as llm:
        ids = llm.get_tokenizer().encode(TEXT, add_special_tokens=False)
        assert llm.get_tokenizer().decode(ids) == TEXT
        assert len(complete(llm, TEXT, greedy(2)).token_ids) == 2
        return ids


def test_only_a_sentencepiece_model(vocabulary):
    with vocabulary.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the quick fox's friends and the other dogs"] * 4),
            model_writer=file,
            model_type="bpe",
            vocab_size=300,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    settings = {"tokenizer_class": "LlamaTokenizer"}
    vocabulary.with_name("tokenizer_config.json").write_text(json.dumps(settings))
    expected = sentencepiece.SentencePieceProcessor(str(vocabulary)).encode(TEXT)
    assert prompt_ids(vocabulary.parent) == expected


def test_only_a_tiktoken_file_even_one_that_is_replaced(vocabulary):
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    vocabulary.with_name("tokenizer_config.json").write_text(json.dumps(settings))
    for merged in [b"th", b"the", b"og"], [b"qu", b"ck", b"fo"]:
        ranks = {token: i for i, token in enumerate([bytes([x]) for x in range(256)] + merged)}
        vocabulary.write_bytes(b"".join(base64.b64encode(x) + b" %d\n" % ranks[x] for x in ranks))
        reference = tiktoken.Encoding(
            "", pat_str=r"\s|\S+", mergeable_ranks=ranks, special_tokens={}
        )
        assert prompt_ids(vocabulary.parent) == reference.encode(TEXT)
