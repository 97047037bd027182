"""From what a request gives as a sound, to mono samples."""

from typing import Any

import numpy as np

from vllm.config import MediaConfig


def read_audio(source: Any, config: MediaConfig, rate: int) -> np.ndarray:
    return np.asarray(source, np.float32)
