"""A bad request names its field, and harms neither the engine nor a request in flight."""

import math
import tracemalloc

import pytest

from support.checkpoints import CONTEXT, EOS, VOCAB_SIZE, checkpoint, random_prompts
from support.engines import complete, drain, greedy, start
from vllm import SamplingParams
from vllm.exceptions import NotEnoughMemoryError, VLLMValidationError
from vllm.lora.request import LoRARequest

BAD_VALUES = {
    "n": [0, 10**9, 1.5, True, "2"],
    "best_of": [0, 10**9],
    "temperature": [-1, math.nan, math.inf, "hot", 10**400],
    "repetition_penalty": [0, math.nan, math.inf],
    "presence_penalty": [2.1, math.nan],
    "frequency_penalty": [-2.1],
    "top_p": [0, 1.1, math.nan],
    "top_k": [-2, 0.5, 2**64],
    "min_p": [-0.1, 1.1],
    "seed": [2**64, 2**63, -(2**63) - 1, 1.0, 10**5000],
    "max_tokens": [0, -1, 2**64],
    "min_tokens": [-1, 17],
    "logprobs": [21, VOCAB_SIZE + 1, -1, -2],
    "prompt_logprobs": [21, VOCAB_SIZE + 1, -1],
    "logprob_token_ids": [[VOCAB_SIZE], list(range(200))],
    "logit_bias": [{5: 1, VOCAB_SIZE: 1}, {-1: 1}, {"five": 1}, {5: math.nan}, [5]],
    "stop_token_ids": [[VOCAB_SIZE], [-1], 5, ["5"]],
    "allowed_token_ids": [[], [VOCAB_SIZE], [-1]],
    "stop": ["", [""], [1], 1, ["a"] * 257, "a" * 1025, "\ud800"],
    "bad_words": [[""], ["a"] * 1025],
    "truncate_prompt_tokens": [0, -2],
    "logits_processors": [[1], [lambda: 0], len],
    "ignore_eos": ["yes"],
    "use_beam_search": ["yes"],
    "thinking_token_budget": [5, -2],
    "truncation_side": ["middle"],
}


@pytest.fixture
def busy(llm, reference):
    """The engine, with a request in flight that must end as usual."""
    llm.llm_engine.add_request("bystander", "hello", greedy(5))
    llm.llm_engine.step()
    yield llm
    last = drain(llm.llm_engine)[-1]
    assert (last.request_id, len(last.outputs[0].token_ids)) == ("bystander", 5)
    reference.check(last)


@pytest.mark.parametrize("field", BAD_VALUES)
def test_a_bad_value(busy, field):
    for value in BAD_VALUES[field]:
        with pytest.raises(VLLMValidationError, match=field) as caught:
            busy.generate("a", SamplingParams(**{field: value}))
        assert isinstance(caught.value, ValueError) and caught.value.parameter == field
        changed = SamplingParams()
        setattr(changed, field, value)
        with pytest.raises(VLLMValidationError, match=field):
            busy.generate("a", changed)


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("n", {"n": 2, "temperature": 0}),
        ("best_of", {"n": 3, "best_of": 2}),
        ("stop", {"stop": "a", "detokenize": False}),
        ("allowed_token_ids", {"allowed_token_ids": [EOS], "min_tokens": 1}),
    ],
)
def test_values_that_clash(busy, field, values):
    with pytest.raises(VLLMValidationError, match=f"^{field} must"):
        busy.generate("a", SamplingParams(**values))


def test_one_bad_prompt_stops_the_call_before_any_runs(busy):
    steps = busy.llm_engine.stats().steps
    ids = [VOCAB_SIZE], [5, -1], [2**63], [1.0], [None], [], [[5]], [5] * (CONTEXT + 1)
    dicts = {}, {"prompt": 5}, {"prompt_token_ids": "ab"}, {"text": "a"}
    for prompt in *ids, *dicts, None, b"a", "\ud800", "a" * 10**7:
        with pytest.raises(VLLMValidationError, match=r"^Prompt 1 .*prompt"):
            busy.generate(["fine", prompt], greedy())
    assert busy.llm_engine.stats().steps == steps


@pytest.mark.parametrize(
    ("field", "arguments"),
    [
        ("sampling_params", {"sampling_params": [greedy()] * 2}),
        ("sampling_params", {"sampling_params": {"max_tokens": 1}}),
        ("priority", {"priority": "high"}),
        ("priority", {"priority": [1, 2]}),
        ("lora_request", {"lora_request": LoRARequest("a", 1, "folder")}),
        ("multi_modal_data", {"prompts": {"prompt": "a", "multi_modal_data": {"image": 1}}}),
        ("prompt_embeds", {"prompts": {"prompt_embeds": [[0.0]]}}),
        ("cache_salt", {"prompts": {"prompt": "a", "cache_salt": 1}}),
        ("tokenization_kwargs", {"tokenization_kwargs": {"padding": True}}),
        ("prompts", {"prompts": None}),
    ],
)
def test_a_bad_argument(busy, field, arguments):
    with pytest.raises(VLLMValidationError, match=field):
        busy.generate(**{"prompts": "a", **arguments})


def test_a_request_id_in_use_is_refused(busy):
    with pytest.raises(VLLMValidationError, match="request_id"):
        busy.llm_engine.add_request("bystander", "a", greedy())


def test_a_huge_n_takes_no_memory(llm):
    tracemalloc.start()
    with pytest.raises(VLLMValidationError, match="max_n_sequences"):
        llm.generate("a", SamplingParams(n=10**9, max_tokens=1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20


def test_limits_can_be_changed(monkeypatch):
    monkeypatch.setenv("VLLM_MAX_STOP_STRINGS", "1")
    with start(max_n_sequences=2, max_logprobs=21) as llm:
        llm.generate("a", SamplingParams(n=2, logprobs=21, stop="a", max_tokens=1), use_tqdm=False)
        for limit, values in ("max_n_sequences", {"n": 3}), ("max_stop_strings", {"stop": [*"ab"]}):
            with pytest.raises(VLLMValidationError, match=limit):
                llm.generate("a", SamplingParams(**values))


def test_an_empty_prompt_with_no_start_token():
    with start("distilbert/distilgpt2", load_format="dummy", hf_overrides={"n_layer": 1}) as llm:
        for prompts in "", [""], [[]], {"prompt_token_ids": []}, ["a", "", "b"]:
            with pytest.raises(VLLMValidationError, match="prompt is empty"):
                llm.generate(prompts)
        assert llm.generate([]) == []
        assert len(complete(llm, "a", greedy(1)).token_ids) == 1


@pytest.mark.parametrize("overlap", [False, True])
def test_the_contexts_edge(reference, overlap):
    short, full, long = random_prompts(63, 64, 65)
    with start(max_model_len=64, async_scheduling=overlap) as llm:
        for prompt, max_tokens in (short, 1), (short, None), (short, 1000), (full, 1):
            params = greedy(max_tokens, prompt_logprobs=1)
            (output,) = llm.generate([prompt], params, use_tqdm=False)
            assert len(output.outputs[0].token_ids) == 1
            assert output.outputs[0].finish_reason == "length"
            reference.check(output)
        for prompt, max_tokens in (full, 2), (full, None), (long, 1), (long, None):
            numbers = f"maximum context length is 64 tokens, and the prompt has {len(prompt)} "
            with pytest.raises(VLLMValidationError, match=numbers):
                complete(llm, prompt, greedy(max_tokens))
        for keep, kept in (10, 10), (-1, 60):
            (output,) = llm.generate([long], greedy(4, truncate_prompt_tokens=keep), use_tqdm=False)
            assert (output.prompt_token_ids, len(output.outputs[0].token_ids)) == (long[-kept:], 4)


@pytest.mark.parametrize("family", ["llama", "qwen2-windowed"])
def test_a_cache_smaller_than_the_context(caplog, family):
    small = {"model": checkpoint(family), "num_gpu_blocks_override": 4, "block_size": 16}
    with pytest.raises(NotEnoughMemoryError, match=r"max_model_len: 100 tokens need .* hold 64"):
        start(max_model_len=100, **small)
    with start(**small) as llm:
        assert llm.llm_engine.model_config.max_model_len == 64
        assert "Lowering max_model_len to 64" in caplog.text
        with pytest.raises(VLLMValidationError, match="maximum context length is 64"):
            llm.generate(random_prompts(100))
        outputs = llm.generate(random_prompts(50, 3, 20), greedy(None), use_tqdm=False)
        assert [len(output.outputs[0].token_ids) for output in outputs] == [14, 61, 44]


def test_no_room_for_a_cache_says_what_to_do():
    with pytest.raises(NotEnoughMemoryError, match="kv_cache_memory_bytes"):
        start(kv_cache_memory_bytes=100)
