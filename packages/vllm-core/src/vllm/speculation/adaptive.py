"""Adaptive speculation: a draft token is proposed if its acceptance rate is above its cost."""

import math
from collections import defaultdict, deque
from statistics import median

_INITIAL_RATE, _INITIAL_COST, _MIN_COST = 0.7, 0.1, 0.01
_EMA_WEIGHT = 0.15  # The weight of the latest draft token in an acceptance rate.
# For each step that tests neither. So both are tried again, for about 1% of the time.
_RECOVERY, _DISCOUNT = 0.002, 0.995
_SAMPLES = 3
_REMEASURE = 256  # Steps. A plain step gets slower as sequences grow.


class AcceptanceRate:
    """The probability that a draft token is accepted, if those before it were."""

    __slots__ = ("value",)

    def __init__(self, value: float = _INITIAL_RATE) -> None:
        self.value = value

    def draft_length(self, cost: float, max_tokens: int) -> int:
        """How many draft tokens are each worth `cost`."""
        if self.value <= cost:
            self.value += _RECOVERY
            return 0
        count = 1
        while count < max_tokens and self.value ** (count + 1) > cost:
            count += 1
        return count

    def observe(self, num_draft: int, num_accepted: int) -> None:
        self.value = 1 - (1 - self.value) * (1 - _EMA_WEIGHT) ** num_accepted
        if num_accepted < num_draft:
            self.value *= 1 - _EMA_WEIGHT


class _Timings:
    """What is known of steps of about one batch size."""

    def __init__(self) -> None:
        self.cost = _INITIAL_COST
        self.discount = 1.0  # Falls while nothing is drafted, until a draft is tried.
        self.costs: list[float] = []  # Measured since `cost` was set.
        self.plain_seconds: deque[float] = deque(maxlen=_SAMPLES)  # Steps with no draft.
        self.since_plain = 0


class DraftCosts:
    """The tokens that plain steps would give in the time that one draft token adds to a step."""

    def __init__(self) -> None:
        self._by_batch_size: defaultdict[int, _Timings] = defaultdict(_Timings)
        self._drafted_before: bool | None = None

    def per_token(self, batch_size: int) -> float:
        """Infinite while plain steps are being timed."""
        timings = self._timings(batch_size)
        if len(timings.plain_seconds) < _SAMPLES:
            return math.inf
        return max(timings.cost * timings.discount, _MIN_COST)

    def observe(self, batch_size: int, num_draft: int, seconds: float) -> None:
        """Take the time of a step with no prefill in it."""
        # With overlap, a step's time also depends on the kind of the one before. And a draft
        # model's first step catches up.
        steady = self._drafted_before == bool(num_draft)
        self._drafted_before = bool(num_draft)
        timings = self._timings(batch_size)
        if not num_draft:
            # Isolated steps with drafts are never timed, so their discount ends with them.
            timings.discount = timings.discount * _DISCOUNT if steady else 1
            if steady:
                timings.plain_seconds.append(seconds)
                timings.since_plain = 0
                return
        elif steady and timings.plain_seconds:
            slowdown = seconds / median(timings.plain_seconds) - 1
            timings.costs.append(slowdown * batch_size / num_draft)
            if len(timings.costs) == _SAMPLES:
                timings.cost, timings.discount, timings.costs = median(timings.costs), 1, []
        timings.since_plain += 1
        if timings.since_plain >= _REMEASURE:
            timings.plain_seconds.clear()

    def _timings(self, batch_size: int) -> _Timings:
        return self._by_batch_size[round(3 * math.log2(batch_size))]
