"""Proposes with a smaller model that has the target's vocabulary."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from vllm.config import ModelConfig
from vllm.config.tokenizer import load_tokenizer
from vllm.exceptions import CheckpointError
from vllm.layers.model import CausalLM, build_model
from vllm.ops.base import OpBinder
from vllm.scheduler.plan import Admission, StepPlan
from vllm.speculation.drafter import Drafter, Piece, is_recurrent


class DraftModel(Drafter):
    """Reads a request's tokens only when it is asked to propose, so it is free when backed off."""

    reads_target = False

    @classmethod
    def check_model(cls, draft: ModelConfig, target: ModelConfig) -> None:
        super().check_model(draft, target)
        if draft.tokenizer is None or target.tokenizer is None:
            return
        ours, theirs = load_tokenizer(draft), load_tokenizer(target)
        # A model and its tuned version often give reserved tokens other names.
        added = ours.added_tokens_decoder.keys() | theirs.added_tokens_decoder.keys()
        differing = ours.get_vocab().items() ^ theirs.get_vocab().items()
        if tokens := sorted(token for _, token in differing if token not in added):
            raise CheckpointError(
                f"Its tokenizer differs from that of {target.model!r}, first at token {tokens[0]}. "
                "Use a draft model that has the same vocabulary."
            )

    def build(self, target: CausalLM, ops: OpBinder) -> CausalLM:
        self._read = [0] * len(self.tokens)  # By row: the tokens whose KV it has stored.
        self._filled: set[int] = set()  # The blocks that hold all of its KV.
        model = build_model(self.config, self.platform, ops)
        if is_recurrent(model):
            raise CheckpointError("Its recurrent state can't be rewound after a rejection.")
        return model

    def admit(self, admission: Admission) -> None:
        super().admit(admission)
        self._read[admission.row] = 0

    def follow(self, plan: StepPlan) -> None:
        if entries := plan.new_blocks[self.table.group]:
            size = self.config.cache_config.block_size
            starts = dict(zip(plan.rows, plan.starts, strict=True))
            fresh = (block for row, column, block in entries if column * size >= starts.get(row, 0))
            self._filled.difference_update(fresh)

    def first_states(self, rows: np.ndarray, starts: np.ndarray) -> Tensor:
        states = []
        for pieces, lasts in self._passes(rows.tolist(), starts.tolist()):
            index = self.platform.upload(np.array(lasts, np.int32))
            states.append(self.run(pieces).index_select(0, index))
        return states[0] if len(states) == 1 else torch.cat(states)

    def next_states(
        self, states: Tensor, rows: np.ndarray, starts: np.ndarray, depth: int
    ) -> Tensor:
        pairs = zip(rows.tolist(), starts.tolist(), strict=True)
        return self.run([(row, start + depth, [self.pending(row, depth)]) for row, start in pairs])

    def _passes(
        self, rows: list[int], starts: list[int]
    ) -> Iterator[tuple[list[Piece], list[int]]]:
        """What the rows have yet to read, a step's worth at a time, and where any of them ends."""
        pieces: list[Piece] = []
        lasts: list[int] = []
        used = 0
        for row, start in zip(rows, starts, strict=True):
            position = self._claim(row, start)
            ids = [*self.tokens[row][position : start + 1], self.pending(row)]
            del ids[start + 1 - position :]
            while ids:
                if used == self.step_tokens:
                    yield pieces, lasts
                    pieces, lasts, used = [], [], 0
                part, ids = ids[: self.step_tokens - used], ids[self.step_tokens - used :]
                pieces.append((row, position, part))
                position, used = position + len(part), used + len(part)
            lasts.append(used - 1)
        yield pieces, lasts

    def _claim(self, row: int, start: int) -> int:
        """Where a row must go on from to reach `start`. Others may have read its prefix."""
        size, position = self.config.cache_config.block_size, self._read[row]
        blocks = self.table.host[row, position // size : start // size].tolist()
        for block in blocks:
            if block not in self._filled:
                break
            position += size - position % size
        self._filled.update(blocks)
        self._read[row] = start + 1
        return position
