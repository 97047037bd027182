"""The forms that a checkpoint comes in, sound and broken."""

import math
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import (
    checkpoint,
    copy_checkpoint,
    edit_json,
    random_prompts,
    save_checkpoint,
)
from support.engines import complete, greedy, start
from support.oracle import Oracle, oracle
from vllm.exceptions import CheckpointError, NotEnoughMemoryError, PluginError

K_PROJ = "model.layers.1.self_attn.k_proj.weight"


def run(model, length=30, **arguments):
    with start(model, **arguments) as llm:
        params = greedy(4, logprobs=2, prompt_logprobs=0)
        return llm.generate(random_prompts(length), params, use_tqdm=False)[0]


def edit_tensors(folder, edit):
    path = Path(folder, "model.safetensors")
    save_file(edit({name: x.clone() for name, x in load_file(path).items()}), path)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize("shards", [1, 3])
def test_each_file_format(tmp_path, family, pickled, shards):
    folder = save_checkpoint(tmp_path, family, pickled=pickled, shards=shards)
    assert len(list(tmp_path.glob("*.bin" if pickled else "*.safetensors"))) >= shards
    oracle(checkpoint(family)).check(run(folder))


@pytest.mark.parametrize(
    ("family", "edit"),
    [
        ("gpt2", lambda t: {name.removeprefix("transformer."): x for name, x in t.items()}),
        ("gpt2", lambda t: t | {"transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4)}),
        ("llama", lambda t: t | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}),
        ("qwen3", lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"].clone()}),
    ],
    ids=["no prefix", "stored mask", "stored frequencies", "tied head stored too"],
)
def test_the_habits_of_older_checkpoints(tmp_path, family, edit):
    edit_tensors(copy_checkpoint(tmp_path, family), edit)
    oracle(checkpoint(family)).check(run(tmp_path))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(tmp_path, dtype):
    edit_tensors(copy_checkpoint(tmp_path), lambda t: {k: x.to(dtype) for k, x in t.items()})
    reference = Oracle(tmp_path)
    reference.check(run(tmp_path))
    reference.check(run(tmp_path, dtype=dtype), tolerance=20 * torch.finfo(dtype).eps)


def test_dummy_weights_need_only_a_config_and_follow_the_seed(tmp_path):
    (tmp_path / "config.json").write_bytes(Path(checkpoint(), "config.json").read_bytes())
    first, again, other = (
        run(tmp_path, load_format="dummy", skip_tokenizer_init=True, seed=seed).outputs[0]
        for seed in (0, 0, 1)
    )
    assert math.isfinite(first.cumulative_logprob)
    assert first == again != other


@pytest.mark.parametrize("absent", ["model_type", "architectures"])
def test_either_the_model_type_or_the_architecture_is_enough(tmp_path, absent):
    copy_checkpoint(tmp_path)
    edit_json(tmp_path / "config.json", remove=[absent, "mlp_bias", "head_dim"])
    oracle(checkpoint()).check(run(tmp_path))


LINEAR = {"factor": 2.0}


@pytest.mark.parametrize(
    ("family", "values"),
    [
        ("llama", {"rope_theta": 5000.0}),
        ("llama", {"rope_theta": 5000, "rope_scaling": None}),
        ("llama-linear", {"rope_theta": 5000.0, "rope_scaling": {"type": "linear", **LINEAR}}),
        ("llama-linear", {"rope_theta": 5000.0, "rope_scaling": {"rope_type": "linear", **LINEAR}}),
        (
            "llama-linear",
            {
                "rope_theta": 5e3,
                "rope_scaling": {"type": "linear", "rope_type": "linear", **LINEAR},
            },
        ),
        ("llama-linear", {"rope_parameters": {"type": "linear", "rope_theta": 5000.0, **LINEAR}}),
    ],
)
def test_each_spelling_of_rope(tmp_path, family, values):
    copy_checkpoint(tmp_path, family)
    edit_json(tmp_path / "config.json", remove=["rope_parameters"])
    with pytest.raises(AssertionError):  # The default base would be noticed.
        oracle(checkpoint(family)).check(run(tmp_path, 210))
    edit_json(tmp_path / "config.json", **values)
    oracle(checkpoint(family)).check(run(tmp_path, 210))


@pytest.mark.parametrize("stored", ["rope_theta", "rope_parameters"])
@pytest.mark.parametrize(
    "arguments",
    [
        {"rope_scaling": {"type": "linear", **LINEAR}},
        {"hf_overrides": {"rope_scaling": {"rope_type": "linear", **LINEAR}}},
        {"hf_overrides": {"rope_parameters": {"rope_type": "linear", **LINEAR}}},
        {"hf_overrides": lambda c: c.rope_parameters.update(rope_type="linear", **LINEAR)},
    ],
)
def test_an_override_of_the_scaling_keeps_the_base(tmp_path, stored, arguments):
    copy_checkpoint(tmp_path)
    if stored == "rope_theta":
        edit_json(tmp_path / "config.json", remove=["rope_parameters"], rope_theta=5000.0)
    oracle(checkpoint("llama-linear")).check(run(tmp_path, 210, **arguments))


@pytest.mark.parametrize("overrides", [{}, {"override_generation_config": {"temperature": 0.5}}])
@pytest.mark.parametrize("source", ["auto", "vllm"])
def test_every_listed_end_of_sequence_id_stops(tmp_path, source, overrides):
    copy_checkpoint(tmp_path)
    edit_json(tmp_path / "generation_config.json", eos_token_id=[1, 77])
    with start(tmp_path, generation_config=source, **overrides) as llm:
        stopped = complete(llm, "a", greedy(logit_bias={77: 100}, ignore_eos=False))
        assert (stopped.token_ids, stopped.text, stopped.finish_reason) == ([77], "", "stop")
        assert complete(llm, "a", greedy(logit_bias={77: 100})).token_ids == [77] * 8


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"\n{text}\n\n".replace("\n", "\r\n").encode(),
    ],
    ids=["BOM", "UTF-16", "CRLF"],
)
def test_configs_as_editors_save_them(tmp_path, save):
    copy_checkpoint(tmp_path)
    for path in tmp_path / "config.json", tmp_path / "generation_config.json":
        path.write_bytes(save(path.read_text()))
    oracle(checkpoint()).check(run(tmp_path))


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize("damage", ["deleted", "cut short", "empty", "a pointer"])
def test_a_damaged_shard_is_named(tmp_path, pickled, damage):
    save_checkpoint(tmp_path, pickled=pickled, shards=3)
    shard = sorted(tmp_path.glob("*-0000*"))[1]
    if damage == "deleted":
        shard.unlink()
    elif damage == "a pointer":
        shard.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    else:
        os.truncate(shard, shard.stat().st_size // 2 if damage == "cut short" else 0)
    with pytest.raises(CheckpointError, match=shard.name):
        start(tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: {k: x for k, x in t.items() if k != K_PROJ}, f"lacks {K_PROJ}"),
        (lambda t: {k: x for k, x in t.items() if "lm_head" not in k}, "lacks lm_head.weight"),
        (lambda t: t | {"model.extra": torch.ones(1)}, "unexpected model.extra"),
        (lambda t: t | {K_PROJ: t[K_PROJ][1:]}, f"{K_PROJ} has the shape"),
        (lambda t: t | {K_PROJ.removeprefix("model."): t[K_PROJ] + 1}, f"{K_PROJ} twice"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, edit, message):
    edit_tensors(copy_checkpoint(tmp_path), edit)
    with pytest.raises(CheckpointError, match=message):
        start(tmp_path)


def test_a_pickle_runs_no_code(tmp_path):
    class Program:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save_checkpoint(tmp_path, pickled=True)
    torch.save({"x": Program()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match=r"pytorch_model\.bin"):
        start(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_models_own_code_runs_only_if_trusted(tmp_path):
    copy_checkpoint(tmp_path)
    (tmp_path / "own.py").write_text(
        f"import os, transformers\nos.makedirs({str(tmp_path / 'ran')!r}, exist_ok=True)\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
    )
    edit_json(tmp_path / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(CheckpointError, match="trust_remote_code"):
        start(tmp_path)
    assert not (tmp_path / "ran").exists()
    oracle(checkpoint()).check(run(tmp_path, trust_remote_code=True))
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ({"architectures": ["Nonesuch"]}, PluginError, "'Nonesuch'.*LlamaForCausalLM.*register"),
        ({"rope_parameters": {"rope_type": "wavy", "rope_theta": 1e4}}, CheckpointError, "wavy"),
        ({"rope_parameters": {"rope_type": "llama3"}}, CheckpointError, "factor"),
        ({"hidden_size": "wide"}, CheckpointError, "hidden_size"),
        ({"hidden_act": "wiggle"}, ValueError, "wiggle"),
        ({"hidden_act": ""}, CheckpointError, r"hidden_act\) is '', and must be one of .*silu"),
        ({"num_hidden_layers": 3}, CheckpointError, "lacks model.layers.2"),
        ({"num_key_value_heads": 3}, ValueError, "heads|shape"),
        ({"architectures": "LlamaForCausalLM"}, CheckpointError, "architectures"),
        ({"quantization_config": {"quant_method": "shrink"}}, PluginError, "shrink"),
        ({"quantization_config": "shrink"}, CheckpointError, "quantization_config"),
        ({"vocab_size": 10**11}, NotEnoughMemoryError, "weights take .* GiB"),
    ],
)
def test_a_config_that_cannot_work_says_why(tmp_path, values, error, message):
    edit_json(Path(copy_checkpoint(tmp_path), "config.json"), **values)
    with pytest.raises(error, match=message):
        start(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", "{", "config.json can't be read"),
        ("config.json", "[]", "JSON object"),
        ("generation_config.json", "{,}", "generation_config.json can't be read"),
        ("model.safetensors", None, "no model.safetensors"),
        ("tokenizer.json", None, "skip_tokenizer_init"),
        ("tokenizer.json", "{", "skip_tokenizer_init"),
        ("tokenizer_config.json", "{,}", "tokenizer_config.json"),
        ("tokenizer_config.json", '{"model_max_length": "512"}', "tokenizer .* failed to load"),
    ],
)
def test_a_missing_or_unreadable_file_says_what_to_do(tmp_path, name, content, message):
    path = Path(copy_checkpoint(tmp_path), name)
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(CheckpointError, match=message):
        start(tmp_path)


def test_a_wrong_name_says_what_to_do(tmp_path):
    for name, message in (
        (tmp_path / "absent", "no folder"),
        (Path(checkpoint(), "config.json"), "is a file"),
        ("not a/hub/name", "Check the spelling"),
    ):
        with pytest.raises(CheckpointError, match=message):
            start(name)
