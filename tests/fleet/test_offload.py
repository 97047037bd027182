"""Offloading to host memory, for each kind of cache, and to disk."""

import errno
import os
import random
import stat

import pytest
import torch

from support.adapters import adapter
from support.checkpoints import checkpoint, copy_checkpoint, edit_tensors, random_prompts
from support.engines import greedy, start
from support.oracle import oracle
from vllm.exceptions import VLLMValidationError
from vllm.testing import ConnectorSuite, ModelCase
from vllm.testing.connectors import evict, settle
from vllm_distributed.connectors.disk import DiskCache

pytestmark = pytest.mark.thorough

OFFLOAD = {"device": "cpu", "kv_offloading_size": 0.01}
SMALL = {"block_size": 16, "max_model_len": 128, "num_gpu_blocks_override": 8}
WINDOWED = {"model_type": "mistral", "sliding_window": 24}
(PROMPT,) = random_prompts(100)


class OnFamily(ConnectorSuite):
    arguments = OFFLOAD

    @pytest.fixture(scope="class")
    @classmethod
    def case(cls):
        return ModelCase(checkpoint(cls.family), oracle(checkpoint(cls.family)))


class TestFullAttention(ConnectorSuite):
    arguments = OFFLOAD


class TestWindowsBesideFullAttention(OnFamily):
    family = "gemma2"


class TestOnlyWindows(ConnectorSuite):
    arguments = OFFLOAD
    config = WINDOWED


class TestMLA(OnFamily):
    family = "deepseek-v3"


class TestFP8(OnFamily):
    family, tolerance = "llama", 1
    arguments = OFFLOAD | {"kv_cache_dtype": "fp8"}


class TestStateBesideAttention(OnFamily):
    family = "jamba"


class TestOnlyState(OnFamily):
    family = "mamba"
    arguments = OFFLOAD | {"num_gpu_blocks_override": 6, "max_num_seqs": 1}


class TestDraftTokens(OnFamily):
    family = "llama"
    arguments = OFFLOAD | {"spec_method": "ngram", "spec_tokens": 2}


class TestPipelineWhoseStagesKeepDifferentThings(OnFamily):
    family = "jamba"
    arguments = OFFLOAD | {"pipeline_parallel_size": 2}


@pytest.mark.parametrize("family", ["gemma2", "jamba"])
def test_answers_hold_when_every_tier_is_too_small(family, tmp_path):
    rng, stems = random.Random(0), random_prompts(*[110] * 6)
    tiers = {"kv_offloading_size": 2e-4, "kv_offloading_disk_size": 4e-4}
    steps = {"max_num_seqs": 4, "max_num_batched_tokens": 40, "async_scheduling": True}
    with start(
        checkpoint(family), **SMALL, **tiers, **steps, kv_offloading_disk_path=tmp_path
    ) as llm:
        for _ in range(5):
            prompts = [rng.choice(stems)[: rng.choice([20, 48, 75, 100])] for _ in range(8)]
            params = [greedy(rng.randint(1, 25), logprobs=1) for _ in prompts]
            for output in llm.generate(prompts, params, use_tqdm=False):
                oracle(checkpoint(family)).check(output)
        settle(llm)
        stats = llm.llm_engine.stats()
    assert stats.external_hits and stats.cache_usage == 0
    assert sum(file.stat().st_size for file in files(tmp_path)) <= 4e-4 * 2**30


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def on_disk(folder, model=None, **arguments):
    return start(model, **SMALL | OFFLOAD | {"kv_offloading_disk_path": folder} | arguments)


def cached(llm, model=None, tolerance=1e-3):
    (output,) = llm.generate([PROMPT], greedy(4, logprobs=1), use_tqdm=False)
    oracle(model or checkpoint()).check(output, tolerance)
    return output.num_cached_tokens


@pytest.fixture
def kept(tmp_path):
    with on_disk(tmp_path / "cache") as llm:
        assert cached(llm) == 0
    return tmp_path / "cache"


def test_a_restart_gets_disk_hits_wherever_the_model_lies(kept, tmp_path):
    with on_disk(kept, copy_checkpoint(tmp_path / "moved")) as llm:
        assert cached(llm) == 96
        llm.sleep()
        llm.wake_up()
        assert cached(llm) == 96


def test_only_its_user_can_read_the_disk_tier(kept):
    (folder,) = kept.iterdir()
    assert {stat.S_IMODE(path.stat().st_mode) for path in files(kept)} == {0o600}
    folder.chmod(0o777)
    on_disk(kept).llm_engine.close()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    folder.symlink_to(folder.rename(kept / "elsewhere"))
    with pytest.raises(VLLMValidationError, match="private folder"):
        on_disk(kept)


def test_other_weights_or_settings_are_a_miss(kept, tmp_path):
    with edit_tensors(model := copy_checkpoint(tmp_path / "edited")) as tensors:
        tensors["model.layers.0.self_attn.k_proj.weight"][5, 7] += 1
    with on_disk(kept, model) as llm:
        assert cached(llm, str(model)) == 0
    for arguments in {"kv_cache_dtype": "fp8"}, {"hf_overrides": {"rms_norm_eps": 2e-6}}:
        with on_disk(kept, **arguments) as llm:
            assert cached(llm, tolerance=1) == 0
    with on_disk(kept) as llm:
        assert cached(llm) == 96


@pytest.mark.parametrize(
    "spoil",
    [
        lambda file, other: file.write_bytes(file.read_bytes()[:-9]),
        lambda file, other: file.write_bytes(b"\1" * 4 + file.read_bytes()[4:]),
        lambda file, other: file.write_bytes(other.read_bytes()),
        lambda file, other: file.unlink(),
    ],
    ids=["cut off", "damaged", "another block's", "gone"],
)
def test_a_bad_file_is_a_miss_and_is_written_again(kept, spoil):
    with on_disk(kept) as llm:
        spoil(*files(kept)[:2])
        assert cached(llm) < 96
    with on_disk(kept) as llm:
        assert cached(llm) == 96


def test_a_reset_empties_the_disk(kept):
    with on_disk(kept) as llm:
        assert llm.reset_prefix_cache()
        assert not files(kept)


def test_a_full_disk_only_turns_the_tier_off(tmp_path, monkeypatch, caplog):
    def full(self, name, mode):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(DiskCache, "_open", full)
    with on_disk(tmp_path) as llm:
        assert cached(llm) == 0
        evict(llm)
        assert cached(llm) == 96
    assert caplog.text.count("No space left") == 1
    assert not files(tmp_path)


def test_updated_weights_neither_find_nor_store_the_checkpoints_blocks(kept, tmp_path):
    name = "model.layers.0.self_attn.k_proj.weight"
    with edit_tensors(model := copy_checkpoint(tmp_path / "edited")) as tensors:
        tensors[name] = updated = tensors[name] * -2
    before = {file: file.read_bytes() for file in files(kept)}
    with on_disk(kept) as llm:
        assert cached(llm) == 96
        llm.collective_rpc("load_weights", args=([(name, updated)],))
        assert cached(llm, str(model)) == 0
        evict(llm)
        assert cached(llm, str(model)) == 96  # From host memory.
    assert {file: file.read_bytes() for file in files(kept)} == before


def test_host_memory_outlasts_a_sleep():
    with start(**SMALL | OFFLOAD) as llm:
        assert cached(llm) == 0
        llm.sleep()
        llm.wake_up()
        assert cached(llm) == 96


def test_an_adapters_blocks_are_its_own(kept):
    request, reference = adapter()
    with on_disk(kept, enable_lora=True) as llm:
        for hit in 0, 96:
            (output,) = llm.generate([PROMPT], greedy(4, logprobs=1), lora_request=request)
            reference.check(output)
            assert output.num_cached_tokens == hit
            evict(llm)
        assert cached(llm) == 96


def test_blocks_of_a_request_that_overflows_are_in_no_tier(tmp_path):
    with edit_tensors(model := copy_checkpoint(tmp_path / "poisoned")) as tensors:
        tensors["model.embed_tokens.weight"][3] = torch.nan
        tensors["lm_head.weight"][3] = 0
    with on_disk(tmp_path / "cache", model) as llm:
        assert llm.generate([[*PROMPT, 3]], greedy(4))[0].error is not None
        evict(llm)
        assert cached(llm, str(model)) == 0
