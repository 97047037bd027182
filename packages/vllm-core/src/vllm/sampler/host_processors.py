"""What needs the output so far on the host: `logits_processors` and `bad_words`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from vllm.ops.sampling import LOGIT_LIMIT
from vllm.platform import Platform
from vllm.sampler.bias import ban_tokens
from vllm.sampler.logits_processor import LogitsProcessor, Targets
from vllm.scheduler.plan import Admission
from vllm.types.messages import Sampling


@dataclass(slots=True)
class _History:
    sampling: Sampling
    prompt: list[int]
    output: list[int]
    failed: bool = False

    def ended(self) -> bool:
        """With async scheduling, a request samples one more token after its end."""
        return self.failed or not self.sampling.stop_token_ids.isdisjoint(self.output[-1:])


class HostProcessors(LogitsProcessor):
    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._histories: dict[int, _History] = {}
        self._unread: tuple[Callable[[], np.ndarray], dict[int, _History]] | None = None

    def admit(self, admission: Admission) -> bool:
        sampling, tokens, length = admission.sampling, admission.tokens, admission.prompt_len
        self._histories.pop(admission.row, None)
        if sampling.logits_processors or sampling.bad_words:
            self._histories[admission.row] = _History(sampling, tokens[:length], tokens[length:])
        return admission.row in self._histories

    def apply(self, logits: Tensor, targets: Targets) -> dict[int, Exception]:
        self._catch_up()
        errors, banned = {}, {}
        for index, history in self._by_index(targets).items():
            if history.ended():
                continue
            try:
                _process(history, logits[index])
            except Exception as error:
                errors[index], history.failed = error, True
            if endings := _bad_endings(history):
                banned[index] = np.array(endings, np.int64)
        ban_tokens(self._platform, logits, banned)
        return errors

    def observe(self, tokens: Tensor, targets: Targets) -> None:
        self._unread = self._platform.download(tokens), self._by_index(targets)

    def _by_index(self, targets: Targets) -> dict[int, _History]:
        histories = (self._histories[row] for row in targets.rows.tolist())
        return dict(zip(targets.indices.tolist(), histories, strict=True))

    def _catch_up(self) -> None:
        if self._unread is not None:
            (wait, histories), self._unread = self._unread, None
            tokens = wait().tolist()
            for index, history in histories.items():
                history.output.append(tokens[index])


def _process(history: _History, logits: Tensor) -> None:
    """NaN from a processor rules a token out. NaN from the model stays, for the sampler to find."""
    if not history.sampling.logits_processors:
        return
    overflowed = ~(logits.amax() < np.inf)
    for processor in history.sampling.logits_processors:
        result = processor(history.prompt.copy(), history.output.copy(), logits)
        if not isinstance(result, Tensor) or result.shape != logits.shape:
            got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(
                f"Each of logits_processors must return a tensor of shape {tuple(logits.shape)}, "
                f"and one returned {got}."
            )
        logits.copy_(result)
    logits.nan_to_num_(-np.inf, np.inf, -np.inf).clamp_(max=LOGIT_LIMIT)
    logits.masked_fill_(overflowed, np.nan)


def _bad_endings(history: _History) -> list[int]:
    """The tokens that would complete a bad word."""
    output = history.output
    return [
        last
        for *start, last in history.sampling.bad_words
        if not start or output[-len(start) :] == start
    ]
