"""Transformers' own code on this engine. `test_census.py` runs each of its model types."""

import copy
import sys

import pytest
import torch
import transformers

from support import census, quantized
from support.checkpoints import checkpoint, edit_json, edit_tensors, random_prompts
from support.engines import greedy, start
from support.oracle import Oracle
from support.ranks import in_threads
from vllm import SamplingParams
from vllm.api import Attention, Experts, Linear, Recurrent, SharedAttention
from vllm.exceptions import CheckpointError, PluginError, VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.plugins.kinds import MODELS
from vllm.sampling_params import BeamSearchParams
from vllm_models.fallback import TransformersModel

thorough = pytest.mark.thorough


def fallback(folder, **arguments):
    return census.engine(folder, model_impl="transformers", **arguments)


def layers(llm, kind):
    """By name, on the first rank."""
    return llm.apply_model(lambda x: {k: y for k, y in x.named_modules() if isinstance(y, kind)})[0]


def built(model_type, **settings):
    return TransformersModel(census.tiny(model_type, **settings)[0].config)


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "llama-longrope", "mixtral", "deepseek-v2"])
def test_it_can_be_asked_for(family):
    folder, settings = checkpoint(family), {"max_model_len": 256, "max_num_batched_tokens": 50}
    with start(folder, model_impl="transformers", **settings) as llm:
        assert llm.llm_engine.model_config.architecture == "fallback"
        params = greedy(4, logprobs=2, prompt_logprobs=1)
        outputs = llm.generate(random_prompts(140, 1, 30), params, use_tqdm=False)
    oracle = Oracle(folder, 256)
    for output in outputs:
        oracle.check(output)


def test_it_can_be_ruled_out():
    with pytest.raises(PluginError, match="'OlmoeForCausalLM' is not supported with model_impl"):
        start(checkpoint("olmoe"), model_impl="vllm")


@pytest.mark.parametrize(
    ("model_type", "op"),
    [
        ("qwen3_5_text", "DeltaScanOp"),
        ("olmo_hybrid", "DeltaScanOp"),  # Its beta reaches 2.
        ("bamba", "SSDOp"),
        ("falcon_mamba", "ScanOp"),
        ("kimi_linear", "KDAOp"),
        ("lfm2", "ConvolutionOp"),
    ],
)
def test_a_hybrid_batches_on_our_state_slots(model_type, op):
    model, folder = census.tiny(model_type)
    with fallback(folder) as llm:
        assert any(line.startswith(op) for line in llm.llm_engine.info.kernels)
        assert layers(llm, Recurrent)
        census.check(llm, model)
        (again,) = llm.generate(random_prompts(70, vocab_size=230), greedy(1), use_tqdm=False)
        assert again.num_cached_tokens


def test_a_hybrid_rolls_back_rejected_draft_tokens():
    model, folder = census.tiny("olmo_hybrid")
    speculation = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    with fallback(folder, speculative_config=speculation) as llm:
        (output,) = llm.generate([[*range(3, 230, 4)]], greedy(30, logprobs=1), use_tqdm=False)
    assert census.greatest_error(model, output) < 2e-3


@pytest.mark.parametrize(
    ("model_type", "settings", "option"),
    [
        ("gpt_oss", {}, "sinks"),
        ("mimo_v2_flash", {}, "sinks"),  # Unfused, with values narrower than keys.
        ("llama4_text", {"attn_temperature_tuning": False}, "chunked"),
        ("gemma4_text", {}, "shared_cache"),
    ],
)
def test_our_attention_takes_what_the_model_asks_for(model_type, settings, option):
    model, folder = census.tiny(model_type, **settings)
    with fallback(folder) as llm:
        assert any(getattr(layer, option) for layer in layers(llm, Attention).values())
        assert bool(layers(llm, SharedAttention)) == (option == "shared_cache")
        census.check(llm, model)


@pytest.mark.parametrize("model_type", ["gpt_oss", "nemotron_h", "qwen2_moe", "granitemoe"])
def test_usual_experts_become_ours(model_type):
    model, folder = census.tiny(model_type)
    with fallback(folder) as llm:
        assert layers(llm, Experts) and llm.apply_model(lambda x: x.capturable) == [True]
        census.check(llm, model)


def test_a_model_that_waits_for_the_device_is_not_captured():
    assert built("ergo").batches and not built("ergo").capturable  # Its experts stay its own.


def fused(model):
    """Whether its first layer's attention is, and its MLP."""
    layer = model.model.layers[0]
    return hasattr(layer.self_attn, "qkv_proj"), hasattr(layer.mlp, "gate_up_proj")


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3_text", "cohere", "seed_oss"])
def test_usual_blocks_are_fused(model_type):
    model, folder = census.tiny(model_type)
    with fallback(folder) as llm:
        assert llm.apply_model(fused) == [(True, True)]
        assert all(layer.rope for layer in layers(llm, Attention).values())
        census.check(llm, model)


def test_a_block_that_differs_only_on_large_values_or_late_positions_is_not_fused(monkeypatch):
    assert fused(built("olmo")) == (True, True)
    assert fused(built("olmo", clip_qkv=50.0)) == (False, True)
    assert fused(built("ministral3")) == (False, True)  # It scales queries from 16,384 on.

    def clamped(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(max=50))

    source = sys.modules[transformers.LlamaModel.__module__]
    monkeypatch.setattr(source.LlamaMLP, "forward", clamped)
    assert fused(built("llama")) == (True, False)


def test_a_block_that_a_stored_buffer_may_change_is_not_fused(monkeypatch):
    source = sys.modules[transformers.LlamaModel.__module__]
    build = source.LlamaMLP.__init__

    def with_gain(self, config):
        build(self, config)
        self.register_buffer("gain", torch.ones(()))

    monkeypatch.setattr(source.LlamaMLP, "__init__", with_gain)
    assert fused(built("llama")) == (True, False)


@pytest.mark.parametrize("model_type", ["hrm_text", "ergo", "param2moe", "exaone", "zamba"])
def test_tensors_load_as_transformers_renames_splits_and_ties_them(model_type):
    model, folder = census.tiny(model_type)
    with census.engine(folder) as llm:
        census.check(llm, model)
        llm.collective_rpc("reload_weights")
        census.check(llm, model)


def test_what_follows_a_wrappers_head_is_no_part_of_its_tower():
    model, folder = census.tiny("inkling2")  # It has a module that caps the logits.
    with census.engine(folder, language_model_only=True) as llm:
        census.check(llm, model, tolerance=1e-4)


def test_a_tensor_that_is_missing_from_a_conversion_is_named(tmp_path):
    census.tiny("olmo_hybrid")[0].save_pretrained(tmp_path)
    with edit_tensors(tmp_path) as tensors:
        del tensors["model.layers.0.linear_attn.k_conv1d.weight"]
    with pytest.raises(CheckpointError, match=r"layers\.0\.linear_attn\.conv1d\.weight"):
        fallback(tmp_path)


def test_a_type_that_runs_on_another_familys_code_loads_under_its_published_name(tmp_path):
    model, _ = census.tiny("exaone")
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", architectures=["ExaoneForCausalLM"])
    with census.engine(tmp_path) as llm:
        census.check(llm, model)


def test_a_plugin_for_such_a_type_still_comes_first(tmp_path, monkeypatch):
    census.tiny("exaone")[0].config.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", architectures=["ExaoneForCausalLM"])
    monkeypatch.setattr(MODELS, "_claims", dict(MODELS._claims))
    MODELS.register("ExaoneForCausalLM", MODELS.load("LlamaForCausalLM"))
    with census.engine(tmp_path, load_format="dummy") as llm:
        assert llm.model_config.architecture == "ExaoneForCausalLM"


@pytest.mark.parametrize("model_type", ["smollm3", "olmo_hybrid", "granite_swa", "bloom"])
def test_new_weights_replace_the_old(model_type):
    model, folder = census.tiny(model_type)
    model = copy.deepcopy(model)
    for tensor in model.parameters():
        tensor.data *= 1 + 0.2 * torch.randn_like(tensor)
    with census.engine(folder) as llm:
        llm.apply_model(lambda ours: ours.load_weights(model.state_dict()))
        llm.reset_prefix_cache()
        census.check(llm, model)


@pytest.mark.parametrize("model_type", ["olmo_hybrid", "bamba", "cohere2_moe", "inkling_text"])
def test_bfloat16_is_close(model_type):
    model, folder = census.tiny(model_type)
    with census.engine(folder, dtype="bfloat16") as llm:
        (output,) = llm.generate(random_prompts(9, vocab_size=230), greedy(3, logprobs=3))
    assert census.greatest_error(model, output) < 0.25


@pytest.mark.parametrize("model_type", ["smollm3", "hrm_text", "bloom"])
def test_its_matmuls_can_be_quantized(model_type):
    model, folder = census.tiny(model_type)
    with census.engine(folder, quantization="int8") as llm:
        assert any(line.startswith("QuantizedLinearOp") for line in llm.llm_engine.info.kernels)
        census.check(llm, model, tolerance=0.3)


@pytest.mark.parametrize("name", ["awq", "gptq-experts", "compressed-nvfp4"])
def test_a_quantized_checkpoint_matches_its_tool(name):
    prompt, logits = quantized.expected(name)
    with quantized.engine(quantized.SAVED / name, model_impl="transformers") as llm:
        assert quantized.error(quantized.logprobs(llm, prompt), logits) < 0.005


def test_an_adapter_reaches_fused_layers(tmp_path):
    import peft

    model, folder = census.tiny("smollm3")
    settings = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(model), settings)
    adapted.save_pretrained(tmp_path)
    with census.engine(folder, enable_lora=True) as llm:
        prompts, adapter = random_prompts(30, vocab_size=230), LoRARequest("a", 1, str(tmp_path))
        (output,) = llm.generate(prompts, greedy(3, logprobs=3), lora_request=adapter)
    assert census.greatest_error(adapted, output) < 2e-3 < census.greatest_error(model, output)


TENSOR, PIPELINE = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}


@pytest.mark.parametrize(
    ("model_type", "way", "sharded"),
    [
        ("smollm3", TENSOR | PIPELINE, "self_attn.qkv_proj"),
        ("afmoe", TENSOR, "mlp.gate_up_proj"),
        ("ministral3", TENSOR, "self_attn.k_proj"),  # By the model's own plan.
        ("olmo_hybrid", PIPELINE, None),
        ("minimax", TENSOR, "self_attn.q_proj"),  # One request at a time.
        pytest.param("hy_v4", TENSOR, "gate_up_proj", marks=thorough),
        pytest.param("gpt_oss", TENSOR, "self_attn.qkv_proj", marks=thorough),
        pytest.param("qwen3_5_text", TENSOR, "self_attn.q_proj", marks=thorough),
        pytest.param("youtu", TENSOR, "mlp.gate_up_proj", marks=thorough),
        pytest.param("gemma3_text", {"pipeline_parallel_size": 3}, None, marks=thorough),
        pytest.param("gpt2", PIPELINE, None, marks=thorough),
    ],
)
def test_ranks_share_it(model_type, way, sharded, monkeypatch):
    in_threads(monkeypatch)
    model, folder = census.tiny(model_type)

    def cut(ours):
        return [name for name, x in ours.named_modules() if isinstance(x, Linear) and x.rows]

    with fallback(folder, **way) as llm:
        census.check(llm, model)
        assert not sharded or any(name.endswith(sharded) for name in llm.apply_model(cut)[0])


class TestOneRequestAtATime:
    @pytest.mark.parametrize(
        ("model_type", "reason"),
        [
            ("bloom", "attention interface"),
            ("inkling_text", "takes position_bias"),
            ("minimax", "depends on others"),
            ("roberta", "its own forward pass"),  # Positions start at 2.
            ("llama4_text", "on its index"),  # But only from its `floor_scale` on.
            ("openai-gpt", "no usable cache"),
        ],
    )
    def test_it_is_right_and_the_log_says_why(self, model_type, reason, caplog):
        model, folder = census.tiny(model_type)
        with fallback(folder) as llm:
            census.check(llm, model)
        (line,) = [x for x in caplog.messages if "one request at a time" in x]
        assert reason in line

    def test_a_prompt_of_several_chunks(self):
        model, folder = census.tiny("bloom")
        prompts = random_prompts(700, vocab_size=230)
        with fallback(folder, max_model_len=800, max_num_batched_tokens=600) as llm:
            outputs = llm.generate(prompts, greedy(3, logprobs=2, prompt_logprobs=1))
            outputs += llm.generate(prompts, greedy(3, logprobs=2))
        assert all(census.greatest_error(model, output) < 2e-3 for output in outputs)

    def test_a_cache_that_tells_prompt_from_reply_gets_the_prompt_whole(self):
        """Its window slides over the reply alone. The last of the prompt's steps has one token."""
        (model, folder), (prompt,) = (
            census.tiny("unlimited_ocr"),
            random_prompts(41, vocab_size=230),
        )
        with fallback(folder) as llm:
            (output,) = llm.generate([prompt], greedy(30, logprobs=0))
        settings = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=30, **settings)
        total = torch.cat(expected.logits).log_softmax(-1).amax(-1).sum().item()
        assert output.outputs[0].cumulative_logprob == pytest.approx(total, abs=1e-3)

    @pytest.mark.parametrize("arguments", [{}, {"async_scheduling": True}])
    def test_samples_and_beams_take_turns(self, arguments):
        (model, folder), (prompt,) = census.tiny("mpt"), random_prompts(9, vocab_size=230)
        with fallback(folder, **arguments) as llm:
            params = SamplingParams(n=3, seed=1, max_tokens=5, logprobs=1, ignore_eos=True)
            (output,) = llm.generate([prompt], params)
            search = BeamSearchParams(beam_width=2, max_tokens=3, ignore_eos=True)
            (found,) = llm.beam_search([{"prompt_token_ids": prompt}], search)
        assert len({tuple(each.token_ids) for each in output.outputs}) == 3
        while output.outputs:
            assert census.greatest_error(model, output) < 2e-3
            output.outputs.pop(0)
        ids = torch.tensor([prompt])
        expected = model.generate(ids, num_beams=2, max_new_tokens=3, min_new_tokens=3)
        assert found.sequences[0].tokens == expected[0].tolist()

    def test_a_model_that_would_rescale_its_weights_once_takes_new_ones(self):
        model, folder = census.tiny("rwkv", rescale_every=2)
        with fallback(folder) as llm:
            census.check(llm, model)
            llm.collective_rpc("reload_weights")
            census.check(llm, model)

    def test_its_context_is_what_fits_in_memory(self):
        """A token has 1 KiB of keys and values, and 10 KiB of scores."""
        room = {"kv_cache_memory_bytes": 1024 * 11 * 2**10, "block_size": 16}
        with fallback(census.tiny("bloom")[1], max_model_len=None, **room) as llm:
            assert llm.llm_engine.info.max_model_len == 1024

    def test_it_stops_short_of_positions_that_were_never_learned(self):
        with pytest.raises(VLLMValidationError, match="learned only 510 positions"):
            fallback(census.tiny("roberta")[1], max_model_len=511)

    @pytest.mark.parametrize(
        "arguments",
        [
            PIPELINE,
            {"enable_lora": True},
            {"kv_cache_dtype": "fp8"},
            {"kv_offloading_size": 0.1},
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
        ],
        ids=lambda arguments: next(iter(arguments)),
    )
    def test_what_needs_batching_is_refused(self, arguments):
        with pytest.raises(VLLMValidationError, match=f"{next(iter(arguments))}.*one request at"):
            fallback(census.tiny("bloom")[1], **arguments)


@pytest.mark.parametrize("model_type", ["bert", "xlnet", "cpmant"])
def test_a_model_that_looks_ahead_is_refused(model_type, tmp_path):
    settings = {"is_decoder": False} if model_type == "bert" else {}
    census.tiny(model_type, **settings)[0].config.save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=f"'{model_type}' model can't run.*later tokens"):
        fallback(tmp_path, load_format="dummy")


def test_transformers_is_left_as_it_was():
    """The functions that we intercept still serve a model that the user runs."""
    model, folder = census.tiny("bamba")
    ids = torch.arange(3, 30)[None]
    before = model(ids).logits
    with fallback(folder):
        assert model(ids).logits.equal(before)
