"""What code that was written for upstream vLLM counts on."""

import argparse
import copy
import dataclasses
import importlib
import os
import pickle
import subprocess
import sys
import textwrap
from importlib import metadata

import pytest
import torch

import vllm
from support.checkpoints import CONTEXT, checkpoint
from support.engines import drain, greedy, start
from support.hub import private_hub
from vllm import LLM, EngineArgs, LLMEngine, SamplingParams
from vllm.compat import paths
from vllm.exceptions import PluginError, VLLMValidationError
from vllm.utils import FlexibleArgumentParser

TEARDOWN = "destroy_model_parallel destroy_distributed_environment"
PATHS = {
    "vllm": "LLM SamplingParams LLMEngine EngineArgs AsyncEngineArgs RequestOutput "
    "CompletionOutput ModelRegistry TextPrompt TokensPrompt PromptType __version__",
    "vllm.inputs": "TextPrompt TokensPrompt PromptType",
    "vllm.outputs": "RequestOutput CompletionOutput",
    "vllm.engine.arg_utils": "EngineArgs AsyncEngineArgs",
    "vllm.entrypoints.llm": "LLM",
    "vllm.engine.llm_engine": "LLMEngine",
    "vllm.sampling_params": "RequestOutputKind GuidedDecodingParams StructuredOutputsParams",
    "vllm.lora.request": "LoRARequest",
    "vllm.sequence": "Logprob",
    "vllm.logprobs": "Logprob",
    "vllm.transformers_utils.tokenizer": "get_tokenizer",
    "vllm.tokenizers": "get_tokenizer",
    "vllm.entrypoints.chat_utils": "resolve_hf_chat_template",
    "vllm.renderers.hf": "resolve_chat_template",
    "vllm.utils": "random_uuid FlexibleArgumentParser",
    "vllm.utils.argparse_utils": "FlexibleArgumentParser",
    "vllm.distributed": TEARDOWN,
    "vllm.distributed.parallel_state": TEARDOWN,
}


def test_each_import_path_gives_the_one_object_of_its_name():
    found = {}
    listed = [(module, names.split()) for module, names in PATHS.items()]
    for module, names in *listed, *paths.MODULES.items():
        for name in names:
            value = getattr(importlib.import_module(module), name)
            assert found.setdefault(name, value) is value
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("vllm.engine.nonesuch")
    assert metadata.version("vllm") == vllm.__version__


def test_importing_the_library_loads_nothing_heavy():
    heavy = {"torch", "transformers", "llguidance", "fastapi", "zmq"}
    code = f"from vllm import LLM, SamplingParams; import sys; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_start_leaves_pytorchs_compiler_alone():
    """It takes seconds to import, and most ops on a meta tensor would."""
    code = f"""
        import sys
        from transformers import AutoConfig, AutoTokenizer
        model = {checkpoint()!r}
        AutoConfig.from_pretrained(model), AutoTokenizer.from_pretrained(model)
        before = set(sys.modules)
        from vllm import LLM
        LLM(model, device="cpu").generate("a", use_tqdm=False)
        print({{"sympy", "torch._dynamo"}} & set(sys.modules) - before)
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    assert subprocess.check_output(command, text=True) == "set()\n"


def test_lm_evals_calls(reference):
    from vllm.renderers.hf import resolve_chat_template
    from vllm.tokenizers import get_tokenizer

    unset = ["revision", "tokenizer", "tokenizer_revision", "max_num_seqs", "quantization"]
    given = {"tokenizer_mode": "auto", "tensor_parallel_size": 1, "enable_lora": False}
    tokenizer = get_tokenizer(
        checkpoint(), tokenizer_mode="auto", revision=None, add_bos_token=True
    )
    with start(**dict.fromkeys(unset), **given, max_model_len=None, max_lora_rank=16) as llm:
        config = llm.llm_engine.model_config
        template = resolve_chat_template(
            tokenizer=tokenizer, chat_template=None, tools=None, model_config=config
        )
        assert (config.max_model_len, template) == (CONTEXT, tokenizer.chat_template)
        prompts = [vllm.TokensPrompt(prompt_token_ids=x) for x in tokenizer(["a dog"]).input_ids]
        params = SamplingParams(temperature=0, prompt_logprobs=1, max_tokens=1, detokenize=False)
        params = pickle.loads(pickle.dumps([params]))
        outputs = llm.generate(prompts, sampling_params=params, use_tqdm=False, lora_request=None)
    assert pickle.loads(pickle.dumps(outputs)) == copy.deepcopy(outputs) == outputs
    reference.check(outputs[0])
    assert EngineArgs(model=checkpoint()).create_model_config().max_model_len == CONTEXT


def test_langchains_parameters_are_all_annotated():
    offered = {"n": 1, "best_of": None, "max_tokens": 512, "top_k": -1, "top_p": 1.0, "stop": None}
    offered |= {"temperature": 1.0, "presence_penalty": 0, "frequency_penalty": 0}
    offered |= {"ignore_eos": False, "use_beam_search": False, "logprobs": None}
    assert offered.keys() <= SamplingParams.__annotations__.keys()
    assert SamplingParams(**offered) == SamplingParams(max_tokens=512, top_k=-1)


def test_none_means_the_default():
    unset = dict.fromkeys(SamplingParams.__annotations__)
    assert SamplingParams(**unset) == SamplingParams(max_tokens=None)
    assert (SamplingParams().stop, SamplingParams().stop_token_ids) == ([], [])
    assert SamplingParams.from_optional(top_p=None, logit_bias={"3": 500}).logit_bias == {3: 100}
    assert EngineArgs(**dict.fromkeys(vars(EngineArgs()))) == EngineArgs()


def test_a_clone_shares_no_list():
    params = SamplingParams(stop=["a"], stop_token_ids=[1], logit_bias={1: 1})
    clone = params.clone()
    clone.stop.append("b"), clone.stop_token_ids.append(2), clone.logit_bias.clear()
    assert params == SamplingParams(stop=["a"], stop_token_ids=[1], logit_bias={1: 1})


def test_the_engine_example_in_each_releases_spelling(reference):
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    args = parser.parse_args(["--model", checkpoint(), "--device", "cpu"])
    engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(args))
    engine.add_request("now", {"prompt_token_ids": [5, 6]}, params=greedy(2), priority=0)
    engine.add_request("old", None, greedy(2), [5, 6])
    engine.add_request("named", None, sampling_params=greedy(2), prompt_token_ids=[5, 6])
    finished = [output for output in drain(engine) if output.finished]
    assert [output.prompt_token_ids for output in finished] == [[5, 6]] * 3
    for output in finished:
        reference.check(output)


def test_an_llm_from_engine_args(reference):
    with LLM.from_engine_args(EngineArgs(checkpoint(), device="cpu", max_model_len=64)) as llm:
        assert llm.model_config.max_model_len == 64
        reference.check(llm.generate([[5, 6]], greedy(2), use_tqdm=False)[0])


def test_flags_have_upstreams_habits():
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    words = "--max_model_len=32K --max-num-batched-tokens 2k --no-enable_prefix_caching --tensor 1"
    words += " --hf-overrides.a.b 1 --hf_overrides.c_d=e -q awq -tp 1 -O3 --gpu-mem 0.5"
    assert EngineArgs.from_cli_args(parser.parse_args(words.split())) == EngineArgs(
        max_model_len=32768,
        max_num_batched_tokens=2000,
        enable_prefix_caching=False,
        hf_overrides={"a": {"b": 1}, "c_d": "e"},
        quantization="awq",
        optimization_level="3",
        gpu_memory_utilization=0.5,
    )
    assert EngineArgs.from_cli_args(parser.parse_args([])) == EngineArgs()


def test_arguments_with_no_meaning_give_one_warning(caplog):
    args = EngineArgs(checkpoint(), swap_space=4, use_v2_block_manager=True, dtype=torch.float16)
    config = LLM(**dataclasses.asdict(args) | {"device": "cpu"}, disable_log_requests=True)
    (warning,) = (each.message for each in caplog.records if each.levelname == "WARNING")
    assert "swap_space, use_v2_block_manager" in warning
    assert config.llm_engine.model_config.dtype == torch.float16


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("tensor_parallel_size", 3), ("max_lora_rank", 0), ("kv_cache_dtype", "fp4")],
        *[("task", "reward"), ("cpu_offload_gb", 1)],
        *[("dtype", "int8"), ("gpu_memory_utilization", 0), ("gpu_memory_utilization", 1.1)],
        *[("max_model_len", 0), ("max_model_len", "long"), ("max_model_len", CONTEXT + 1)],
        *[("block_size", 24), ("max_num_seqs", 0), ("seed", 2**64), ("enforce_eager", "no")],
        *[("scheduling_policy", "lifo"), ("hf_overrides", 3), ("generation_config", ".")],
        *[("served_model_name", 3), ("served_model_name", [3]), ("hf_token", 3)],
        ("override_generation_config", {"temperature": -1}),
        ("structured_outputs_config", {"backend": "nonesuch"}),
    ],
)
def test_a_bad_or_unbuilt_argument_is_refused_by_name(name, value):
    with pytest.raises(VLLMValidationError, match=name):
        start(**{name: value})


@pytest.mark.parametrize(
    "name",
    ["device", "load_format", "quantization", "attention_backend", "distributed_executor_backend"],
)
def test_an_unknown_plugin_is_named(name):
    with pytest.raises(PluginError, match=r"'nonesuch'.*Installed: "):
        start(**{name: "nonesuch"})


def test_served_model_name_labels_the_metrics():
    for given in "small", ["small", "default"]:
        assert (
            EngineArgs(checkpoint(), served_model_name=given)
            .create_model_config()
            .served_model_name
            == "small"
        )
    with start(served_model_name="small") as llm:
        assert {metric.labels["model_name"] for metric in llm.get_metrics()} == {"small"}


@pytest.mark.slow
def test_hf_token_opens_a_private_model_and_is_never_shown(tmp_path):
    program = f"""
        from vllm import LLM, EngineArgs
        given = dict(device="cpu", download_dir={str(tmp_path)!r})
        try:
            LLM("owner/private", hf_token="wrong", **given)
        except ValueError as error:
            print(error)
        llm = LLM("owner/private", hf_token=" sesame\\n", **given)
        print(llm.llm_engine.vllm_config, llm.model_config.files, EngineArgs(hf_token="sesame"))
    """
    with private_hub(checkpoint(), "sesame") as url:
        hub = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        command = [sys.executable, "-c", textwrap.dedent(program)]
        shown = subprocess.check_output(command, env=os.environ | hub, text=True)
    assert "a private model needs" in shown and "ModelConfig(" in shown and "sesame" not in shown


def test_a_bad_hf_token_is_not_repeated():
    with pytest.raises(VLLMValidationError, match="hf_token") as caught:
        EngineArgs(hf_token="open sesame")
    assert "sesame" not in str(caught.value)


def test_the_context_length(monkeypatch):
    def length(family="llama", **arguments):
        return EngineArgs(checkpoint(family), **arguments).create_model_config().max_model_len

    assert length() == length(max_model_len=-1) == length(max_model_len="auto") == CONTEXT
    assert length("llama-linear") == 2 * CONTEXT
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    assert length(max_model_len="1k") == 1000


def test_upstreams_variables_and_platform(monkeypatch):
    from vllm import envs
    from vllm.platforms import current_platform

    assert not envs.VLLM_BATCH_INVARIANT and not hasattr(envs, "VLLM_NONESUCH")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert envs.VLLM_BATCH_INVARIANT is True
    assert current_platform.is_cpu() != torch.cuda.is_available() and not current_platform.is_tpu()


def test_an_internal_that_is_only_a_name_refuses_a_call():
    from vllm.entrypoints.cli.serve import run_headless

    with pytest.raises(NotImplementedError, match="run_headless"):
        run_headless(None)
