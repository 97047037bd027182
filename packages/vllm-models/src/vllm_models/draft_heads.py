"""Drafting with a head that reads the target's hidden states, and the token after each."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm.api import BuildContext, CausalLM, Drafter, Embedding, RMSNorm, StepPlan


class BorrowedEmbedding(Embedding):
    """The target's, unless the checkpoint has its own."""

    def __init__(self, target_embedding: Embedding, size: int) -> None:
        super().__init__(target_embedding.count, size)
        self._target = [target_embedding]  # In a list, so that it is no submodule.

    def bind(self, context: BuildContext, name: str) -> None:
        if context.slots.stored(name)[1] or self._target[0].size != self.size:
            self._target.clear()
            super().bind(context, name)

    def prepare(self) -> None:
        if not self._target:
            super().prepare()

    def forward(self, ids: Tensor) -> Tensor:
        """Without the target's adapters."""
        return (self._target[0] if self._target else self).base_rows(ids)


class DraftHead(CausalLM):
    """`forward` reads each token's hidden state from `states`, and returns the next."""

    states: Tensor


class HeadDrafter(Drafter):
    """It follows every step of the target, whose hidden states are gone by the next.

    Its key at a position depends on the token after. So the last key of a cached prefix may be
    that of another request's next token, which only lowers the acceptance rate a little.
    """

    model: DraftHead
    tapped: list[RMSNorm]  # The target's norms whose residual streams it reads. `build` sets it.

    def read_taps(self, streams: Tensor) -> Tensor:
        """The head's states, from those streams side by side."""
        raise NotImplementedError

    def attach(self, table: Any, max_padded_tokens: int) -> None:
        super().attach(table, max_padded_tokens)
        config = self.config.model_config
        size = config.hf_config.get_text_config().hidden_size
        zeros = partial(torch.zeros, dtype=config.dtype, device=self.platform.device)
        self._taps = zeros(max_padded_tokens, len(self.tapped), self.tapped[0].size)
        for index, norm in enumerate(self.tapped):
            norm.residual_taps = (*norm.residual_taps, self._taps[:, index])
        self.model.states = zeros(max_padded_tokens, size)
        # What it made of each of a row's latest samples, by the sample's slot.
        self._results = zeros(len(self.verifier.latest), size)
        self._first_sampled = np.zeros(len(self.tokens), np.int32)  # By row: the first's position.

    def follow(self, plan: StepPlan) -> None:
        pieces, slots, end = [], [], 0
        indices: list[int] = []
        for row, start, count, num_samples in zip(
            plan.rows, plan.starts, plan.counts, plan.num_samples(), strict=True
        ):
            sampled = [self.pending(row, depth) for depth in range(num_samples)]
            first = start + 1 + count - num_samples
            if num_samples:
                self._first_sampled[row] = first
            pieces.append((row, start, self.tokens[row][start + 1 : first] + sampled))
            end += count
            indices += range(end - num_samples, end)
            slots += [-1 - token for token in sampled]
        self.model.states[:end] = self.read_taps(self._taps[:end].flatten(1))
        results = self.run(pieces)
        if indices:
            sources, targets = self.platform.upload(np.array([indices, slots], np.int64))
            self._results.index_copy_(0, targets, results.index_select(0, sources))

    def first_states(self, rows: np.ndarray, starts: np.ndarray) -> Tensor:
        accepted = np.maximum(starts - self._first_sampled[rows], 0)
        return self._results.index_select(
            0, self.platform.upload(self.verifier.slots(rows, accepted))
        )

    def next_states(
        self, states: Tensor, rows: np.ndarray, starts: np.ndarray, depth: int
    ) -> Tensor:
        self.model.states[: len(states)] = states
        pairs = zip(rows.tolist(), (starts + depth - 1).tolist(), strict=True)
        return self.run([(row, position, [self.pending(row, depth)]) for row, position in pairs])
