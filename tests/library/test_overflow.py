"""Output that isn't finite ends its request with an error, and harms no other."""

import pytest
import torch

from support.checkpoints import (
    copy_checkpoint,
    edit_json,
    edit_tensors,
    random_prompts,
    save_checkpoint,
)
from support.engines import complete, greedy, start
from support.oracle import oracle
from support.servers import COMPLETIONS, Server
from support.speculation import speculation
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.exceptions import NumericalError
from vllm.sampling_params import BeamSearchParams

POISON = 3  # A token whose embedding is NaN. `random_prompts` never has it.
SOUND, OTHER = random_prompts(40, 9)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = copy_checkpoint(tmp_path_factory.mktemp("poisoned"))
    with edit_tensors(folder) as tensors:
        tensors["model.embed_tokens.weight"][POISON] = torch.nan
        tensors["lm_head.weight"][POISON] = 0
    return folder


SETTINGS = {
    "plain": {},
    "overlapped": {"async_scheduling": True, "attention_backend": "reference"},
    "speculative": {
        "async_scheduling": True,
        "speculative_config": speculation("ngram"),
    },
}


@pytest.fixture(scope="module", params=SETTINGS)
def llm(request, folder):
    with start(folder, **SETTINGS[request.param]) as llm:
        yield llm


def assert_failed(output):
    assert isinstance(output.error, NumericalError)
    assert output.outputs[0].finish_reason == "error"


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"temperature": 1, "top_p": 0.5, "top_k": 5},
        {"logprobs": 2, "repetition_penalty": 1.5},
        {"prompt_logprobs": 1},
        {"allowed_token_ids": [7, 8]},
        {"logits_processors": [lambda output, logits: logits]},
    ],
    ids=lambda values: "-".join(values) or "greedy",
)
def test_only_the_request_that_overflows_fails(llm, folder, values):
    params = [greedy(6, logprobs=1), greedy(6, **values), greedy(6, logprobs=1)]
    first, broken, last = llm.generate([SOUND, [*OTHER, POISON], OTHER], params, use_tqdm=False)
    assert_failed(broken)
    assert not broken.outputs[0].token_ids
    oracle(folder).check(first)
    oracle(folder).check(last)


def test_tokens_before_the_overflow_are_kept(llm):
    params = greedy(6, logit_bias={POISON: 100})
    (output,) = llm.generate([OTHER], params, use_tqdm=False)
    assert_failed(output)
    assert list(output.outputs[0].token_ids) == [POISON]


def test_a_shared_prefix_is_not_spoiled(llm, folder):
    (prefix,) = random_prompts(40, seed=1)
    prompts = [[*prefix, POISON], [*prefix, 9]]
    broken, beside = llm.generate(prompts, greedy(6, logprobs=1), use_tqdm=False)
    (later,) = llm.generate([[*prefix, 10]], greedy(6, logprobs=1), use_tqdm=False)
    assert_failed(broken)
    for output in beside, later:
        assert len(output.outputs[0].token_ids) == 6
        oracle(folder).check(output)


def test_beam_search_raises_and_the_engine_goes_on(llm):
    with pytest.raises(NumericalError, match="NaN or infinity"):
        llm.beam_search([{"prompt_token_ids": [9, POISON]}], BeamSearchParams(3, 4))
    assert complete(llm, OTHER, greedy(2)).finish_reason == "length"


def test_limits_that_leave_no_token_are_an_error(llm):
    params = SamplingParams(logits_processors=[lambda output, logits: logits - torch.inf])
    (output,) = llm.generate([OTHER], params, use_tqdm=False)
    assert "rule out each token" in str(output.error)


def test_an_embedding_that_overflows_fails_alone(folder):
    with start(folder, runner="pooling") as llm:
        (alone,) = llm.embed([OTHER], use_tqdm=False)
        broken, sound = llm.embed([[9, POISON], OTHER], use_tqdm=False)
    assert broken.outputs is None and isinstance(broken.error, NumericalError)
    assert sound.outputs.embedding == pytest.approx(alone.outputs.embedding, abs=1e-5)


@pytest.mark.thorough
def test_the_server_names_the_cause_and_goes_on(folder):
    with Server("--model", folder, "--dtype", "float32") as server:
        response = server.ready().post(COMPLETIONS, {"prompt": [9, POISON]})
        assert response.status_code == 500 and "NaN or infinity" in response.text
        assert server.complete(OTHER, max_tokens=2)["usage"]["completion_tokens"] == 2


def test_auto_picks_a_type_that_holds_gemma(tmp_path):
    folder = save_checkpoint(tmp_path, "gemma3")
    with edit_tensors(folder) as tensors:  # As in the real ones, the stream passes 65,504.
        tensors["model.layers.0.post_feedforward_layernorm.weight"][0] = 2.0**17
    edit_json(tmp_path / "config.json", dtype="float16")
    with start(folder, dtype="auto") as llm:
        oracle(folder).check(llm.generate([OTHER], greedy(logprobs=1), use_tqdm=False)[0], 0.2)
    with start(folder, dtype="float16") as llm:
        assert_failed(llm.generate([OTHER], greedy(), use_tqdm=False)[0])
    config = EngineArgs(folder, model_impl="transformers", device="cpu").create_model_config()
    assert config.dtype == torch.bfloat16
