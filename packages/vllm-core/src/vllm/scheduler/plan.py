"""What the scheduler and an executor tell each other."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import numpy as np

from vllm.cache.spec import StateMove
from vllm.types.adapters import AdapterUse
from vllm.types.encoder_input import EncoderInput
from vllm.types.messages import Sampling, TokenLogprobs


@dataclass(frozen=True, slots=True)
class Admission:
    """A request that takes over a row: a new one, or one back from preemption."""

    row: int
    tokens: list[int]  # The prompt, then any output so far.
    prompt_len: int
    sampling: Sampling
    encoder_inputs: tuple[EncoderInput, ...] = ()
    adapter: AdapterUse | None = None


class Draft(NamedTuple):
    """A request's last `count` tokens in a step are draft tokens. A token is sampled after each.

    Before them comes its last token. After a rollback of recurrent state, the draft tokens that
    were accepted come before that, and the count may be zero.
    """

    count: int  # type: ignore[assignment]
    start: int  # For a draft model: the request's tokens from `start` on, so far as known.
    tokens: list[int]


@dataclass(frozen=True, slots=True)
class StepPlan:
    """Request `i` computes `counts[i]` tokens from position `starts[i]`, in row `rows[i]`.

    A position past its admission's tokens holds the token that the row sampled last, unless
    `input_ids` has the request's tokens for this step.
    """

    admissions: list[Admission]
    new_blocks: list[list[tuple[int, int, int]]]  # For each cache group: (row, column, block).
    ids: list[int]
    rows: list[int]
    starts: list[int]
    counts: list[int]
    samples: list[bool]  # Whether it reaches its last token, and so samples another.
    state_moves: list[StateMove]
    input_ids: dict[int, list[int]] = field(default_factory=dict)  # By index in the plan.
    drafts: dict[int, Draft] = field(default_factory=dict)  # Likewise.

    def sampled_ids(self) -> list[int]:
        """The request of each token to sample."""
        if not self.drafts:
            return list(compress(self.ids, self.samples))
        return np.repeat(self.ids, self.num_samples()).tolist()

    def num_samples(self) -> list[int]:
        """How many tokens each request samples."""
        counts = list(map(int, self.samples))
        for index, draft in self.drafts.items():
            counts[index] *= 1 + draft.count
        return counts

    def draft_tokens(self, index: int, from_device: dict[int, list[int]]) -> list[int]:
        """The draft tokens of request `index`, from a draft model or from the host."""
        if index not in self.drafts:
            return []
        ids = self.input_ids[index]
        return from_device.get(index) or ids[len(ids) - self.drafts[index].count :]


class Spans(NamedTuple):
    """A plan's requests, as int32 arrays."""

    rows: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    ends: np.ndarray  # Where each one's tokens end in the batch.

    @classmethod
    def of(cls, plan: StepPlan) -> "Spans":
        rows, starts, counts = np.array([plan.rows, plan.starts, plan.counts], np.int32)
        return cls(rows, starts, counts, counts.cumsum(dtype=np.int32))


class TokenMasks(NamedTuple):
    """Grammar bitmasks."""

    indices: np.ndarray  # Among the step's sampled tokens.
    bits: np.ndarray  # int32 [len(indices), vocabulary / 32]


@dataclass(slots=True)
class StepResult:
    """`tokens`, `logprobs` and `errors` go by index among the step's sampled tokens."""

    tokens: list[int]
    logprobs: dict[int, TokenLogprobs] = field(default_factory=dict)
    errors: dict[int, Exception] = field(default_factory=dict)
    # By index in the plan: for each position computed, the scores of the prompt's next token.
    prompt_logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    draft_tokens: dict[int, list[int]] = field(default_factory=dict)  # From a draft model.
    pooled: Sequence[bytes | None] = ()  # From a model that pools, in place of each token.
