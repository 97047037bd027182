"""The methods of `LLM` for models that embed or classify."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from vllm import checks
from vllm.config import ModelConfig
from vllm.frontend.chat import load_chat_template
from vllm.frontend.scoring import Scoring
from vllm.inputs import PromptType
from vllm.library import batch
from vllm.library.llm_engine import LoadedRequest
from vllm.library.progress import UseTqdm
from vllm.outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringRequestOutput,
)
from vllm.pooling_params import PoolingParams

Prompts = PromptType | Iterable[PromptType]
Params = PoolingParams | Sequence[PoolingParams] | None


class PoolingMethods(ABC):
    """All take `use_tqdm`, `lora_request`, `truncate_prompt_tokens` and `tokenization_kwargs`."""

    model_config: ModelConfig

    def encode(
        self,
        prompts: Prompts,
        pooling_params: Params = None,
        *,
        pooling_task: str | None = None,
        **options: Any,
    ) -> list[PoolingRequestOutput]:
        """For each prompt, whatever the model gives, as a tensor in `outputs.data`."""
        outputs = self._pool(prompts, pooling_params, pooling_task, **options)
        return list(map(PoolingRequestOutput.of, outputs))

    def embed(
        self, prompts: Prompts, pooling_params: Params = None, **options: Any
    ) -> list[EmbeddingRequestOutput]:
        """For each prompt, `outputs.embedding`."""
        outputs = self._pool(prompts, pooling_params, "embed", **options)
        return list(map(EmbeddingRequestOutput.of, outputs))

    def classify(
        self, prompts: Prompts, pooling_params: Params = None, **options: Any
    ) -> list[ClassificationRequestOutput]:
        """For each prompt, `outputs.probs`, by label."""
        outputs = self._pool(prompts, pooling_params, "classify", **options)
        return list(map(ClassificationRequestOutput.of, outputs))

    def score(
        self,
        text_1: str | Sequence[str],
        text_2: str | Sequence[str],
        pooling_params: PoolingParams | None = None,
        *,
        chat_template: str | None = None,
        instruction: str | None = None,
        **options: Any,
    ) -> list[ScoringRequestOutput]:
        """`outputs.score` for one text with each of a list, or for two lists in step."""
        template = load_chat_template(chat_template)
        scoring = Scoring(
            self.model_config, text_1, text_2, chat_template=template, instruction=instruction
        )
        outputs = self._pool(scoring.prompts, pooling_params, None, **options)
        return list(map(ScoringRequestOutput.of, scoring.combine(outputs)))

    def _pool(
        self,
        prompts: Any,
        pooling_params: Params,
        task: str | None,
        /,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: object = None,
        priority: int | Sequence[int] | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        listed = batch.list_prompts(prompts)
        special, keep = batch.tokenization(tokenization_kwargs, add_special_tokens=True)
        keep = keep if truncate_prompt_tokens is None else truncate_prompt_tokens
        given = {"task": task, "truncate_prompt_tokens": keep}
        changes = {name: value for name, value in given.items() if value is not None}
        params = []
        for each in batch.per_prompt("pooling_params", pooling_params, len(listed)):
            if not isinstance(each, PoolingParams | None):
                checks.refuse("pooling_params", each, "a PoolingParams")
            params.append((each or PoolingParams()).clone(**changes))
        requests = self._prepare(listed, params, lora_request, priority, special, None)
        return self._run(requests, use_tqdm)

    @abstractmethod
    def _prepare(
        self,
        prompts: list[Any],
        sampling_params: Any,
        lora_request: object,
        priority: object,
        add_special_tokens: bool,
        keep: int | None,
    ) -> list[LoadedRequest]: ...

    @abstractmethod
    def _run(self, requests: list[LoadedRequest], use_tqdm: UseTqdm) -> list[RequestOutput]: ...
