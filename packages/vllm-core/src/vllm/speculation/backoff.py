"""When a guess is worth making: its chance of being kept must be above its price."""

import math
from collections import defaultdict, deque
from statistics import median

_FIRST_CHANCE, _FIRST_PRICE, _LEAST_PRICE = 0.7, 0.1, 0.01
_LEARNING = 0.15  # The weight of the latest guess in a chance.
# For each step that tests neither. So both are tried again, for about 1% of the time.
_RECOVERY, _DISCOUNT = 0.002, 0.995
_SAMPLES = 3
_REMEASURE = 256  # Steps. A plain step gets slower as sequences grow.


class Chance:
    """That a guess is kept, if those before it were."""

    __slots__ = ("value",)

    def __init__(self, value: float = _FIRST_CHANCE) -> None:
        self.value = value

    def worthwhile(self, price: float, most: int) -> int:
        """How many guesses to make."""
        if self.value <= price:
            self.value += _RECOVERY
            return 0
        count = 1
        while count < most and self.value ** (count + 1) > price:
            count += 1
        return count

    def observe(self, guessed: int, kept: int) -> None:
        self.value = 1 - (1 - self.value) * (1 - _LEARNING) ** kept
        if kept < guessed:
            self.value *= 1 - _LEARNING


class _Load:
    """What is known of steps with about one number of requests."""

    def __init__(self) -> None:
        self.price = _FIRST_PRICE
        self.discount = 1.0  # It grows while no guess is made, until one is tried.
        self.prices: list[float] = []  # Measured since.
        self.plain: deque[float] = deque(maxlen=_SAMPLES)  # In seconds.
        self.since_plain = 0


class Prices:
    """The tokens that plain steps would give in the time that one guess adds to a step."""

    def __init__(self) -> None:
        self._loads: defaultdict[int, _Load] = defaultdict(_Load)
        self._guessed_before: bool | None = None

    def of(self, requests: int) -> float:
        """Infinite while plain steps are being timed."""
        load = self._load(requests)
        return (
            max(load.price * load.discount, _LEAST_PRICE)
            if len(load.plain) == _SAMPLES
            else math.inf
        )

    def observe(self, requests: int, guesses: int, seconds: float) -> None:
        """Take the time of a step with no prompt in it."""
        # With overlap, a step's time also depends on the kind of the one before. And a draft
        # model's first step catches up.
        steady, self._guessed_before = self._guessed_before == bool(guesses), bool(guesses)
        load = self._load(requests)
        if not guesses:
            # Lone guesses are never timed, so their discount has to end with them.
            load.discount = load.discount * _DISCOUNT if steady else 1
            if steady:
                load.plain.append(seconds)
                load.since_plain = 0
                return
        elif steady and load.plain:
            load.prices.append((seconds / median(load.plain) - 1) * requests / guesses)
            if len(load.prices) == _SAMPLES:
                load.price, load.discount, load.prices = median(load.prices), 1, []
        load.since_plain += 1
        if load.since_plain >= _REMEASURE:
            load.plain.clear()

    def _load(self, requests: int) -> _Load:
        return self._loads[round(3 * math.log2(requests))]
