"""Gives each step the RoPE frequencies of its requests, where those depend on the length."""

import numpy as np

from vllm import checks
from vllm.config import EngineConfig
from vllm.layers.model import CausalLM
from vllm.layers.recurrent import Recurrent
from vllm.layers.rope import RopeTables
from vllm.runner.feature import RunnerFeature, Step
from vllm.scheduler.plan import Admission


class RopeSwitch(RunnerFeature):
    """The scheduler never puts a short request in a step with a long one's early tokens."""

    def __init__(self, tables: RopeTables, rows: int) -> None:
        self._tables, self._is_long = tables, np.zeros(rows, bool)

    def admit(self, admission: Admission) -> None:
        self._is_long[admission.row] = len(admission.tokens) > self._tables.original_length

    def begin(self, step: Step) -> None:
        spans = step.spans
        if len(early := spans.rows[spans.starts < self._tables.original_length]):
            self._tables.use(long=bool(self._is_long[early].any()))


def load_rope_switch(config: EngineConfig, model: CausalLM) -> RopeSwitch | None:
    if not (length := model._rope_tables.original_length):
        return None
    if any(isinstance(each, Recurrent) for each in model.modules()):
        wanted = f"at most {length} for a recurrent model whose RoPE depends on the length"
        checks.refuse("max_model_len", config.model_config.max_model_len, wanted)
    return RopeSwitch(model._rope_tables, config.scheduler_config.max_num_seqs)
