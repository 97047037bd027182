"""`sleep` and `wake_up`. tests/gpu/test_training.py has those of a GPU's memory."""

import weakref
from pathlib import Path

import psutil
import pytest

from support.adapters import adapter
from support.checkpoints import checkpoint, copy_checkpoint, random_prompts
from support.engines import complete, drain, greedy, start
from support.oracle import oracle
from support.ranks import in_threads
from support.reloading import disturbed, tensors_of
from support.speculation import counts
from support.training import NORM, Moving, generate
from vllm.exceptions import (
    CheckpointError,
    EngineAsleepError,
    EngineDeadError,
    NotEnoughMemoryError,
    PluginError,
    WeightsUnavailableError,
)
from vllm.plugins.kinds import PLATFORMS

PROMPTS = random_prompts(40, 7)


@pytest.mark.parametrize(
    "arguments",
    [
        {"async_scheduling": True},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
        {"pipeline_parallel_size": 2},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_it_wakes_with_the_same_answers_and_its_counts(arguments, monkeypatch):
    in_threads(monkeypatch)
    with start(enable_sleep_mode=True, **arguments) as llm:
        for level in 1, 2:
            llm.generate(PROMPTS, greedy(), use_tqdm=False)
            llm.sleep(level)
            llm.sleep(level)
            steps = llm.llm_engine.stats().steps
            assert llm.llm_engine.is_sleeping()
            with pytest.raises(EngineAsleepError, match="asleep"):
                llm.generate(PROMPTS, greedy(), use_tqdm=False)
            llm.wake_up(["weights" if level == 1 else "kv_cache"])  # A request wakes the rest.
            assert llm.llm_engine.stats().steps == steps > 0
            for output in llm.generate(PROMPTS, greedy(), use_tqdm=False):
                assert output.num_cached_tokens == 0
                oracle(checkpoint()).check(output)


def test_an_adapter_is_put_on_the_device_again():
    request, peft = adapter()
    with start(enable_lora=True) as llm:
        for _ in range(2):
            peft.check(llm.generate(PROMPTS[:1], greedy(), lora_request=request)[0])
            llm.sleep()
            llm.wake_up()


def test_refusals_lose_nothing(tmp_path):
    with start(copy_checkpoint(tmp_path)) as llm:
        llm.llm_engine.add_request("open", "hello", greedy(3))
        for call, cause in (
            (llm.sleep, "unfinished"),
            (lambda: llm.sleep(3), "level"),
            (lambda: llm.wake_up(["all"]), "tags"),
        ):
            with pytest.raises(ValueError, match=cause):
                call()
        expected = drain(llm.llm_engine)[-1].outputs[0].token_ids
        llm.sleep(2)
        weights = Path(tmp_path, "model.safetensors")
        away = weights.rename(tmp_path / "away")
        with pytest.raises(CheckpointError):
            llm.wake_up()
        away.rename(weights)
        llm.wake_up()
        assert complete(llm, "hello", greedy(3)).token_ids == expected
        llm.sleep()
    with pytest.raises(EngineDeadError):
        llm.wake_up()


@pytest.fixture
def moving(monkeypatch):
    monkeypatch.setitem(PLATFORMS._claims, "moving", [])
    PLATFORMS.register("moving", Moving)


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["llama-tied-biased", "deepseek-v3", "jamba"])
@pytest.mark.parametrize("device", ["cpu", "moving"])
def test_waking_never_goes_back_to_the_files_after_an_update(device, family, moving, tmp_path):
    new, expected = tensors_of(checkpoint(family)), oracle(checkpoint(family))
    with start(disturbed(tmp_path, family), device=device) as llm:
        llm.load_weights(new)
        llm.sleep(1)
        with pytest.raises(EngineAsleepError, match="wake_up"):
            llm.load_weights(new)
        llm.wake_up()
        expected.check(generate(llm))

        llm.sleep(2)
        llm.wake_up(["weights"])
        assert llm.llm_engine.is_sleeping()
        kept = max(new, key=lambda name: new[name].numel())
        llm.load_weights({name: new[name] for name in new.keys() - {kept}})
        llm.wake_up(["kv_cache"])
        assert not llm.llm_engine.is_sleeping()
        with pytest.raises(WeightsUnavailableError, match=rf"sleep\(level=2\).*{kept}"):
            generate(llm)
        llm.load_weights({kept: new[kept]})
        expected.check(generate(llm))


@pytest.mark.thorough
def test_a_draft_model_and_kept_requests_outlast_level_2(moving):
    draft = {"model": checkpoint(), "num_speculative_tokens": 2, "adaptive": False}
    with start(device="moving", speculative_config=draft) as llm:
        engine = llm.llm_engine
        engine.add_request("open", PROMPTS[0], greedy(20, logprobs=1))
        engine.step(), engine.step()
        llm.sleep(2, mode="keep")
        llm.wake_up()
        oracle(checkpoint()).check(drain(engine)[-1])
        assert counts(llm)["accepted_tokens"] == counts(llm)["draft_tokens"] > 0


@pytest.mark.thorough
def test_a_full_device_loses_no_update(moving, monkeypatch):
    with start(device="moving") as llm:
        monkeypatch.setattr(Moving, "full", True)
        llm.sleep()
        llm.wake_up()  # It starts again, with a cache that fits.
        llm.load_weights({NORM: -tensors_of(checkpoint())[NORM]})
        expected = generate(llm).outputs[0].token_ids
        llm.sleep()
        with pytest.raises(NotEnoughMemoryError):
            llm.wake_up()
        monkeypatch.setattr(Moving, "full", False)
        llm.wake_up()
        assert generate(llm).outputs[0].token_ids == expected


@pytest.mark.thorough
def test_a_platform_that_cannot_release_closes_unless_it_was_updated(moving, monkeypatch):
    monkeypatch.setattr(Moving, "can_release", False)
    with start(device="moving") as llm:
        executor = weakref.ref(llm.llm_engine._engine._executor)
        llm.sleep()
        assert executor() is None
        llm.wake_up(["weights"])
        oracle(checkpoint()).check(generate(llm))
        llm.load_weights({})
        with pytest.raises(PluginError, match="would lose"):
            llm.sleep()


@pytest.mark.thorough
def test_a_cpu_gets_its_pages_back():
    sizes = {"hidden_size": 1024, "intermediate_size": 4096}  # 100 MB of MLPs.
    with start(load_format="dummy", hf_overrides=sizes) as llm:
        awake = psutil.Process().memory_info().rss
        llm.sleep(2)
        assert psutil.Process().memory_info().rss < awake - 90e6
