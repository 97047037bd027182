"""Notices when an output has begun to go round in a loop."""

from collections import deque

from vllm.sampling_params import RepetitionDetectionParams


class RepetitionDetector:
    """Whether the tokens so far end in one pattern, `min_count` times over."""

    def __init__(self, params: RepetitionDetectionParams) -> None:
        self._sizes = range(max(params.min_pattern_size, 1), params.max_pattern_size + 1)
        self._repeats = params.min_count - 1
        self._length = 0
        self._positions: dict[int, deque[int]] = {}  # Where each token was, lately.
        # For each size: how many tokens in a row, up to the last, equal the one that far back.
        self._runs: dict[int, int] = {}

    def feed(self, token: int) -> bool:
        positions, now = self._positions.setdefault(token, deque()), self._length
        while positions and now - positions[0] >= self._sizes.stop:
            positions.popleft()
        sizes = (now - position for position in positions)
        self._runs = {size: self._runs.get(size, 0) + 1 for size in sizes if size in self._sizes}
        positions.append(now)
        self._length += 1
        return any(run >= size * self._repeats for size, run in self._runs.items())
