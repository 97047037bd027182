"""Cuts long audio into windows that a model can hear at once."""

import numpy as np

_PAUSE_SECONDS = 0.2


def cut_at_pauses(samples: np.ndarray, window: int, rate: int) -> list[range]:
    """Each has at most `window` samples, and ends at the quietest moment of its last quarter."""
    windows, start = [], 0
    pause = max(1, min(int(_PAUSE_SECONDS * rate), window // 16))
    while len(samples) - start > window:
        # A model makes up words for a scrap, so the last window is left a tenth or more.
        first, last = start + window * 3 // 4, min(start + window, len(samples) - window // 10)
        energy = np.square(samples[first:last], dtype=np.float64).cumsum()
        cut = first + int((energy[pause:] - energy[:-pause]).argmin()) + pause // 2
        windows.append(range(start, cut))
        start = cut
    return [*windows, range(start, len(samples))]
