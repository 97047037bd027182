"""Attention as a checkpoint's `dual_chunk_attention_config` describes it."""

from collections.abc import Mapping
from typing import Any

from vllm.api import (
    Attention,
    AttentionSpec,
    BuildContext,
    CheckpointError,
    ModelConfig,
    checks,
    parse_json,
)
from vllm_models.dual_chunk.reference import DualChunk, DualChunkSpec, DualChunkWeights
from vllm_models.dual_chunk.sparse import LineBudgets, Sparsity

_NAME, _BUDGETS_FILE = "dual_chunk_attention_config", "sparse_attention_config.json"
_DEFAULTS = {
    "chunk_size": None,
    "local_size": None,
    "original_max_position_embeddings": 0,
    "sparse_attention_config": None,
    "sparse_attention_enabled": None,
    "sparse_attention_threshold": 32768,
    "sparse_attention_last_q": 64,
    "sparse_attention_max_spread": 0,
}


class DualChunkAttention(Attention):
    """`index` is the layer's. A context too short for it to matter gets ordinary attention."""

    def __init__(self, index: int, *sizes: int, **options: Any) -> None:
        super().__init__(*sizes, **options)
        self.index = index

    def spec(self, context: BuildContext) -> AttentionSpec:
        plain = super().spec(context)
        return DualChunkSpec(**vars(plain), dual_chunk=self._dual) if self._dual else plain

    def bind(self, context: BuildContext, name: str) -> None:
        model, device = context.config.model_config, context.platform.device
        self._dual, budgets = context.shared(_NAME, lambda: _read_config(model))
        if (dual := self._dual) is None:
            return super().bind(context, name)
        scaling = (model.hf_config.get_text_config().rope_parameters or {}).get("rope_type")
        if (rope := self.rope) is None or self.window or scaling not in (None, "default"):
            raise CheckpointError(f"{_NAME} needs RoPE with no scaling, and no sliding window.")
        # The table that all layers share needs only these positions, however long the context.
        context.shared(rope.key, lambda: rope.table(dual.reach, device))
        super().bind(context, name)
        self._budgets = None
        if dual.sparsity:
            heads = self.heads.spans[0] if self.heads else range(self.num_heads)
            pairs = _pairs(budgets, self.index, self.heads.size if self.heads else len(heads))
            self._budgets = LineBudgets.of(pairs[heads.start : heads.stop], device)

    def prepare(self) -> None:
        super().prepare()
        if self._dual:
            self.weights = DualChunkWeights(self.weights, self._budgets)

    refresh = Attention.refresh


def _read_config(model: ModelConfig) -> tuple[DualChunk | None, Any]:
    """And every layer's budgets."""
    given = checks.mapping(_NAME, getattr(model.hf_config.get_text_config(), _NAME))
    for key in given:
        checks.choice(f"A key of {_NAME}", key, _DEFAULTS)
    values = _DEFAULTS | {key: value for key, value in given.items() if value is not None}

    def number(key: str, low: int, high: int = 2**31) -> int:
        return checks.integer(f"{_NAME}.{key}", values[key], low, high)

    reach, trained = number("chunk_size", 2), number("original_max_position_embeddings", 0)
    chunk = reach - number("local_size", 1, reach // 2)
    budgets, sparsity = _budgets(model, values), None
    if budgets and model.max_model_len > (threshold := number("sparse_attention_threshold", 0)):
        sparsity = Sparsity(
            threshold=threshold,
            probes=number("sparse_attention_last_q", 1, 1024),
            max_spread=number("sparse_attention_max_spread", 0, 1024),
        )
    if sparsity is None and model.max_model_len <= min(reach, trained or reach):
        return None, None
    return DualChunk(reach=reach, chunk=chunk, trained=trained, sparsity=sparsity), budgets


def _budgets(model: ModelConfig, values: Mapping[str, Any]) -> Any:
    enabled, budgets = values["sparse_attention_enabled"], values["sparse_attention_config"]
    if enabled is not None and not checks.boolean(f"{_NAME}.sparse_attention_enabled", enabled):
        return None
    if budgets is None and (path := model.files.find(_BUDGETS_FILE)):
        budgets = parse_json(path)
    if enabled and not budgets:
        raise CheckpointError(f"sparse_attention_enabled needs the model's {_BUDGETS_FILE}.")
    return budgets


def _pairs(budgets: Any, layer: int, heads: int) -> list[tuple[int, int]]:
    """They are stored as a list of layers, each {"head": [kind, columns, diagonals, recall]}."""
    try:
        entries = [budgets[layer][str(head)] for head in range(heads)]
        for entry in entries:
            checks.choice("A pattern", entry[0], ["vertical_and_slash"])
        sizes = [
            [checks.integer("A budget", entry[i], 0, 2**30) for i in (1, 2)] for entry in entries
        ]
    except (LookupError, TypeError, ValueError) as error:
        raise CheckpointError(
            f'{_BUDGETS_FILE} must give ["vertical_and_slash", columns, diagonals] for each of the '
            f"{heads} heads of layer {layer}, and fails with: {error}"
        ) from error
    return [(columns, diagonals) for columns, diagonals in sizes]
