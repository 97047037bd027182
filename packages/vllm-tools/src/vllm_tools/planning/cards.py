"""Finds the card to plan for, and a platform that stands in for it."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch

from vllm.api import (
    PLATFORMS,
    CacheConfig,
    Card,
    Platform,
    PlatformDefaults,
    PluginError,
    checks,
    choose_platform,
)


def named_card(name: str) -> Card:
    """Case and punctuation don't count."""
    cards: list[Card] = []
    for platform in PLATFORMS.names():
        with suppress(PluginError):
            cards += PLATFORMS.load(platform).cards
    for card in cards:
        if _plain(card.name) == _plain(name):
            return card
    checks.refuse("--card", name, f"one of {', '.join(card.name for card in cards)}")


def local_card(device: str) -> Card:
    """With the speeds that PyTorch reaches on it."""
    platform = PLATFORMS.load(choose_platform(None if device == "auto" else device))()
    try:
        card = platform.card()
        memory = torch.ones(min(2**28, card.memory // 16), device=platform.device)
        dtypes = {torch.float32, platform.auto_dtype(torch.bfloat16)}
        flops = max(_flops(platform.device, dtype) for dtype in dtypes)
        return replace(card, bandwidth=memory.nbytes / _seconds(memory.sum), flops=flops)
    finally:
        platform.close()


def stand_in(card: Card) -> type[Platform]:
    class StandIn(Platform):
        priority = -1
        device = torch.device("meta")

        @classmethod
        def defaults(cls, serving: bool) -> PlatformDefaults:
            return card.defaults

        @classmethod
        def auto_dtype(cls, checkpoint_dtype: torch.dtype) -> torch.dtype:
            return card.float32_as if checkpoint_dtype == torch.float32 else checkpoint_dtype

        @classmethod
        def device_count(cls) -> int:
            return 1024

        def lacks(self, dtype: torch.dtype) -> bool:
            return dtype in card.lacks

        def cache_budget(self, config: CacheConfig, run_largest_step: Callable[[], None]) -> int:
            raise PluginError("A card that is only planned for can't run a model.")

    return StandIn


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _flops(device: torch.device, dtype: torch.dtype) -> float:
    for side in 256, 512, 1024, 2048, 4096, 8192:
        square = torch.randn(side, side, device=device).to(dtype)
        if (seconds := _seconds(torch.mm, square, square)) > 0.01:  # Long enough to tell.
            break
    return 2 * side**3 / seconds


def _seconds(work: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> float:
    times = []
    for _ in range(4):
        started = time.perf_counter()
        work(*inputs).flatten()[0].item()
        times.append(time.perf_counter() - started)
    return min(times)
