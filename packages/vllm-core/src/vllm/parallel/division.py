"""Checking that a model can be sharded as asked, with no weights and before any rank starts."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch

from vllm import checks
from vllm.cache.sizing import format_bytes
from vllm.config import EngineConfig
from vllm.exceptions import VLLMValidationError
from vllm.layers.attention import Attention
from vllm.layers.experts import Experts
from vllm.layers.model import CausalLM, construct_model
from vllm.parallel.outline import Outline
from vllm.parallel.stages import Stage, pipeline_refusal
from vllm.parallel.tensor import TensorPlan, pattern, shard_model, stand_in_group
from vllm.plugins.kinds import FALLBACK_MODEL, PROPOSERS

logger = logging.getLogger(__name__)

_TENSOR, _PIPELINE = "tensor_parallel_size", "pipeline_parallel_size"
_MAX_RANKS = 128  # Of the sizes that a refusal lists.
_NOTABLE = 0.1  # If more of a model's weights are whole and used at each step, that is a warning.


def outline_of(model: CausalLM, config: EngineConfig, device: torch.device) -> Outline:
    with _following(config, _PIPELINE):
        return Outline(model, config.model_config.dtype, device)


@contextmanager
def _following(config: EngineConfig, name: str) -> Iterator[None]:
    """Refuses the argument `name` if the model's forward can't run without weights."""
    try:
        yield
    except Exception as error:  # A plugin's forward may fail in any way.
        cause = f"its forward can't be followed without weights ({type(error).__name__}: {error})"
        _refuse_model(config, name, cause)


def keep_first_rank(model: CausalLM, config: EngineConfig, device: torch.device) -> None:
    """Cut an unbound model down to what one rank has. It can be loaded, but not run."""
    parallel = config.parallel_config
    stages = parallel.pipeline_parallel_size
    outline = outline_of(model, config, device) if stages > 1 else None
    if parallel.tensor_parallel_size > 1:
        with _following(config, _TENSOR):
            shard_model(model, stand_in_group(0, parallel.tensor_parallel_size), config)
    if outline:
        Stage(0, stages, None, None).cut(model, outline, 1)


def check_division(config: EngineConfig, devices: int | None = None) -> None:
    """`devices` is how many there are, if that is known yet."""
    parallel, cpu = config.parallel_config, torch.device("cpu")
    sizes = [1]
    if parallel.tensor_parallel_size > 1:
        sizes = _check_ranks(config, devices)
    if parallel.pipeline_parallel_size > 1:
        _check_stages(config, outline_of(construct_model(config, cpu), config, cpu))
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


def _check_ranks(config: EngineConfig, devices: int | None) -> list[int]:
    """Returns the tensor-parallel sizes that work."""
    ranks = config.parallel_config.tensor_parallel_size
    model = construct_model(config, torch.device("cpu"))
    with _following(config, _TENSOR):
        plan = TensorPlan(model, config)
    has_experts = any(isinstance(layer, Experts) for layer in plan.sharded.values())
    if config.parallel_config.enable_expert_parallel and not has_experts:
        checks.refuse("enable_expert_parallel", True, f"off, as {_name(config)} has no experts")
    sizes = [n for n in range(1, (devices or _MAX_RANKS) + 1) if not plan.refusal(n)]
    if reason := plan.refusal(ranks):
        checks.refuse(_TENSOR, ranks, f"{_either(sizes)} here, as {_name(config)} has {reason}")
    if reasons := plan.check():
        logger.warning("%s can't be sharded as it declares: %s.", _name(config), reasons[0])
    _log_whole_layers(config, plan, wrongly_declared=bool(reasons))
    return sizes


def _log_whole_layers(config: EngineConfig, plan: TensorPlan, wrongly_declared: bool) -> None:
    if not (whole := plan.left_whole()):
        return
    dtype, sizes = config.model_config.dtype, Counter[str]()
    for name, count in whole.items():
        sizes[pattern(name)] += count * dtype.itemsize
    listed = ", ".join(
        f"{name} ({format_bytes(size) if size else 'its cache'})"
        for name, size in sizes.most_common()
    )
    message = (
        f"Every rank keeps these layers of {_name(config)} whole, {format_bytes(sizes.total())} "
        f"in {dtype}: {listed}."
    )
    attention = any(isinstance(plan.layers.get(name), Attention) for name in whole)
    in_steps = sum(count for name, count in whole.items() if name in plan.called)
    if wrongly_declared or attention or in_steps > _NOTABLE * plan.parameters().total():
        remedy = "A model shards them with ColumnParallelLinear and RowParallelLinear."
        logger.warning("%s %s", message, remedy)
    else:
        logger.info("%s", message)


def _refuse_devices(config: EngineConfig, devices: int, tensor_sizes: list[int]) -> NoReturn:
    parallel = config.parallel_config
    given = {name: getattr(parallel, name) for name in (_TENSOR, _PIPELINE, "data_parallel_size")}
    given = {name: size for name, size in given.items() if size > 1}
    remedies = []
    for name, size in given.items():
        if maximum := devices // (parallel.devices // size):
            fitting = _either(n for n in tensor_sizes if n <= maximum)
            sizes = fitting if name == _TENSOR else f"at most {maximum}"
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
