"""For a device whose compiler runs the whole model, cache included."""

from abc import abstractmethod
from collections.abc import Callable
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm import checks
from vllm.cache.spec import CacheLayout
from vllm.config import EngineConfig
from vllm.engine.executor import Executor
from vllm.engine.local_executor import open_platform
from vllm.exceptions import PluginError
from vllm.layers.multimodal import load_processors
from vllm.ops.base import OpBinder
from vllm.ops.hooks import offered_kernels
from vllm.ops.staging import STAGING_SLACK, Staging
from vllm.sampler.prompt_logprobs import PromptScorer
from vllm.sampler.sampler import Sampler
from vllm.scheduler.plan import StepPlan, StepResult, TokenMasks


class TokenRun(NamedTuple):
    """A request's tokens in one step. It keeps its row, one of `max_num_seqs`, until it ends."""

    row: int
    start: int  # The first token's position. At 0 the row is new, and else all before were run.
    tokens: list[int]
    wanted: int  # How many of the last tokens need logits: none, one or all.


class WholeModelExecutor(Executor):
    """A subclass turns tokens into logits, with a cache of `max_model_len` tokens for each row.

    The engine still batches, chunks prompts, samples and scores. It shares no prefixes, and has
    no need to preempt.
    """

    def __init__(self, config: EngineConfig) -> None:
        _refuse_features(config)
        length, size = config.model_config.max_model_len, config.cache_config.block_size
        self.cache_layout = CacheLayout((), size, length)
        self._vocab_size = config.model_config.vocab_size
        self.platform = platform = open_platform(config)
        try:
            ops = OpBinder(platform, offered_kernels(platform))
            self._sampler = Sampler(config, platform, ops)
            self._scorer = PromptScorer(lambda logits, row: logits, self._sampler.logprobs)
            self._staging = Staging(platform, self._sampler.staging_words() + STAGING_SLACK)
            self._tokens: dict[int, list[int]] = {}  # By row: those that it came with.
            self.kernels = [f"Model: {type(self).__name__}", *ops.choices]
            self.load(config)
        except BaseException:
            platform.close()
            raise

    @abstractmethod
    def load(self, config: EngineConfig) -> None:
        """Read and compile the model, and set its cache aside."""

    @abstractmethod
    def run(self, runs: list[TokenRun]) -> list[Tensor]:
        """Each run's logits, [wanted, vocabulary], on the platform's device."""

    @torch.inference_mode()
    def forward(self, plan: StepPlan) -> None:
        for admission in plan.admissions:
            self._tokens[admission.row] = admission.tokens
            self._sampler.admit(admission)
            self._scorer.admit(admission)
        latest, scoring = self.platform.download(self._sampler.latest)(), self._scorer.wants(plan)
        runs = []
        for row, start, count, samples in zip(
            plan.rows, plan.starts, plan.counts, plan.samples, strict=True
        ):
            tokens = self._tokens[row][start : start + count] or [int(latest[row])]
            runs.append(TokenRun(row, start, tokens, count if scoring else int(samples)))
        logits = self.run(runs)
        shapes = [(run.wanted, self._vocab_size) for run in runs]
        if (found := [tuple(each.shape) for each in logits]) != shapes:
            raise PluginError(f"{type(self).__name__}.run must give {shapes}, and gave {found}.")
        self._scores = self._scorer.score(plan, torch.cat(logits)) if scoring else {}
        self._last = [each[-1] for each in compress(logits, plan.samples)]
        where = np.array([plan.rows, np.add(plan.starts, plan.counts)], np.int32)
        rows, lengths = where[:, plan.samples]
        self._metadata = self._sampler.stage(rows, lengths, self._staging, rows)
        self._staging.flush()

    @torch.inference_mode()
    def sample(self, masks: TokenMasks | None) -> Callable[[], StepResult]:
        result = StepResult([])
        if self._last:
            result = self._sampler.sample(torch.stack(self._last), self._metadata, masks)()
        result.prompt_logprobs.update({index: get() for index, get in self._scores.items()})
        return lambda: result

    def close(self) -> None:
        self.platform.close()


def _refuse_features(config: EngineConfig) -> None:
    """Those that need the engine's own layers."""
    model, name = config.model_config, config.device_config.executor
    features = {
        "speculative_config": config.speculative_config and config.speculative_config.method,
        "enable_lora": config.lora_config is not None,
        "attention_backend": config.device_config.attention_backend,
    }
    for argument, value in features.items():
        if value:
            checks.refuse(argument, value, f"unset, since the executor {name!r} has its own model")
    if model.pooling or load_processors(config):
        checks.refuse("model", model.model, f"one from text to text, for the executor {name!r}")
