"""Repetition, frequency and presence penalties."""

import numpy as np
import torch
from torch import Tensor

from vllm.ops.sampling import PenaltyOp
from vllm.platform import Platform
from vllm.sampler.logits_processor import LogitsProcessor, Targets
from vllm.scheduler.plan import Admission

_OFF = (1, 0, 0)
_FLOAT32 = np.finfo(np.float32)


class Penalties(LogitsProcessor):
    """Counts tokens on the device, so that no step waits for the one before."""

    def __init__(self, platform: Platform, op: PenaltyOp, rows: int) -> None:
        self._platform, self._op = platform, op
        self._values = np.zeros((rows, len(_OFF)), np.float32)
        self._seen = torch.empty(rows, op.vocab_size, dtype=torch.int32, device=platform.device)

    def admit(self, admission: Admission) -> bool:
        sampling = admission.sampling
        repetition = min(
            max(sampling.repetition_penalty, float(_FLOAT32.tiny)), float(_FLOAT32.max)
        )
        values = repetition, sampling.frequency_penalty, sampling.presence_penalty
        if values == _OFF:
            return False
        self._values[admission.row] = values
        tokens = self._platform.upload(np.array(admission.tokens, np.int64))
        prompt, output = tokens[: admission.prompt_len], tokens[admission.prompt_len :]
        seen = self._seen[admission.row].zero_().index_fill_(0, prompt, 1)
        seen.index_add_(0, output, torch.full_like(output, 2, dtype=torch.int32))
        return True

    def apply(self, logits: Tensor, targets: Targets) -> None:
        upload = self._platform.upload
        self._indices, self._rows = upload(targets.indices), upload(targets.rows)
        self._op(logits, self._indices, self._seen, self._rows, upload(self._values[targets.rows]))

    def observe(self, tokens: Tensor, targets: Targets) -> None:
        sampled = tokens.index_select(0, self._indices)
        index = self._rows.long() * self._op.vocab_size + sampled
        self._seen.view(-1).index_add_(0, index, torch.full_like(sampled, 2))
