"""Which step shapes get a graph, such as a CUDA graph, and which graph serves a batch."""

from bisect import bisect_left
from collections.abc import Callable

from torch import Tensor

from vllm.config import EngineConfig
from vllm.platform import Platform, StepShape

_MIXED, _DECODING, _VERIFYING = _KINDS = (False, False), (True, False), (False, True)


def shapes_to_capture(config: EngineConfig, platform: Platform) -> list[StepShape]:
    """The platform's shapes that a step can reach, largest first: later ones reuse its memory."""
    device, scheduler = config.device_config, config.scheduler_config
    if device.enforce_eager:
        return []
    limit = config.step_tokens
    depth = config.speculative_config.num_speculative_tokens if config.speculative_config else 0
    each = depth + max(2, depth)  # After a rollback, accepted draft tokens are computed again.
    limits = {
        _MIXED: limit,
        _DECODING: 0 if config.model_config.pooling else min(limit, scheduler.max_num_seqs),
        _VERIFYING: min(limit, scheduler.max_num_seqs * each) if depth else 0,
    }
    covered = dict.fromkeys(limits, 0)
    shapes = []
    for shape in sorted(platform.graph_shapes()):
        allowed = shape.tokens <= (device.max_cudagraph_capture_size or shape.tokens)
        if allowed and covered[shape[1:]] < limits[shape[1:]]:
            covered[shape[1:]] = shape.tokens
            shapes.append(shape)
    return shapes[::-1]


def max_padded_tokens(config: EngineConfig, platform: Platform) -> int:
    """In a step, with its padding."""
    return max(
        [config.step_tokens, *(shape.tokens for shape in shapes_to_capture(config, platform))]
    )


class CapturedGraphs:
    def __init__(self, replays: dict[StepShape, Callable[[], Tensor]]) -> None:
        self.replays = replays
        self._sizes = {
            kind: sorted(shape.tokens for shape in replays if shape[1:] == kind) for kind in _KINDS
        }

    def fit(self, shape: StepShape) -> StepShape:
        """The smallest captured shape that holds `shape`, or else one of just its size."""
        sizes = self._sizes[kind := shape[1:]]
        if (index := bisect_left(sizes, shape.tokens)) < len(sizes):
            return StepShape(sizes[index], *kind)
        return self.fit(StepShape(shape.tokens, False)) if shape.verifying else shape
