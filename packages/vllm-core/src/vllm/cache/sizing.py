"""How many KV cache blocks each group gets."""

import logging
from bisect import bisect_right
from dataclasses import replace

from vllm.cache.spec import CacheGroup, CacheLayout, Retention
from vllm.config import EngineConfig
from vllm.exceptions import NotEnoughMemoryError

logger = logging.getLogger(__name__)

_MIN_SLOTS = 2  # A sequence's own, and the snapshot that it starts from.
_SNAPSHOTS = 4  # For each sequence: up to three in its prompt, and one in its output.
_MIN_CONVERSATIONS = 16  # Whose snapshots are worth keeping, however few run at once.


def plan_cache(
    config: EngineConfig,
    block_bytes: dict[Retention, int],
    budget: int,
    slot_bytes: int = 0,
    cross_bytes: int = 0,
) -> CacheLayout:
    """Each group holds one sequence of full length, and the rest of `budget` is shared evenly.

    `block_bytes` is one block's size over all of a group's layers, and `slot_bytes` one
    sequence's recurrent state. Slots take at most half of the rest from the groups.
    `cross_bytes` is one encoder input's KV. Each slot for one gets room for a whole sequence too.
    """
    model, scheduler = config.model_config, config.scheduler_config
    size, override = config.cache_config.block_size, config.cache_config.num_gpu_blocks_override

    def min_blocks(length: int) -> list[int]:
        chunk = scheduler.step_tokens(length)
        return [retention.max_blocks(length, chunk, size) for retention in block_bytes]

    def min_bytes(length: int) -> int:
        pairs = zip(min_blocks(length), block_bytes.values(), strict=True)
        return sum(blocks * each for blocks, each in pairs) + _MIN_SLOTS * slot_bytes + cross_bytes

    def fits(length: int) -> bool:
        if override:
            return all(blocks <= override for blocks in min_blocks(length))
        return min_bytes(length) <= budget

    requested = model.max_model_len
    length = bisect_right(range(1, requested + 1), False, key=lambda length: not fits(length))
    if length < requested:
        room = override * sum(block_bytes.values()) if override else max(budget, 0)
        sizes = (
            f"{requested} tokens need {format_bytes(min_bytes(requested))} of KV cache, and the "
            f"{format_bytes(room)} available hold {length}"
        )
        if slot_bytes and not override:
            sizes += (
                f". Recurrent state takes {format_bytes(_MIN_SLOTS * slot_bytes)} at any length"
            )
            if not length:
                sizes += f", so one token needs kv_cache_memory_bytes={min_bytes(1)}"
        remedy = "Give the cache more with gpu_memory_utilization or kv_cache_memory_bytes"
        if override:
            remedy = "Raise num_gpu_blocks_override"
        if not length:
            raise NotEnoughMemoryError(f"{sizes}. {remedy}, or use a smaller model.")
        if not model.shrink_to_fit:
            raise NotEnoughMemoryError(f"max_model_len: {sizes}. {remedy}, or lower max_model_len.")
        logger.warning("Lowering max_model_len to %d: %s. %s.", length, sizes, remedy)

    rest, slots = budget - min_bytes(length), 0
    cross_slots = 0
    if cross_bytes:
        cross_slots = min(scheduler.max_num_seqs, 1 + max(rest, 0) // min_bytes(length))
        rest -= (cross_slots - 1) * cross_bytes
        if cross_slots < scheduler.max_num_seqs:
            logger.info(
                "Cross-attention takes %s a request, so %d can run at once.",
                format_bytes(cross_bytes),
                cross_slots,
            )
    if slot_bytes:
        # With draft tokens, a sequence also has a state to roll back to.
        useful = scheduler.max_num_seqs * (2 if config.speculative_config else 1)
        if config.cache_config.enable_prefix_caching:
            useful += _SNAPSHOTS * max(scheduler.max_num_seqs, _MIN_CONVERSATIONS)
        affordable = _MIN_SLOTS + (rest // 2 if block_bytes else rest) // slot_bytes
        slots = max(_MIN_SLOTS, min(override or affordable, useful))
        rest -= (slots - _MIN_SLOTS) * slot_bytes
        if not override and (lacking := scheduler.max_num_seqs - slots) > 0:
            logger.info(
                "Recurrent state takes %s a sequence, so %d can run at once. For max_num_seqs=%d, "
                "the cache would need %s more.",
                format_bytes(slot_bytes),
                slots,
                scheduler.max_num_seqs,
                format_bytes(lacking * slot_bytes * (2 if block_bytes else 1)),
            )
    spare = rest // (sum(block_bytes.values()) or 1)
    max_blocks = scheduler.max_num_seqs * -(-length // size)
    if model.pooling and model.pooling.whole_prompts:  # Only two steps' prompts hold blocks.
        max_blocks = min(
            max_blocks, 2 * scheduler.step_tokens(length) // size + scheduler.max_num_seqs
        )
    groups = (
        CacheGroup(retention, override or min(minimum + spare, max_blocks))
        for retention, minimum in zip(block_bytes, min_blocks(length), strict=True)
    )
    return CacheLayout(
        tuple(groups), size, length, slots, cross_slots=cross_slots, rows=cross_slots
    )


def plan_own_cache(config: EngineConfig, token_bytes: int, budget: int) -> CacheLayout:
    """For a model that keeps one request's past itself. Nothing is set aside, but it must fit."""
    block_bytes = {Retention(): token_bytes * config.cache_config.block_size}
    return replace(plan_cache(config, block_bytes, budget), groups=(), rows=1)


def format_bytes(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**28 else f"{count / 2**20:.2f} MiB"
