"""A cache connector gives back the blocks that it was given, and no others."""

import time
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any, ClassVar

import pytest

from vllm.library.llm import LLM
from vllm.outputs import RequestOutput
from vllm.testing.case import ModelCase, greedy, random_prompts

_BLOCK = 16
_CONTEXT = 8 * _BLOCK
_SEEDS = count(1)


class ConnectorSuite:
    """Set `arguments`. The device's cache holds one sequence, so that every other is evicted."""

    arguments: ClassVar[Mapping[str, Any]]  # For its engine, such as `kv_transfer_config`.
    config: ClassVar[Mapping[str, Any]] = {}  # What differs from a tiny decoder's.
    tolerance: ClassVar[float] = 1e-3

    @pytest.fixture(scope="class")
    @classmethod
    def case(cls, tmp_path_factory: pytest.TempPathFactory) -> ModelCase:
        folder = tmp_path_factory.mktemp("model")
        return ModelCase.tiny(folder, cls.config, context=_CONTEXT)

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, case: ModelCase) -> Iterator[LLM]:
        arguments = {"max_model_len": _CONTEXT, "block_size": _BLOCK, "num_gpu_blocks_override": 8}
        arguments |= {"max_num_seqs": 3, "max_num_batched_tokens": 48, "async_scheduling": True}
        with case.start(**arguments | dict(cls.arguments)) as llm:
            yield llm
            settle(llm)
            assert llm.llm_engine.stats().cache_usage == 0

    def test_an_evicted_prompt_comes_back(self, case: ModelCase, llm: LLM) -> None:
        for length in 100, 96:
            (prompt,) = _prompts(length)
            (first,) = self._answer(case, llm, [prompt])
            evict(llm)
            before = llm.llm_engine.stats().external_hits
            (second,) = self._answer(case, llm, [prompt])
            assert (first.num_cached_tokens, second.num_cached_tokens) == (0, _hit(length))
            assert llm.llm_engine.stats().external_hits - before == _hit(length)
            assert _logprobs(second) == pytest.approx(_logprobs(first), abs=1e-3)

    def test_conversations_that_take_turns(self, case: ModelCase, llm: LLM) -> None:
        prompts = _prompts(35, 50, 64, 41, 70)
        for turn in range(3):
            outputs = self._answer(case, llm, prompts)
            assert not turn or all(each.num_cached_tokens for each in outputs)
            prompts = [[*x.prompt_token_ids, *x.outputs[0].token_ids, 5, 6] for x in outputs]
            settle(llm)

    def test_requests_that_wait_for_the_same_blocks(self, case: ModelCase, llm: LLM) -> None:
        (prompt,) = _prompts(70)
        self._answer(case, llm, [prompt])
        evict(llm)
        outputs = self._answer(case, llm, [prompt, prompt, [*prompt, 7]])
        assert [each.num_cached_tokens for each in outputs] == [_hit(70)] * 3

    def test_a_request_that_is_dropped_while_it_waits(self, case: ModelCase, llm: LLM) -> None:
        (prompt,) = _prompts(70)
        self._answer(case, llm, [prompt])
        evict(llm)
        llm.llm_engine.add_request("dropped", {"prompt_token_ids": prompt}, greedy())
        llm.llm_engine.step()
        llm.llm_engine.abort_request("dropped")
        settle(llm)
        assert llm.llm_engine.stats().cache_usage == 0
        assert self._answer(case, llm, [prompt])[0].num_cached_tokens == _hit(70)

    def test_another_salt_is_a_miss(self, case: ModelCase, llm: LLM) -> None:
        (prompt,) = _prompts(70)
        self._answer(case, llm, [prompt])
        evict(llm)
        salted: Any = {"prompt_token_ids": prompt, "cache_salt": "other"}
        assert llm.generate(salted, greedy(1), use_tqdm=False)[0].num_cached_tokens == 0

    def test_a_reset_reaches_it(self, case: ModelCase, llm: LLM) -> None:
        (prompt,) = _prompts(70)
        self._answer(case, llm, [prompt])
        assert llm.reset_prefix_cache()
        assert self._answer(case, llm, [prompt])[0].num_cached_tokens == 0

    def _answer(self, case: ModelCase, llm: LLM, prompts: list[list[int]]) -> list[RequestOutput]:
        outputs = llm.generate(prompts, greedy(12, logprobs=3), use_tqdm=False)
        for output in outputs:
            case.oracle.check(output, self.tolerance)
        return outputs


def settle(llm: LLM) -> None:
    """Step until no transfer is under way."""
    engine, deadline = llm.llm_engine._engine, time.monotonic() + 60
    while engine.has_work():
        assert time.monotonic() < deadline, "A transfer never ended."
        engine.step()


def evict(llm: LLM) -> None:
    """Push all else out of a small cache on the device."""
    for _ in range(3):
        settle(llm)
        llm.generate(_prompts(_CONTEXT - 4), greedy(4), use_tqdm=False)
    settle(llm)


def _prompts(*lengths: int) -> list[list[int]]:
    return random_prompts(*lengths, seed=next(_SEEDS))


def _hit(length: int) -> int:
    return (length - 1) // _BLOCK * _BLOCK


def _logprobs(output: RequestOutput) -> list[float]:
    return [next(iter(each.values())).logprob for each in output.outputs[0].logprobs or ()]
