"""Gives a runner the features that its model and its config call for."""

from collections.abc import Sequence

from vllm.config import EngineConfig
from vllm.encoders.feature import load_encoders
from vllm.layers.model import CausalLM
from vllm.lora.device import DeviceAdapters
from vllm.ops.base import OpBinder
from vllm.platform import Platform
from vllm.pooling.pooler import Pooler
from vllm.runner.cache import DeviceCache
from vllm.runner.feature import RunnerFeature
from vllm.runner.peers import Peers
from vllm.runner.prompt_scoring import PromptScoring
from vllm.runner.rope import load_rope_switch
from vllm.runner.runner import Runner
from vllm.sampler.sampler import Sampler
from vllm.speculation.drafter import load_drafter
from vllm.speculation.features import Drafting, Verifying
from vllm.speculation.verifier import Verifier
from vllm.types.adapters import AdapterTargets


def assemble_runner(
    config: EngineConfig,
    platform: Platform,
    ops: OpBinder,
    model: CausalLM,
    *,
    extra_features: Sequence[RunnerFeature] = (),
    peers: Peers | None = None,
    first_stage: bool = True,
) -> Runner:
    """`model` is loaded, with `ops`. Only a pipeline's first stage runs a draft model."""
    drafter = None
    if config.speculative_config:
        sampler: Sampler
        sampler = verifier = Verifier(config, platform, ops)
        drafter = load_drafter(config, platform, ops, model, verifier, first_stage)
    else:
        sampler = Sampler(config, platform, ops)
    sampler.add_processors(model.logits_processors(config, platform))
    features = [
        DeviceAdapters(config, platform, ops) if config.lora_config else None,
        Verifying(config) if config.speculative_config else None,
        Drafting(drafter) if drafter else None,
        load_encoders(config, platform, model),
        load_rope_switch(config, model),
        Pooler(config, platform, model) if config.model_config.pooling else PromptScoring(),
        *extra_features,
    ]
    return Runner(
        config,
        platform,
        ops,
        model=model,
        cache=DeviceCache(config, platform, model, drafter.model if drafter else None),
        sampler=sampler,
        features=[each for each in features if each is not None],
        peers=peers or Peers(),
        draft_model=drafter.model if drafter else None,
    )


def adapter_targets(runner: Runner) -> AdapterTargets | None:
    adapters = runner.feature(DeviceAdapters)
    return adapters.targets if adapters else None
