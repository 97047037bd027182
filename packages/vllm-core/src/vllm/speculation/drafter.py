"""What proposers that run a model have in common."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm.config import EngineConfig, ModelConfig
from vllm.config.draft_errors import draft_model_errors
from vllm.exceptions import CheckpointError
from vllm.layers.batch import Batch
from vllm.layers.model import CausalLM
from vllm.layers.recurrent import Recurrent
from vllm.ops.base import OpBinder
from vllm.ops.dense import PendingTokensOp
from vllm.ops.staging import STAGING_SLACK, Staging
from vllm.platform import Platform, StepShape
from vllm.plugins.kinds import PROPOSERS
from vllm.runner.batch import BatchBuilder
from vllm.runner.cache import BlockTable
from vllm.runner.graphs import CapturedGraphs
from vllm.scheduler.plan import Admission, Spans, StepPlan
from vllm.speculation.proposer import Proposer
from vllm.speculation.verifier import Verifier

Piece = tuple[int, int, Sequence[int]]  # A row, a position, and the ids from there on.


class Drafter(Proposer):
    """Proposes for all requests, with a model whose KV cache lies in the target's blocks.

    It never waits for the device. Draft tokens stay there, and ids from `pending` stand for them.
    """

    runs_model = True
    reads_target = True
    model: CausalLM

    def __init__(
        self,
        config: EngineConfig,
        platform: Platform,
        ops: OpBinder,
        target: CausalLM,
        verifier: Verifier,
    ) -> None:
        assert config.speculative_config and config.speculative_config.model_config
        self.config = replace(
            config,
            model_config=config.speculative_config.model_config,
            lora_config=None,
            speculative_config=None,
        )
        self.platform, self.verifier = platform, verifier
        self.step_tokens = config.scheduler_config.step_tokens(config.model_config.max_model_len)
        self.tokens: list[list[int]] = [[]] * config.scheduler_config.max_num_seqs  # By row.
        self._fill_pending = ops.bind(PendingTokensOp())
        self._graphs = CapturedGraphs({})
        with draft_model_errors():
            self.model = self.build(target, ops)

    @classmethod
    def recognizes(cls, values: Mapping[str, Any]) -> bool:
        """Whether a draft with this config.json is one of its own, when no method is named."""
        return False

    @classmethod
    def config_overrides(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """What to change in the draft's config.json, so that it reads as a model's."""
        return {}

    @classmethod
    def check_model(cls, draft: ModelConfig, target: ModelConfig) -> None:
        """Refuse a draft that can't serve the target, before either is loaded."""
        if draft.vocab_size != target.vocab_size:
            raise CheckpointError(
                f"It has a vocabulary of {draft.vocab_size} tokens, and {target.model!r} has "
                f"{target.vocab_size}. Use a draft model that has the same vocabulary."
            )

    def build(self, target: CausalLM, ops: OpBinder) -> CausalLM:
        """Load the model that `self.config` describes."""
        raise NotImplementedError

    def first_states(self, rows: np.ndarray, starts: np.ndarray) -> Tensor:
        """The hidden states that give the first draft tokens. Rows' last tokens are at `starts`."""
        raise NotImplementedError

    def next_states(
        self, states: Tensor, rows: np.ndarray, starts: np.ndarray, depth: int
    ) -> Tensor:
        """Those that follow draft token `depth`, which came from `states`."""
        raise NotImplementedError

    def follow(self, plan: StepPlan) -> None:
        """See each of the target's steps, once its tokens are sampled."""

    def attach(self, table: BlockTable, max_padded_tokens: int) -> None:
        """`max_padded_tokens` counts a step's padding too."""
        self.table = table
        self._builder = BatchBuilder(self.config, [table])
        words = self._builder.staging_words(max_padded_tokens) + self.verifier.staging_words()
        self._staging = Staging(self.platform, words + STAGING_SLACK)

    @torch.inference_mode()
    def capture(self, shapes: Sequence[StepShape]) -> None:
        replays = {}
        for shape in shapes:
            if shape.decode_only or shape.verifying:
                batch = self._batch([(0, 0, [0])], shape)
                if (replay := self.platform.capture(partial(self._run_model, batch))) is None:
                    break
                replays[shape] = replay
        self._graphs = CapturedGraphs(replays)

    def admit(self, admission: Admission) -> None:
        self.tokens[admission.row] = admission.tokens.copy()

    def draft(self, plan: StepPlan) -> Callable[[], dict[int, list[int]]]:
        """Start on the plan's draft tokens. The function returned waits, and gives them by index.

        Each is sampled with the noise that the target's sample will get, so the two mostly agree
        where their distributions do.
        """
        for index, draft in plan.drafts.items():
            self.tokens[plan.rows[index]][draft.start :] = draft.tokens
        indices = [index for index, draft in plan.drafts.items() if draft.count]
        if not indices:
            return dict
        indices.sort(key=lambda index: -plan.drafts[index].count)
        columns = [
            (plan.rows[i], plan.starts[i] + plan.counts[i], plan.drafts[i].count) for i in indices
        ]
        rows, ends, counts = np.array(columns, np.int32).T
        starts = ends - counts - 1
        states, waits = self.first_states(rows, starts), []
        for depth in range(1, counts[0] + 1):
            slots = self.verifier.slots(rows, depth)
            metadata = self.verifier.stage(rows, starts + depth, self._staging, slots)
            self._staging.flush()
            tokens = self.verifier.sample_drafts(self.model.logits(states), metadata)
            waits.append(self.platform.download(tokens))
            if active := np.count_nonzero(counts > depth):
                rows, starts = rows[:active], starts[:active]
                states = self.next_states(states[:active], rows, starts, depth)

        def draft_tokens() -> dict[int, list[int]]:
            by_depth = [iter(wait().tolist()) for wait in waits]
            return {i: list(map(next, islice(by_depth, plan.drafts[i].count))) for i in indices}

        return draft_tokens

    def pending(self, row: int, depth: int = 0) -> int:
        """The id that stands for a row's draft token `depth`, or for its sample at that depth."""
        return -1 - row - len(self.tokens) * depth

    def run(self, pieces: Sequence[Piece]) -> Tensor:
        """The hidden states of up to `step_tokens` tokens. They last until a model next runs."""
        tokens = sum(len(ids) for _, _, ids in pieces)
        single = tokens == len(pieces)
        shape = self._graphs.fit(StepShape(tokens, single, verifying=not single))
        batch, replay = self._batch(pieces, shape), self._graphs.replays.get(shape)
        return (replay() if replay else self._run_model(batch))[:tokens]

    def _batch(self, pieces: Sequence[Piece], shape: StepShape) -> Batch:
        rows, starts, ids = map(list, zip(*pieces, strict=True))
        plan = StepPlan(
            admissions=[],
            new_blocks=[],
            ids=rows,
            rows=rows,
            starts=starts,
            counts=list(map(len, ids)),
            samples=[],
            state_moves=[],
            input_ids=dict(enumerate(ids)),
        )
        batch = self._builder.build(plan, Spans.of(plan), shape, self._staging)
        self._staging.flush()
        return batch

    def _run_model(self, batch: Batch) -> Tensor:
        ids = self._fill_pending(batch.token_ids, self.verifier.latest)
        return self.model(replace(batch, token_ids=ids))


def load_drafter(
    config: EngineConfig,
    platform: Platform,
    ops: OpBinder,
    target: CausalLM,
    verifier: Verifier,
    first_stage: bool,
) -> Drafter | None:
    assert config.speculative_config is not None
    kind = PROPOSERS.load(config.speculative_config.method)
    if first_stage and issubclass(kind, Drafter):
        return kind(config, platform, ops, target, verifier)
    return None


def is_recurrent(model: CausalLM) -> bool:
    return any(isinstance(each, Recurrent) for each in model.modules())
