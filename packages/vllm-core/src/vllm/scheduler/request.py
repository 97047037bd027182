"""A request, as the scheduler sees it."""

from vllm.cache.hashes import BlockHashes
from vllm.cache.manager import Allocation
from vllm.cache.spec import CacheLayout
from vllm.types.adapters import Adapter
from vllm.types.messages import EngineOutput, EngineRequest, FirstOutput, TokenLogprobs


class RequestState:
    """Tokens, a count computed, and a count in flight."""

    __slots__ = (
        "adapter",
        "allocation",
        "block_hashes",
        "cached_tokens",
        "computed",
        "encoder_inputs",
        "held",
        "id",
        "is_beam",
        "is_long",
        "max_len",
        "may_draft",
        "message_ends",
        "order",
        "pending",
        "prompt_len",
        "prompt_logprobs",
        "retried",
        "rolled_back",
        "sampling",
        "scheduled_time",
        "streamed",
        "tokens",
    )

    def __init__(
        self,
        request: EngineRequest,
        order: tuple[int, ...],
        layout: CacheLayout,
        adapter: Adapter | None,
    ) -> None:
        self.id = request.id
        self.order = order  # Lowest is served first and preempted last.
        self.sampling, self.streamed = request.sampling, request.streamed
        self.tokens = list(request.prompt)
        self.prompt_len = len(self.tokens)
        # The last token is never computed, so a prompt that fills the context still gets one.
        room = max(1, layout.max_model_len - self.prompt_len)
        self.max_len = self.prompt_len + min(request.max_tokens, room)
        self.encoder_inputs, self.adapter = request.encoder_inputs, adapter
        self.message_ends = request.message_ends
        self.block_hashes = BlockHashes(
            self.tokens,
            layout.block_size,
            salt=request.cache_salt,
            encoder_inputs=self.encoder_inputs,
            adapter=adapter.identity if adapter else b"",
        )
        self.is_beam = self.block_hashes.shared = request.search is not None
        self.is_long = False  # Whether it has the RoPE frequencies for past the original length.
        self.allocation: Allocation | None = None  # None while it waits.
        self.computed = 0  # Steps in flight count.
        self.pending = 0  # Tokens that steps in flight will add.
        self.held = False  # Whether it is paused: neither in steps nor in the queue.
        self.may_draft = True
        # Whether its recurrent state went back to before draft tokens that were accepted.
        self.rolled_back = False
        self.scheduled_time: float | None = None
        self.cached_tokens = 0
        self.retried = False  # Whether its output was once not finite.
        self.prompt_logprobs: list[TokenLogprobs] | None = None
        if request.sampling.prompt_logprobs is not None:
            self.prompt_logprobs = []

    def reusable_length(self) -> int:
        """How much may come from the prefix cache. The rest is needed for its logits."""
        return 0 if self.prompt_logprobs is not None or self.retried else len(self.tokens) - 1

    def describe_prompt(self, output: EngineOutput, pooled: bytes | None) -> None:
        """Hand what is known of the prompt to the first output. `pooled` replaces its token."""
        scores, self.prompt_logprobs = self.prompt_logprobs, None
        output.first = FirstOutput(self.scheduled_time or 0, self.cached_tokens, scores, pooled)
        if pooled:
            output.token_ids = []
