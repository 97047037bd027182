"""A platform keeps its contract, and runs each kind of model."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pytest
import torch

from vllm.config import CacheConfig
from vllm.platform import Platform
from vllm.plugins.choice import choose_platform
from vllm.plugins.kinds import PLATFORMS
from vllm.testing.case import ModelCase, random_prompts


class OnPlatform:
    """For suites that need a device. Set `device`, or override the fixture `platform`."""

    device: ClassVar[str] = "auto"  # A platform's name.

    @pytest.fixture
    def platform(self) -> Iterator[Platform]:
        name = choose_platform(None if self.device == "auto" else self.device)
        with closing(PLATFORMS.load(name)()) as platform:
            yield platform


class PlatformSuite(OnPlatform):
    """Set `device`."""

    arguments: ClassVar[Mapping[str, Any]] = {}  # For every engine.
    tolerance: ClassVar[float] = 1e-3  # On logprobs.
    prompt_lengths: ClassVar[tuple[int, ...]] = (70, 17, 1)
    # Between them, they use every op that text needs.
    models: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "windowed": {
            **{"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
            **{"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
        },
        "learned positions": {"model_type": "gpt2"},
        "recurrent": {
            **{"model_type": "jamba", "attn_layer_period": 2, "attn_layer_offset": 1},
            **{"num_experts": 4, "use_mamba_kernels": False},
        },
        "latent": {
            **{"model_type": "deepseek_v3", "num_key_value_heads": 4, "first_k_dense_replace": 1},
            **{"q_lora_rank": 48, "kv_lora_rank": 32, "v_head_dim": 24},
            **{"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "moe_intermediate_size": 48},
            **{"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2},
        },
    }

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "config" in metafunc.fixturenames:
            metafunc.parametrize("config", list(self.models.values()), ids=list(self.models))

    def test_copies(self, platform: Platform) -> None:
        array = np.arange(6, dtype=np.int32)
        room = torch.zeros(6, dtype=torch.int32, device=platform.device)
        fresh = platform.upload(array)
        platform.upload(array, out=room)
        array[:] = -1  # The caller may reuse it at once.
        for tensor in fresh, room:
            assert platform.download(tensor)().tolist() == list(range(6))

    def test_the_cache_budget(self, platform: Platform) -> None:
        assert platform.cache_budget(CacheConfig(block_size=16), lambda: None) > 0
        asked = CacheConfig(block_size=16, kv_cache_memory_bytes=3 * 2**20)
        assert platform.cache_budget(asked, lambda: None) == asked.kv_cache_memory_bytes

    def test_a_model(self, config: Mapping[str, Any], tmp_path: Path) -> None:
        """Prompts come in chunks beside decoding requests, and steps overlap and are replayed."""
        arguments = {"device": self.device, "max_num_batched_tokens": 20, "max_num_seqs": 2}
        arguments |= {"async_scheduling": True, "max_cudagraph_capture_size": 32, **self.arguments}
        case = ModelCase.tiny(
            tmp_path, config, new_tokens=4, tolerance=self.tolerance, arguments=arguments
        )
        with case.start() as llm:
            case.check(llm, random_prompts(*self.prompt_lengths))
            self.check_kernels(llm.llm_engine.info.kernels)

    def check_kernels(self, lines: tuple[str, ...]) -> None:
        """Override it to assert which kernels a model got, from the lines of `vllm plugins`."""
