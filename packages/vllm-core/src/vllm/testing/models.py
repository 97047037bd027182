"""A model gives its oracle's tokens and logprobs, however its requests are scheduled."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import pytest
import torch
from torch import Tensor

from vllm.layers.model import construct_model
from vllm.layers.recurrent import Recurrent
from vllm.library.llm import LLM
from vllm.platform import Platform
from vllm.plugins.kinds import PLATFORMS
from vllm.testing.case import ModelCase

_BLOCK = 16


class ModelSuite:
    """Set `config`, or override the fixture `case` to use a checkpoint or an oracle of your own."""

    config: ClassVar[Mapping[str, Any]]  # `model_type`, and what differs from a tiny decoder's.
    arguments: ClassVar[Mapping[str, Any]] = {}  # For every engine.

    @pytest.fixture(scope="class")
    @classmethod
    def case(cls, tmp_path_factory: pytest.TempPathFactory) -> ModelCase:
        # Or else Transformers' own code would stand in for a plugin that isn't installed.
        arguments = {"model_impl": "vllm", **cls.arguments}
        return ModelCase.tiny(tmp_path_factory.mktemp("model"), cls.config, arguments=arguments)

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, case: ModelCase) -> Iterator[LLM]:
        with case.start(block_size=_BLOCK) as llm:
            yield llm

    def test_alone(self, case: ModelCase, llm: LLM) -> None:
        llm.reset_prefix_cache()
        for prompt in case.prompts[0], case.prompts[-1]:
            case.check(llm, [prompt])

    def test_batched(self, case: ModelCase, llm: LLM) -> None:
        before = llm.llm_engine.stats().steps
        case.check(llm, case.prompts, prompt_logprobs=2)
        kinds = {_is_long(case, prompt) for prompt in case.prompts}  # Each reads prompts in turn.
        assert llm.llm_engine.stats().steps - before == case.new_tokens + len(kinds) - 1

    def test_on_prefix_hits(self, case: ModelCase, llm: LLM) -> None:
        llm.reset_prefix_cache()
        prompt = case.prompts[0]
        (first,) = case.check(llm, [prompt])
        branch = prompt[: 2 * _BLOCK] + case.prompts[1][:5]
        follow_up = [*prompt, *first.outputs[0].token_ids]
        outputs = case.check(llm, [prompt, branch, follow_up])
        whole_blocks = [(len(each) - 1) // _BLOCK * _BLOCK for each in (prompt, branch, follow_up)]
        model = construct_model(llm.llm_engine.vllm_config, torch.device("cpu"))
        if any(isinstance(layer, Recurrent) for layer in model.modules()):
            whole_blocks[1] = 0  # No state was kept from the middle of the prompt.
        if _is_long(case, prompt) != _is_long(case, branch):
            whole_blocks[1] = 0
        assert first.num_cached_tokens == 0
        assert [output.num_cached_tokens for output in outputs] == whole_blocks

    def test_replayed(self, case: ModelCase, llm: LLM, monkeypatch: pytest.MonkeyPatch) -> None:
        """A step that this platform can't record is run again on the batch that it was given.

        As in a CUDA graph, the tensors of that batch then hold new values and nothing else does.
        """
        kind = PLATFORMS.load(llm.llm_engine.vllm_config.device_config.platform)
        capture = kind.capture

        def record(platform: Platform, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
            return capture(platform, step) or step

        monkeypatch.setattr(kind, "capture", record)
        with case.start(max_cudagraph_capture_size=32, max_num_batched_tokens=30) as replaying:
            case.check(replaying, case.prompts[1:] or case.prompts)

    @pytest.mark.parametrize("overlap", [False, True])
    def test_chunked_and_under_preemption(self, case: ModelCase, overlap: bool) -> None:
        chunk, blocks = 19, -(-case.context // _BLOCK)
        arguments = {"max_num_batched_tokens": chunk, "async_scheduling": overlap}
        with case.start(block_size=_BLOCK, num_gpu_blocks_override=blocks, **arguments) as llm:
            engine = llm.llm_engine
            case.check(llm, case.prompts[:2], prompt_logprobs=1)
            assert engine.stats().steps >= len(case.prompts[0]) // chunk + case.new_tokens

            # Each starts in one block, which it outgrows, and together they start in all there are.
            before = engine.stats().preemptions
            case.check(llm, [case.prompts[0][i : i + _BLOCK - 1] for i in range(blocks)])
            # A model with no blocks has nothing to outgrow.
            assert engine.stats().preemptions > before or not engine.info.num_blocks


def _is_long(case: ModelCase, prompt: list[int]) -> bool:
    """Whether it is past the original length of a RoPE scaling that depends on the length."""
    return len(prompt) > (case.oracle.original_length or len(prompt))
