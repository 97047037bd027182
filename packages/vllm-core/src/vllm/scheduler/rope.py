"""Scheduling for a RoPE scaling that changes once a sequence passes the original length."""

from vllm.scheduler.request import RequestState


class RopeTurns:
    """Below the original length, a step has the frequencies of either short or long sequences.

    So short requests take turns with long ones that are still computing those positions.
    """

    def __init__(self, original_length: int) -> None:
        self.original_length = original_length
        self._long: bool | None = None  # Which frequencies this step has, once that is settled.
        self._long_next: bool | None = None  # Those of the requests that it leaves out.

    def begin_step(self) -> None:
        self._long, self._long_next = self._long_next, None

    def outgrown(self, request: RequestState) -> bool:
        """Whether its next token needs the long frequencies, and it has had the short ones."""
        length = len(request.tokens) + request.pending
        return not request.is_long and self.original_length < length < request.max_len

    def join(self, request: RequestState, insist: bool) -> bool:
        """Whether it may be in this step. If not, the next step is its turn."""
        if request.computed >= self.original_length:
            return True
        if self._long is None or insist:
            self._long = request.is_long
        if self._long != request.is_long:
            self._long_next = request.is_long
        return self._long == request.is_long
