"""What goes into the engine and comes out of it: plain data, already validated."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.types.encoder_input import EncoderInput


@dataclass(frozen=True, slots=True)
class ReasoningBudget:
    """Reasoning that is still open after so many tokens of output is made to end."""

    tokens: int
    start: int  # The ids of its tags.
    end: int
    opened: bool  # By the prompt.


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """How one sequence samples its tokens."""

    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 is off.
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # Signed 64 bits. With the position, it fixes every sample.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_tokens: int = 0  # Until this many are out, no stop token can be sampled.
    stop_token_ids: frozenset[int] = frozenset()  # End-of-sequence ids too, unless ignored.
    logit_bias: dict[int, float] = field(default_factory=dict)
    allowed_token_ids: tuple[int, ...] | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()  # Runs of tokens that the output may not complete.
    reasoning_budget: ReasoningBudget | None = None
    logprobs: int | None = None  # How many alternatives to report.
    logprob_token_ids: tuple[int, ...] = ()  # Tokens to report as well.
    prompt_logprobs: int | None = None
    # Each takes (prompt ids, output ids, float32 logits) and returns logits.
    logits_processors: tuple[Callable[..., Any], ...] = ()
    model_args: dict[str, Any] | None = None  # For the model's own logits processors.
    pair_start: int | None = None  # For a model that pools: where a pair's second text starts.
    pool_start: int = 0  # And the first token that is pooled.


@dataclass(frozen=True, slots=True)
class AdapterSource:
    """A LoRA adapter, which the engine has yet to read and check."""

    name: str
    id: int
    path: str  # A folder or a hub name.
    reload: bool = False  # Read it again if its files have changed.


@dataclass(frozen=True, slots=True)
class BeamSearch:
    """The requests `ids` share one search, and get its best results in that order."""

    ids: tuple[int, ...]
    width: int
    length_penalty: float
    early_stopping: bool | str  # Or "never".


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineRequest:
    """One sequence to generate. A request for `n` completions is `n` of these."""

    id: int
    prompt: list[int]
    max_tokens: int  # At least 1. The context's end may cut it short.
    sampling: Sampling
    priority: int = 0
    cache_salt: str | None = None
    encoder_inputs: tuple[EncoderInput, ...] = ()  # In the prompt's order.
    search: BeamSearch | None = None
    adapter: AdapterSource | None = None
    streamed: bool = False  # Whether someone sees each token as it comes.
    message_ends: tuple[int, ...] = ()  # Positions in the prompt. The prefix cache's hints.


class TokenLogprobs(NamedTuple):
    """One position: the actual token first, then the others asked for. An id may repeat."""

    token_ids: list[int]
    logprobs: list[float]
    ranks: list[int]  # From 1.


@dataclass(slots=True)
class EngineOutput:
    """What one step added to one sequence."""

    id: int
    token_ids: list[int]
    finish_reason: str | None = None  # "stop" (on a stop token), "length" or "error".
    logprobs: list[TokenLogprobs] | None = None  # One for each of `token_ids`.
    first: "FirstOutput | None" = None  # Only with the sequence's first token.
    error: Exception | None = None


@dataclass(frozen=True, slots=True)
class FirstOutput:
    scheduled_time: float  # By `time.monotonic`.
    num_cached_tokens: int
    prompt_logprobs: list[TokenLogprobs] | None  # From the prompt's second token on.
    pooled: bytes | None = None  # float32. A model that pools gives this in place of a token.


class DraftStats(NamedTuple):
    num_drafts: int
    num_draft_tokens: int
    num_accepted: list[int]  # By position in the draft.


@dataclass(frozen=True, slots=True)
class EngineStats:
    """The load now, and counts since the start."""

    num_running: int
    num_waiting: int
    cache_usage: float  # 0 to 1.
    prefix_queries: int  # In tokens.
    prefix_hits: int
    preemptions: int
    steps: int
    computed_tokens: int
    adapters: tuple[list[str], list[str]] | None = None  # Of running requests, and waiting ones.
    drafts: DraftStats | None = None  # With speculative decoding.


@dataclass(frozen=True, slots=True)
class EngineInfo:
    """What was settled at start-up."""

    max_model_len: int
    block_size: int
    num_blocks: int
    kernels: tuple[str, ...]  # A line for each op: the implementation chosen, and any that refused.
