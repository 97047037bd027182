"""What the scheduler and an executor tell each other."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import numpy as np

from vllm.adapters import AdapterUse
from vllm.cache.spec import StateMove
from vllm.engine.messages import Image, Sampling, TokenLogprobs


@dataclass(frozen=True, slots=True)
class Admission:
    """A request that takes over a row: a new one, or one back from preemption."""

    row: int
    tokens: list[int]  # The prompt, then any output so far.
    prompt_len: int
    sampling: Sampling
    images: tuple[Image, ...] = ()
    adapter: AdapterUse | None = None


class Draft(NamedTuple):
    """A request's last `count` tokens in a step are guesses, and a draw follows each."""

    count: int  # type: ignore[assignment]
    start: int  # For a model that guesses: the request's tokens from `start` on, so far as known.
    tokens: list[int]


@dataclass(frozen=True, slots=True)
class StepPlan:
    """Request `i` computes `counts[i]` tokens from position `starts[i]`, in row `rows[i]`.

    A position past its admission's tokens holds the token that the row sampled last, unless
    `given` has the request's tokens for this step.
    """

    admissions: list[Admission]
    new_blocks: list[list[tuple[int, int, int]]]  # For each cache group: (row, column, block).
    ids: list[int]
    rows: list[int]
    starts: list[int]
    counts: list[int]
    samples: list[bool]  # Whether it reaches its last token, and so picks another.
    state_moves: list[StateMove]
    given: dict[int, list[int]] = field(default_factory=dict)  # By place in the plan.
    drafts: dict[int, Draft] = field(default_factory=dict)  # Likewise.

    def sampled_ids(self) -> list[int]:
        """The request of each draw."""
        if not self.drafts:
            return list(compress(self.ids, self.samples))
        return np.repeat(self.ids, self.draws()).tolist()

    def draws(self) -> list[int]:
        """How many each request has."""
        draws = list(map(int, self.samples))
        for place, draft in self.drafts.items():
            draws[place] *= 1 + draft.count
        return draws

    def guesses(self, place: int, made_on_device: dict[int, list[int]]) -> list[int]:
        return made_on_device.get(place) or self.given[place][1:] if place in self.drafts else []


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
    places: np.ndarray  # Among the step's draws.
    bits: np.ndarray  # int32 [len(places), vocabulary / 32]


@dataclass(slots=True)
class StepResult:
    """`tokens`, `logprobs` and `errors` go by place among the step's draws."""

    tokens: list[int]
    logprobs: dict[int, TokenLogprobs] = field(default_factory=dict)
    errors: dict[int, Exception] = field(default_factory=dict)
    # By place in the plan: for each position computed, the scores of the prompt's next token.
    prompt_logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    guesses: dict[int, list[int]] = field(default_factory=dict)  # Likewise, if a model made them.
    pooled: Sequence[bytes | None] = ()  # From a model that pools, in place of each token.
