"""What the scheduler asks of speculative decoding."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence

from vllm.cache.manager import CacheManager
from vllm.scheduler.plan import StepPlan, StepResult
from vllm.scheduler.request import RequestState
from vllm.types.messages import DraftStats


class DraftPlanner(ABC):
    """Sees each plan twice, in order: as it is made, and as it is committed."""

    @abstractmethod
    def add_drafts(
        self, plan: StepPlan, requests: Mapping[int, RequestState], cache: CacheManager, room: int
    ) -> None:
        """Add up to `room` draft tokens, in blocks that are free."""

    @abstractmethod
    def accept(
        self,
        plan: StepPlan,
        result: StepResult,
        requests: Mapping[int, RequestState],
        cache: CacheManager,
        dropped: Collection[int],
    ) -> Sequence[int | None]:
        """For each sampled token, its request's id, or None if it follows a rejected draft token.

        Moves each request but the `dropped` past its draft tokens that were accepted. With
        recurrent state that is all or none: after a rejection, it computes them again.
        """

    @abstractmethod
    def forget(self, request_id: int) -> None: ...

    @abstractmethod
    def stats(self) -> DraftStats: ...
