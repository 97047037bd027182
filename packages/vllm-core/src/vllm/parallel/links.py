"""How one rank reaches the others."""

import itertools
import json
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from vllm.config import EngineConfig
from vllm.parallel.stages import Stage
from vllm.platform import Platform

STORE_TIMEOUT = timedelta(
    days=1
)  # A rank may wait for another's download. The engine notices deaths.


class Links:
    """Ranks are numbered stage by stage. All must make their `Links` at once."""

    def __init__(self, config: EngineConfig, platform: Platform, rank: int, store: Any) -> None:
        parallel = config.parallel_config
        self.rank, self.size, self._store = rank, parallel.world_size, store
        self._rounds = itertools.count()
        width, stages = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        index, self.tp_rank = divmod(rank, width)
        self.peers = range(index * width, (index + 1) * width)  # Those of its stage.
        self.group = self.stage = None
        if width > 1:
            handles = [self.connect(range(i * width, (i + 1) * width)) for i in range(stages)]
            self.group = platform.group(handles[index], config)
        if stages > 1:
            pairs = {
                i: self.connect(range(i, i + width + 1, width)) for i in range(self.size - width)
            }
            self.stage = Stage(index, stages, pairs.get(rank - width), pairs.get(rank))

    def connect(self, ranks: range) -> Any:
        """A process group. Every rank calls this, though only those in `ranks` may use it."""
        return dist.new_group(list(ranks))

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's `value`, by way of JSON. For start-up: it is slow, and waits for all."""
        turn = next(self._rounds)
        self._store.set(f"exchange/{turn}/{self.rank}", json.dumps(value))
        return [json.loads(self._store.get(f"exchange/{turn}/{rank}")) for rank in range(self.size)]
