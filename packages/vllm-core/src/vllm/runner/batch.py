"""From a plan to the tensors that a model reads."""

import numpy as np

from vllm.config import EngineConfig
from vllm.layers.batch import Batch
from vllm.ops.attention import BatchLayout
from vllm.ops.staging import Staging
from vllm.platform import StepShape
from vllm.runner.cache import BlockTable
from vllm.runner.state import DeviceStates
from vllm.scheduler.plan import Admission, Spans, StepPlan


class BatchBuilder:
    """Keeps the tokens that each row came with. Later ones never leave the device."""

    def __init__(
        self, config: EngineConfig, tables: list[BlockTable], states: DeviceStates | None = None
    ) -> None:
        rows = config.scheduler_config.max_num_seqs
        self._block_size = config.cache_config.block_size
        self._tables, self._states = tables, states
        self._tokens = [np.empty(0, np.int32)] * rows
        self._known = np.zeros(rows, np.int32)

    def staging_words(self, max_tokens: int) -> int:
        backends = [backend for table in self._tables for backend in table.backends]
        planned = sum(backend.staging_words(max_tokens) for backend in backends)
        planned += self._states.staging_words if self._states else 0
        return (2 + len(self._tables)) * max_tokens + planned

    def admit(self, admission: Admission) -> None:
        self._tokens[admission.row] = np.array(admission.tokens, np.int32)
        self._known[admission.row] = len(admission.tokens)

    def build(self, plan: StepPlan, spans: Spans, shape: StepShape, staging: Staging) -> Batch:
        """Stage a step. Ids that only the device knows are left as `PendingTokensOp` expects."""
        rows, starts, counts, ends = spans
        token_rows, positions = rows, starts
        if not shape.decode_only:
            token_rows = rows.repeat(counts)
            shifts = (starts + counts - ends).repeat(counts)
            positions = np.arange(ends[-1], dtype=np.int32) + shifts
        ids = -1 - token_rows
        in_prompt = starts < self._known[rows]
        for i in in_prompt.nonzero()[0].tolist():
            known = self._tokens[rows[i]][starts[i] : starts[i] + counts[i]]
            ids[ends[i] - counts[i] :][: len(known)] = known
        for i, input_ids in plan.input_ids.items():
            ids[ends[i] - counts[i] : ends[i]] = input_ids
        batch = Batch(staging.ints(ids, shape.tokens), staging.ints(positions, shape.tokens), {})
        batch.count, batch.in_prompt = staging.ints(ends[-1:]), in_prompt
        columns, offsets = np.divmod(positions, self._block_size)
        for table in self._tables:
            slots = table.host[token_rows, columns] * self._block_size + offsets
            layout = BatchLayout(
                shape=shape,
                rows=rows,
                starts=starts,
                counts=counts,
                table=table.host,
                device_table=table.device,
                positions=batch.positions,
                slots=staging.ints(slots, shape.tokens, fill=-1),
            )
            for backend in table.backends:
                batch.plans[backend] = backend.plan(layout, staging)
                batch.layouts[backend] = layout
        if self._states is not None:
            batch.states = self._states.stage(rows, counts, plan.state_moves, shape, staging)
        return batch
