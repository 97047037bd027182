"""A model that reads images gives the prompts and the results that Transformers does."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pytest
import torch
from torch import Tensor

from vllm.layers.multimodal import load_processors
from vllm.library.llm import LLM
from vllm.outputs import RequestOutput
from vllm.plugins.kinds import EXECUTORS, PLATFORMS
from vllm.testing.adapters import random_adapter
from vllm.testing.case import greedy, random_model, save_tokenizer, start
from vllm.testing.models import ModelSuite
from vllm.testing.oracle import Oracle
from vllm.types.lora_request import LoRARequest

_BLOCK = 16
_TOKEN_TYPES = "token_type_ids", "mm_token_type_ids"
_FILLER = "so much depends on what is seen, and on what was said before it. "


def random_image(width: int, height: int, seed: int = 0) -> Any:
    """A PIL image of blotches, which survive resizing."""
    from PIL import Image

    coarse = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


class ImageOracle(Oracle):
    """`processor` is a Transformers processor. By default it is the checkpoint's."""

    def __init__(self, model: Any, processor: Any = None, **arguments: Any) -> None:
        from transformers import AutoProcessor

        super().__init__(model, **arguments)
        self.processor = processor or AutoProcessor.from_pretrained(model)
        self.shown: dict[str, Any] = {}

    def show(self, text: str, images: Sequence[Any] = (), **options: Any) -> list[int]:
        """The prompt's ids. Until the next call, `check` takes an output to be of this prompt."""
        given = {"images": [list(images)]} if images else {}
        shown = self.processor(text=[text], return_tensors="pt", **given, **options)
        self.shown = {k: x.to(self.model.device) for k, x in shown.items() if isinstance(x, Tensor)}
        self.shown.pop("attention_mask", None)
        return self.shown.pop("input_ids")[0].tolist()

    def inputs(self, batch: Tensor) -> dict[str, Tensor]:
        def padded(types: Tensor) -> Tensor:
            return torch.nn.functional.pad(types, (0, batch.shape[1] - types.shape[1]))

        self.model.base_model.rope_deltas = None  # It would carry them over from the call before.
        return {k: padded(x) if k in _TOKEN_TYPES else x for k, x in self.shown.items()}

    def logits(self, ids: Sequence[int]) -> Tensor:
        with torch.backends.cudnn.flags(enabled=False):  # Its float32 has only 10 bits.
            return super().logits(ids)


class ImagePrompt(NamedTuple):
    text: str  # With {} for each image.
    images: Sequence[Any] = ()


def _prompts() -> list[ImagePrompt]:
    """Images that must shrink and grow, repeated, side by side, first, late, and none."""
    twice = random_image(40, 56)
    return [
        ImagePrompt(
            "look\n{}\n{}{} here", [random_image(300, 170, 1), twice, random_image(9, 5, 2)]
        ),
        ImagePrompt("{}what", [random_image(48, 48, 3)]),
        ImagePrompt(_FILLER),
        ImagePrompt(_FILLER + "{} and {}?", [twice, random_image(8, 120, 4)]),
    ]


@dataclass
class VisionCase:
    model: str  # A folder or a hub name.
    oracle: ImageOracle
    placeholder: str  # What stands for an image in a prompt.
    prompts: list[ImagePrompt] = field(default_factory=_prompts)
    new_tokens: int = 6
    context: int = 384
    tolerance: float = 1e-3  # On logprobs.
    arguments: Mapping[str, Any] = field(default_factory=dict)  # For every engine.

    def start(self, **arguments: Any) -> LLM:
        return start(self.model, **{"max_model_len": self.context, **self.arguments, **arguments})

    def request(self, prompt: ImagePrompt) -> Any:
        """As `LLM.generate` takes it."""
        text = prompt.text.replace("{}", self.placeholder)
        data = {"image": list(prompt.images)} if prompt.images else None
        return {"prompt": text, "multi_modal_data": data}

    def check(
        self, llm: LLM, prompts: Sequence[ImagePrompt], **options: Any
    ) -> list[RequestOutput]:
        """Generate greedily, with `options` for the processor, and hold that to the oracle."""
        requests = [self.request(each) | {"mm_processor_kwargs": options} for each in prompts]
        outputs = llm.generate(requests, greedy(self.new_tokens, logprobs=3), use_tqdm=False)
        for prompt, request, output in zip(prompts, requests, outputs, strict=True):
            expected = self.oracle.show(request["prompt"], prompt.images, **options)
            assert output.prompt_token_ids == expected
            self.oracle.check(output, self.tolerance)
        return outputs


class VisionSuite:
    """Set `config`, `tokens` and `make_processor`, or override the fixture `case`."""

    config: ClassVar[Mapping[str, Any]]  # All of a tiny model's. Its vocabulary must hold `tokens`.
    tokens: ClassVar[Sequence[str]] = ("<image>",)  # Special tokens, whose ids start at 258.
    placeholder: ClassVar[str] = "<image>"
    arguments: ClassVar[Mapping[str, Any]] = {}  # For every engine.
    lora_excluded: ClassVar[str] = ModelSuite.lora_excluded

    @classmethod
    def make_processor(cls, tokenizer: Any) -> Any:
        """The Transformers processor of the tiny model."""
        raise NotImplementedError

    @pytest.fixture(scope="class")
    @classmethod
    def case(cls, tmp_path_factory: pytest.TempPathFactory) -> VisionCase:
        folder, model = str(tmp_path_factory.mktemp("model")), random_model(cls.config)
        # So that it never writes an image's token.
        model.get_output_embeddings().weight.data[model.config.image_token_id] = 0
        model.save_pretrained(folder)
        processor = cls.make_processor(save_tokenizer(folder, cls.tokens))
        processor.save_pretrained(folder)
        # Or else Transformers' own code would stand in for a plugin that isn't installed.
        arguments = {"model_impl": "vllm", **cls.arguments}
        oracle = ImageOracle(folder, processor)
        return VisionCase(folder, oracle, cls.placeholder, arguments=arguments)

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, case: VisionCase) -> Iterator[LLM]:
        with case.start(block_size=_BLOCK) as llm:
            yield llm

    def test_batched(self, case: VisionCase, llm: LLM) -> None:
        llm.reset_prefix_cache()
        case.check(llm, case.prompts)

    def test_on_prefix_hits(self, case: VisionCase, llm: LLM) -> None:
        """Another image of the same size has the same tokens, but its hit ends at its start."""
        llm.reset_prefix_cache()
        text = _FILLER + "{}" + _FILLER
        prompts = [ImagePrompt(text, [random_image(64, 40, seed)]) for seed in (0, 1)]
        case.check(llm, prompts[:1])
        same, other = (each.num_cached_tokens or 0 for each in case.check(llm, prompts))
        assert same > other

    def test_a_prompt_that_transformers_expanded(self, case: VisionCase, llm: LLM) -> None:
        request = case.request(case.prompts[0])
        ids = case.oracle.show(request.pop("prompt"), case.prompts[0].images)
        request["prompt_token_ids"] = ids
        (output,) = llm.generate(request, greedy(2, logprobs=1), use_tqdm=False)
        assert output.prompt_token_ids == ids
        case.oracle.check(output, case.tolerance)

    def test_chunked(self, case: VisionCase, llm: LLM) -> None:
        """Steps are smaller than an image, unless an image must be in one step."""
        atomic = [each for each in load_processors(llm.llm_engine.vllm_config) if each.atomic]
        chunk = max([19, *(each.largest_piece(case.context).tokens + 3 for each in atomic)])
        with case.start(max_num_batched_tokens=chunk, async_scheduling=True) as chunking:
            case.check(chunking, case.prompts)

    def test_under_preemption(self, case: VisionCase) -> None:
        """The cache holds two prompts, which then outgrow it."""
        prompts = [ImagePrompt("{}", [random_image(20, 20, seed)]) for seed in (0, 1)]
        length = len(case.oracle.show(case.placeholder, prompts[0].images))
        blocks = 2 * -(-length // _BLOCK) + 1
        settings = {"num_gpu_blocks_override": blocks, "max_model_len": blocks * _BLOCK}
        with case.start(block_size=_BLOCK, **settings) as small:
            replace(case, new_tokens=2 * _BLOCK).check(small, prompts)
            config = small.model_config.hf_config.get_text_config()
            # A window may free blocks as fast as they fill.
            assert small.llm_engine.stats().preemptions or getattr(config, "sliding_window", None)

    def test_with_the_language_model_only(self, case: VisionCase) -> None:
        with case.start(language_model_only=True) as llm:
            case.check(llm, [ImagePrompt(_FILLER)])
            with pytest.raises(ValueError, match="limit_mm_per_prompt"):
                llm.generate(case.request(case.prompts[0]), use_tqdm=False)

    def test_on_two_ranks(
        self, case: VisionCase, llm: LLM, caplog: pytest.LogCaptureFixture
    ) -> None:
        if PLATFORMS.load(llm.llm_engine.vllm_config.device_config.platform).device_count() < 2:
            pytest.skip("This machine has one device.")
        if "mp" not in EXECUTORS:
            pytest.skip("The executor mp isn't installed.")
        with case.start(tensor_parallel_size=2) as sharded:
            assert "can't be sharded as it declares" not in caplog.text
            case.check(sharded, case.prompts)

    def test_with_lora(self, case: VisionCase, tmp_path: Path) -> None:
        """An adapter's request shares its steps, and its images, with one for the base model."""
        prompt = case.prompts[0]
        request = case.request(prompt)
        case.oracle.show(request["prompt"], prompt.images)
        merged = random_adapter(case.oracle, tmp_path, self.lora_excluded)
        adapters = [LoRARequest("random", 1, str(tmp_path)), None]
        params = greedy(case.new_tokens, logprobs=3)
        with case.start(enable_lora=True) as llm:
            adapted, base = llm.generate([request] * 2, params, lora_request=adapters)
        merged.check(adapted, case.tolerance)
        case.oracle.check(base, case.tolerance)
