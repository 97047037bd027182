"""Checking that a model can be divided as asked, with no weights and before any rank starts."""

import logging
from collections.abc import Iterable
from types import SimpleNamespace
from typing import NoReturn

import torch

from vllm import checks
from vllm.config import EngineConfig
from vllm.exceptions import VLLMValidationError
from vllm.layers.model import CausalLM, construct_model
from vllm.parallel.outline import Outline
from vllm.parallel.stages import Stage, pipeline_refusal
from vllm.parallel.tensor import TensorPlan
from vllm.plugins.kinds import FALLBACK_MODEL, PROPOSERS
from vllm.sharding.group import Group

logger = logging.getLogger(__name__)

_TENSOR, _PIPELINE = "tensor_parallel_size", "pipeline_parallel_size"
_MOST_RANKS = 128  # Of the sizes that a refusal lists.


def outline_of(model: CausalLM, config: EngineConfig, device: torch.device) -> Outline:
    name = _TENSOR if config.parallel_config.tensor_parallel_size > 1 else _PIPELINE
    if config.model_config.architecture == FALLBACK_MODEL:
        _refuse_model(config, name, "it runs on Transformers' own code")
    try:
        return Outline(model, config.model_config.dtype, device)
    except Exception as error:  # A plugin's forward may fail in any way.
        cause = f"its forward can't be followed without weights ({type(error).__name__}: {error})"
        _refuse_model(config, name, cause)


def keep_first_rank(model: CausalLM, config: EngineConfig, device: torch.device) -> None:
    """Cut an unbound model down to what one rank has. It can be loaded, but not run."""
    parallel, outline = config.parallel_config, outline_of(model, config, device)
    if (size := parallel.tensor_parallel_size) > 1:
        nobody = SimpleNamespace(rank=lambda: 0, size=lambda: size, name=str)
        TensorPlan(outline).apply(model, Group(nobody), config)
    if parallel.pipeline_parallel_size > 1:
        Stage(0, parallel.pipeline_parallel_size, None, None).cut(model, outline, 1)


def check_division(config: EngineConfig, devices: int | None = None) -> None:
    """`devices` is how many there are, if that is known yet."""
    parallel, cpu = config.parallel_config, torch.device("cpu")
    sizes = [1]
    if parallel.world_size > 1:
        outline = outline_of(construct_model(config, cpu), config, cpu)
        if parallel.pipeline_parallel_size > 1:
            _check_stages(config, outline)
        if parallel.tensor_parallel_size > 1:
            sizes = _check_ranks(config, TensorPlan(outline), devices)
    if devices is not None and parallel.devices > devices:
        _refuse_devices(config, devices, sizes)


def _check_stages(config: EngineConfig, outline: Outline) -> None:
    stages = config.parallel_config.pipeline_parallel_size
    speculation = config.speculative_config
    if speculation and PROPOSERS.load(speculation.method).reads_target:
        expected = f"1 with the speculative method {speculation.method}, which reads several stages"
        checks.refuse(_PIPELINE, stages, expected)
    if reason := pipeline_refusal(outline):
        _refuse_model(config, _PIPELINE, reason)
    if stages > (layers := len(outline.block_calls)):
        checks.refuse(_PIPELINE, stages, f"from 1 to {layers}, the layers of {_name(config)}")


def _check_ranks(config: EngineConfig, plan: TensorPlan, devices: int | None) -> list[int]:
    """Returns the tensor-parallel sizes that work."""
    ranks = config.parallel_config.tensor_parallel_size
    whole_experts = config.parallel_config.enable_expert_parallel
    if not (plan.attentions or plan.regions or plan.experts):
        _refuse_model(config, _TENSOR, "none of its layers can be divided")
    if whole_experts and not plan.experts:
        checks.refuse("enable_expert_parallel", True, f"off, as {_name(config)} has no experts")
    sizes = [
        n for n in range(1, (devices or _MOST_RANKS) + 1) if not plan.refusal(n, whole_experts)
    ]
    if reason := plan.refusal(ranks, whole_experts):
        checks.refuse(_TENSOR, ranks, f"{_either(sizes)} here, as {_name(config)} has {reason}")
    if plan.whole_attentions:
        logger.warning(
            "Every rank keeps all heads of %d attention layers, as %s does more than act on each "
            "feature between those layers and their products.",
            *(plan.whole_attentions, _name(config)),
        )
    return sizes


def _refuse_devices(config: EngineConfig, devices: int, tensor_sizes: list[int]) -> NoReturn:
    parallel = config.parallel_config
    given = {name: getattr(parallel, name) for name in (_TENSOR, _PIPELINE, "data_parallel_size")}
    given = {name: size for name, size in given.items() if size > 1}
    remedies = []
    for name, size in given.items():
        if most := devices // (parallel.devices // size):
            fitting = _either(n for n in tensor_sizes if n <= most)
            sizes = fitting if name == _TENSOR else f"at most {most}"
            remedies.append(f"a {name} of {sizes}")
    asked = " with ".join(f"{name}={size}" for name, size in given.items())
    remedy = " or ".join(remedies) or f"sizes whose product is at most {devices}"
    place = "Ray's cluster has" if config.device_config.executor == "ray" else "this machine has"
    raise VLLMValidationError(
        f"{asked} needs {parallel.devices} devices, and {place} {devices}. Use {remedy}, or add "
        "machines through distributed_executor_backend='ray'.",
        parameter=next(iter(given)),
    )


def _either(sizes: Iterable[int]) -> str:
    return " or ".join(", ".join(map(str, sizes)).rsplit(", ", 1))


def _name(config: EngineConfig) -> str:
    model = config.model_config
    if model.architecture != FALLBACK_MODEL:
        return model.architecture
    return (model.hf_config.architectures or [model.hf_config.model_type])[0]


def _refuse_model(config: EngineConfig, parameter: str, reason: str) -> NoReturn:
    raise VLLMValidationError(
        f"{parameter} must be 1 for {_name(config)}, as {reason}. data_parallel_size works with "
        "any model.",
        parameter=parameter,
    )
