"""What `LLMEngine` and `AsyncLLM` do alike, wherever their engine runs."""

import pkgutil
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

from vllm import checks
from vllm.config import EngineConfig
from vllm.engine.updates import SLEEP_TAGS
from vllm.exceptions import EngineAsleepError, VLLMValidationError
from vllm.frontend.preparer import Preparer
from vllm.frontend.request import PreparedRequest
from vllm.frontend.tracker import Tracker
from vllm.outputs import RequestOutput
from vllm.types.messages import EngineInfo, EngineOutput


class EngineHandle(Protocol):
    """The engine itself, or the process that holds it."""

    def abort(self, ids: list[int], /) -> None: ...


class FrontEnd:
    """Prepares requests, admits them, and turns the engine's outputs into theirs.

    A subclass adds the way to its engine: it hands over what `_admit` has accepted, and brings the
    engine's outputs to `_take_outputs`.
    """

    CLOSED = "The engine is closed. Start a new one."

    def __init__(
        self,
        config: EngineConfig,
        tokenizer: Any,
        engine: EngineHandle,
        info: EngineInfo,
        *,
        supports_logits_processors: bool,
    ) -> None:
        self.tokenizer, self.info = tokenizer, info
        self.model_config = replace(config.model_config, max_model_len=info.max_model_len)
        self.cache_config = config.cache_config
        self.scheduler_config = config.scheduler_config
        self.vllm_config = replace(config, model_config=self.model_config)
        self.preparer = Preparer(
            config,
            tokenizer,
            info.max_model_len,
            supports_logits_processors=supports_logits_processors,
        )
        self._handle = engine
        self._tracker = Tracker()
        self._asleep = self._paused = False

    def get_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise VLLMValidationError("There is no tokenizer, because of skip_tokenizer_init.")
        return self.tokenizer

    def get_num_unfinished_requests(self) -> int:
        return len(self._tracker)

    def is_unfinished(self, request_id: str) -> bool:
        return request_id in self._tracker

    def unfinished_request_ids(self) -> list[str]:
        return self._tracker.request_ids()

    def _admit(self, request: PreparedRequest) -> None:
        """Follow a request, whose sequences the engine is about to get."""
        if self._asleep and not self._paused:
            raise EngineAsleepError
        self._tracker.add(request)

    def _take_outputs(self, outputs: Iterable[EngineOutput]) -> list[RequestOutput]:
        """At most one output for each request. Sequences that met a stop string are dropped."""
        request_outputs, to_abort = self._tracker.process(outputs)
        if to_abort:
            self._handle.abort(to_abort)
        return request_outputs

    def _abort(self, request_ids: Iterable[str]) -> list[RequestOutput]:
        """The last output of each request that was unfinished."""
        request_outputs, to_abort = self._tracker.abort(request_ids)
        self._handle.abort(to_abort)
        return request_outputs

    def _forget_requests(self) -> None:
        """For when the engine has ended."""
        self._tracker = Tracker()

    @staticmethod
    def _with_token_ids(prompt: Any, prompt_token_ids: list[int] | None) -> Any:
        """One prompt from upstream's older spelling, which gives its token ids apart."""
        if prompt_token_ids is None:
            return prompt
        return {"prompt": prompt, "prompt_token_ids": prompt_token_ids}

    @staticmethod
    def _check_sleep_level(level: object) -> None:
        checks.integer("level", level, 1, 2)

    @staticmethod
    def _check_pause_mode(mode: object) -> str:
        """What becomes of unfinished requests."""
        return checks.choice("mode", mode, ["abort", "wait", "keep"])

    @staticmethod
    def _check_wake_tags(tags: object) -> list[str]:
        listed = () if tags is None else checks.items("tags", tags)
        return [checks.choice("tags", tag, [*SLEEP_TAGS, "scheduling"]) for tag in listed]

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            """Upstream's ways to its internals, such as `model_executor`."""
            return pkgutil.resolve_name("vllm.compat.chains:attribute")(self, name)
