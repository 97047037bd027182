"""Transformers' own code on this engine. `FAMILIES` has rows for which it is the default."""

import pytest
import transformers

from support.checkpoints import checkpoint, random_prompts
from support.engines import greedy, start
from support.oracle import Oracle
from vllm.exceptions import CheckpointError, PluginError
from vllm_models.fallback import TransformersModel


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
    ("model_type", "values", "message"),
    [
        ("bloom", {}, "attention interface"),
        ("bert", {}, "neither causal nor"),
        ("gpt_oss", {"num_local_experts": 4, "intermediate_size": 32}, "takes s_aux"),
        ("llama4_text", {"num_local_experts": 2}, "neither causal nor"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "depends on others"),
        ("roberta", {"is_decoder": True}, "its own forward pass"),  # Positions start at 2.
    ],
)
def test_a_model_that_would_give_wrong_answers_is_refused(tmp_path, model_type, values, message):
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=2, **values)
    config.save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=f"'{model_type}' model can't run.*{message}"):
        start(tmp_path, load_format="dummy", skip_tokenizer_init=True, model_impl="transformers")


@pytest.mark.parametrize(("model_type", "capturable"), [("qwen3", True), ("granitemoe", False)])
def test_only_a_model_that_never_waits_for_the_device_is_captured(model_type, capturable):
    sizes = {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 32}
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    assert TransformersModel(config).capturable == capturable
