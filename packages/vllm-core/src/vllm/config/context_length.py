"""`max_model_len` from the model's config. The KV cache's size may lower it later."""

import logging
from typing import Any

from vllm import checks
from vllm.exceptions import VLLMValidationError

logger = logging.getLogger(__name__)

_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_UNSTATED_LENGTH = 2048


def resolve_max_model_len(hf_config: Any, requested: int | None) -> int:
    lengths = _model_lengths(hf_config)
    if lengths is None:
        if requested is None:
            logger.warning("The model states no context length. Using %d.", _UNSTATED_LENGTH)
        return requested or _UNSTATED_LENGTH
    default, limit = lengths
    if requested is not None and requested > limit:
        problem = f"max_model_len is {requested}, but the model is made for {limit} tokens."
        if not checks.env_flag("VLLM_ALLOW_LONG_MAX_MODEL_LEN"):
            raise VLLMValidationError(
                f"{problem} Lower it, or set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 to go on regardless.",
                parameter="max_model_len",
                value=requested,
            )
        logger.warning("%s Output past that may be nonsense.", problem)
    return requested or default


def _model_lengths(hf_config: Any) -> tuple[int, int] | None:
    """The default length, and the most that may be asked for."""
    key = next((key for key in _LENGTH_KEYS if getattr(hf_config, key, None)), None)
    if key is None or getattr(hf_config, key) == -1:  # Transformers' mark for no limit.
        return None
    length = checks.integer(key, getattr(hf_config, key), 1)
    rope = getattr(hf_config, "rope_parameters", None) or {}
    kind = rope.get("rope_type")
    if kind not in ("linear", "yarn", "dynamic") or rope.get("factor") is None:
        return length, length
    factor = checks.number("The RoPE scaling's factor", rope["factor"], 0, open_low=True)
    base = rope.get("original_max_position_embeddings", length) if kind == "yarn" else length
    scaled = int(base * factor)
    return (length, max(length, scaled)) if kind == "dynamic" else (scaled, scaled)
