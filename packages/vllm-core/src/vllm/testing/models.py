"""A model gives its oracle's tokens and logprobs, however its requests are scheduled."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import pytest
import torch
from torch import Tensor

from vllm.layers.model import construct_model
from vllm.layers.recurrent import Recurrent
from vllm.library.llm import LLM
from vllm.platform import Platform
from vllm.plugins.kinds import EXECUTORS, PLATFORMS, QUANTIZATION_METHODS
from vllm.testing.adapters import random_adapter
from vllm.testing.case import ModelCase, greedy
from vllm.types.lora_request import LoRARequest

_BLOCK = 16


class ModelSuite:
    """Set `config`, or override the fixture `case` to use a checkpoint or an oracle of your own."""

    config: ClassVar[Mapping[str, Any]]  # `model_type`, and what differs from a tiny decoder's.
    arguments: ClassVar[Mapping[str, Any]] = {}  # For every engine.
    # A pattern for the linear layers that its adapters leave alone: by default the head, the
    # routers of experts, the projection that MLA absorbs, and an image encoder.
    lora_excluded: ClassVar[str] = (
        r"\b(lm_head|embed_out|gate|router|kv_b_proj)$|vision|visual|multi_modal|connector"
    )
    int8_tolerance: ClassVar[float] = 0.1  # On the median error of logprobs.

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
            # A state is kept from only a few places in the middle of a prompt.
            whole_blocks[1] = min(whole_blocks[1], outputs[1].num_cached_tokens or 0)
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

    def test_on_two_ranks(
        self, case: ModelCase, llm: LLM, caplog: pytest.LogCaptureFixture
    ) -> None:
        """Layers may stay whole, but not because they were declared wrongly."""
        if PLATFORMS.load(llm.llm_engine.vllm_config.device_config.platform).device_count() < 2:
            pytest.skip("This machine has one device.")
        if "mp" not in EXECUTORS:
            pytest.skip("The executor mp isn't installed.")
        with case.start(tensor_parallel_size=2) as sharded:
            assert "can't be sharded as it declares" not in caplog.text
            case.check(sharded, case.prompts)

    def test_with_lora(self, case: ModelCase, tmp_path: Path) -> None:
        """An adapter's request shares its steps with one for the base model."""
        if not hasattr(case.oracle, "model"):
            pytest.skip("The oracle has no `model` to merge an adapter into.")
        merged = random_adapter(case.oracle, tmp_path, self.lora_excluded)
        adapters = [LoRARequest("random", 1, str(tmp_path)), None]
        params = greedy(case.new_tokens, logprobs=3)
        with case.start(enable_lora=True) as llm:
            prompts = [case.prompts[0]] * 2
            adapted, base = llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)
        merged.check(adapted, case.tolerance)
        case.oracle.check(base, case.tolerance)
        with pytest.raises(AssertionError):  # Or else the adapter is too weak to show anything.
            case.oracle.check(adapted, case.tolerance)

    def test_quantized(self, case: ModelCase) -> None:
        """In int8. It takes the median, as rounding may send a token to another expert."""
        if "int8" not in QUANTIZATION_METHODS:
            pytest.skip("vllm-quant isn't installed.")
        prompt, params = case.prompts[0], greedy(case.new_tokens, logprobs=0, prompt_logprobs=0)
        with case.start(quantization="int8") as llm:
            (output,) = llm.generate([prompt], params, use_tqdm=False)
            assert any(line.startswith("QuantizedLinearOp") for line in llm.llm_engine.info.kernels)
        answer = output.outputs[0]
        expected = case.oracle.generated_logprobs(prompt, list(answer.token_ids))
        positions: list[Any] = [*(output.prompt_logprobs or ())[1:], *(answer.logprobs or ())]
        tokens = [*prompt[1:], *answer.token_ids]
        actual = torch.tensor(
            [x[token].logprob for x, token in zip(positions, tokens, strict=True)]
        )
        errors = (actual - expected[range(len(tokens)), tokens]).abs()
        assert errors[: len(prompt) - 1].median() < self.int8_tolerance
        assert errors[len(prompt) - 1 :].median() < self.int8_tolerance


def _is_long(case: ModelCase, prompt: list[int]) -> bool:
    """Whether it is past the original length of a RoPE scaling that depends on the length."""
    return len(prompt) > (case.oracle.original_length or len(prompt))
