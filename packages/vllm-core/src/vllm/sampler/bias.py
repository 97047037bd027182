"""Logits processors for `logit_bias`, `allowed_token_ids` and `min_tokens`."""

import numpy as np
from torch import Tensor

from vllm.ops.sampling import LOGIT_LIMIT, MaskOp
from vllm.platform import Platform
from vllm.sampler.logits_processor import LogitsProcessor, Targets
from vllm.scheduler.plan import Admission


def _flat_index(logits: Tensor, indices: list[int], tokens: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([p * logits.shape[1] + t for p, t in zip(indices, tokens, strict=True)])


def ban_tokens(platform: Platform, logits: Tensor, tokens: dict[int, np.ndarray]) -> None:
    """Rule out tokens, by index in the logits, unless a mask leaves nothing else."""
    if tokens:
        index = platform.upload(_flat_index(logits, list(tokens), list(tokens.values())))
        flat = logits.view(-1)
        flat[index] = flat[index].clamp(max=-LOGIT_LIMIT)


class LogitBias(LogitsProcessor):
    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._biases: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def admit(self, admission: Admission) -> bool:
        self._biases.pop(admission.row, None)
        if bias := admission.sampling.logit_bias:
            arrays = np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32)
            self._biases[admission.row] = arrays
        return bool(bias)

    def apply(self, logits: Tensor, targets: Targets) -> None:
        tokens, values = zip(*(self._biases[row] for row in targets.rows.tolist()), strict=True)
        index = self._platform.upload(_flat_index(logits, targets.indices.tolist(), list(tokens)))
        logits.view(-1).index_add_(0, index, self._platform.upload(np.concatenate(values)))


class MinTokens(LogitsProcessor):
    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._rules: dict[int, tuple[int, np.ndarray]] = {}  # Minimum length, and stop tokens.

    def admit(self, admission: Admission) -> bool:
        sampling = admission.sampling
        self._rules.pop(admission.row, None)
        if sampling.min_tokens and sampling.stop_token_ids:
            stops = np.fromiter(sampling.stop_token_ids, np.int64)
            self._rules[admission.row] = admission.prompt_len + sampling.min_tokens, stops
        return admission.row in self._rules

    def apply(self, logits: Tensor, targets: Targets) -> None:
        early = {}
        for index, row, length in np.stack(targets, 1).tolist():
            min_length, stops = self._rules[row]
            if length < min_length:
                early[index] = stops[stops < logits.shape[1]]
        ban_tokens(self._platform, logits, early)


class AllowedTokens(LogitsProcessor):
    def __init__(self, platform: Platform, op: MaskOp) -> None:
        self._platform, self._op = platform, op
        self._masks: dict[int, np.ndarray] = {}

    def admit(self, admission: Admission) -> bool:
        self._masks.pop(admission.row, None)
        if (tokens := admission.sampling.allowed_token_ids) is not None:
            allowed = np.zeros(-(-self._op.vocab_size // 32) * 32, bool)
            allowed[list(tokens)] = True
            self._masks[admission.row] = np.packbits(allowed, bitorder="little").view(np.int32)
        return tokens is not None

    def apply(self, logits: Tensor, targets: Targets) -> None:
        masks = np.stack([self._masks[row] for row in targets.rows.tolist()])
        self._op(logits, self._platform.upload(targets.indices), self._platform.upload(masks))
