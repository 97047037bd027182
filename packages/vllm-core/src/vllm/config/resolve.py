"""From `EngineArgs`, the checkpoint and the platform, to a frozen config."""

import os
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import Any, TypeVar

import torch

from vllm import checks
from vllm.config import (
    CacheConfig,
    DeviceConfig,
    EngineConfig,
    LoRAConfig,
    MediaConfig,
    ModelConfig,
    ParallelConfig,
    RequestLimits,
    SchedulerConfig,
)
from vllm.config.args import DTYPES, EngineArgs
from vllm.config.context_length import resolve_max_model_len
from vllm.config.environment import check_batch_invariance, check_model_source
from vllm.config.formats import named_format
from vllm.config.generation import resolve_generation
from vllm.config.hub import ModelFiles
from vllm.config.media import media_settings
from vllm.config.pooling import resolve_pooling
from vllm.config.pretrained import find_architecture, load_hf_config
from vllm.config.single_file import SingleFile
from vllm.config.speculative import check_speculative, resolve_speculative
from vllm.config.structured import resolve_structured_outputs
from vllm.exceptions import CheckpointError
from vllm.plugins.choice import choose_platform
from vllm.plugins.kinds import (
    ATTENTION_BACKENDS,
    EXECUTORS,
    MODELS,
    PLATFORMS,
    QUANTIZATION_METHODS,
    WEIGHT_LOADERS,
)
from vllm.plugins.registry import Registry

T = TypeVar("T")


def resolve_engine_config(args: EngineArgs, serving: bool) -> EngineConfig:
    platform = _platform(args)
    kind = PLATFORMS.load(platform)
    defaults = dict(vars(kind.defaults(serving)))
    if backend := _attention_backend(args):
        preferred = ATTENTION_BACKENDS.load(backend).block_size
        defaults["block_size"] = preferred or defaults["block_size"]
    parallel = _fill(ParallelConfig, args)
    executor = "ray" if args.worker_use_ray else "mp" if parallel.world_size > 1 else kind.executor
    device_config = _fill(
        DeviceConfig,
        args,
        platform=platform,
        executor=_installed(EXECUTORS, args.distributed_executor_backend or executor),
        attention_backend=backend,
    )
    resolve_model = partial(resolve_model_config, platform=platform)
    model_config = resolve_model(args)
    if model_config.pooling and model_config.pooling.whole_prompts:
        args = replace(args, enable_prefix_caching=False, enable_chunked_prefill=False)
    config = EngineConfig(
        model_config=model_config,
        cache_config=_fill(CacheConfig, args, defaults),
        scheduler_config=_fill(SchedulerConfig, args, defaults, policy=args.scheduling_policy),
        device_config=device_config,
        parallel_config=parallel,
        limits=_fill(RequestLimits, args, _limits_from_environment()),
        lora_config=_lora(args) if args.enable_lora else None,
        speculative_config=resolve_speculative(args, model_config, resolve_model),
        media_config=_fill(MediaConfig, args, **media_settings(args)),
        structured_outputs_config=resolve_structured_outputs(args),
    )
    check_batch_invariance(config)
    if parallel.devices > 1:
        EXECUTORS.load(device_config.executor).check_parallel(config)
    return config


def model_free_checks(args: EngineArgs) -> list[Callable[[], object]]:
    """The steps of `resolve_engine_config` that need neither the model's files nor a device."""
    device = args.device.removesuffix(":0")
    executor = args.distributed_executor_backend or ("ray" if args.worker_use_ray else None)
    plugins = [
        (PLATFORMS, None if device == "auto" else device),
        (EXECUTORS, executor),
        (WEIGHT_LOADERS, args.load_format),
        (QUANTIZATION_METHODS, args.quantization),
    ]
    return [
        *(partial(_load, registry, name) for registry, name in plugins if name),
        partial(named_format, "config_format", args.config_format),
        partial(named_format, "tokenizer_mode", args.tokenizer_mode),
        lambda: (backend := _attention_backend(args)) and ATTENTION_BACKENDS.load(backend),
        lambda: args.enable_lora and _lora(args),
        partial(check_model_source, args.model),
        partial(check_speculative, args),
        partial(media_settings, args),
        partial(resolve_structured_outputs, args),
        _limits_from_environment,
    ]


def resolve_model_config(args: EngineArgs, platform: str | None = None) -> ModelConfig:
    load_format = _installed(WEIGHT_LOADERS, args.load_format)
    named_format("tokenizer_mode", args.tokenizer_mode)
    files = args.files
    model = files.name
    check_model_source(model)
    if single := SingleFile.find(files):
        if load_format not in ("auto", single.load_format):
            checks.refuse("load_format", load_format, f"auto or {single.load_format}, for a file")
        model, load_format = str(single.path), single.load_format
        files = ModelFiles(single.unpack(not (args.tokenizer or args.skip_tokenizer_init)))
    hf_config = load_hf_config(args, files)
    architecture = find_architecture(hf_config, args.model_impl)
    text_config = hf_config.get_text_config()
    if not getattr(text_config, "vocab_size", None):
        raise CheckpointError(f"The config.json of {args.model!r} must give a vocab_size.")
    default_sampling, eos_token_ids = resolve_generation(args, files, text_config)
    tokenizer = os.path.expanduser(args.tokenizer or files.name)
    same_source = tokenizer == files.name
    assert not isinstance(args.max_model_len, str)
    config = _fill(
        ModelConfig,
        args,
        model=model,
        hf_config=hf_config,
        architecture=architecture,
        vocab_size=text_config.vocab_size,
        dtype=_dtype(args, hf_config, architecture, platform or _platform(args)),
        max_model_len=resolve_max_model_len(text_config, args.max_model_len),
        shrink_to_fit=args.max_model_len is None,
        quantization=_quantization(args, hf_config),
        load_format=load_format,
        tokenizer=None if args.skip_tokenizer_init else tokenizer,
        tokenizer_revision=args.tokenizer_revision or (args.revision if same_source else None),
        default_sampling=default_sampling,
        eos_token_ids=eos_token_ids,
        served_model_name=_served_name(args.served_model_name or model),
    )
    return resolve_pooling(args, files, config)


def _fill(
    cls: type[T], args: EngineArgs, defaults: dict[str, Any] | None = None, **settled: Any
) -> T:
    """Each field from `settled`, or else the argument of its name, or else `defaults`."""
    given = {name: value for name, value in vars(args).items() if value is not None}
    values = (defaults or {}) | given | settled
    return cls(**{f.name: values[f.name] for f in fields(cls) if f.name in values})  # type: ignore[arg-type]


def _served_name(given: Any) -> str:
    names = [given] if isinstance(given, str) else checks.items("served_model_name", given)
    return checks.text("served_model_name", names[0])


def _lora(args: EngineArgs) -> LoRAConfig:
    slots = checks.integer("max_loras", args.max_loras, 1, 1024)
    return LoRAConfig(
        max_loras=slots,
        max_lora_rank=checks.integer("max_lora_rank", args.max_lora_rank, 1, 1024),
        max_cpu_loras=checks.integer("max_cpu_loras", args.max_cpu_loras or slots, slots),
    )


def _installed(registry: Registry[Any], name: str) -> str:
    """`name` as the registry spells it."""
    if name not in registry:
        name = name.lower()
    registry.claim(name)
    return name


def _load(registry: Registry[T], name: str) -> T:
    return registry.load(_installed(registry, name))


def _attention_backend(args: EngineArgs) -> str | None:
    name = args.attention_backend or os.environ.get("VLLM_ATTENTION_BACKEND", "").strip() or "auto"
    return None if name.lower() == "auto" else _installed(ATTENTION_BACKENDS, name)


def _platform(args: EngineArgs) -> str:
    name = args.device.removesuffix(":0")
    return choose_platform(None if name == "auto" else _installed(PLATFORMS, name))


def _dtype(args: EngineArgs, hf_config: Any, architecture: str, platform: str) -> torch.dtype:
    if args.dtype != "auto":
        return getattr(torch, DTYPES[args.dtype])
    stored = hf_config.dtype or hf_config.get_text_config().dtype
    if stored not in (torch.float16, torch.bfloat16):
        stored = torch.float32
    auto_dtype = PLATFORMS.load(platform).auto_dtype
    if auto_dtype(stored) == torch.float16 and _overflows_float16(architecture, hf_config):
        wider = auto_dtype(torch.bfloat16)
        return torch.float32 if wider == torch.float16 else wider
    if auto_dtype(stored) != stored and getattr(MODELS.load(architecture), "is_encoder", False):
        return auto_dtype(torch.float16)  # Its values are small, and its results need the digits.
    return auto_dtype(stored)


def _overflows_float16(architecture: str, hf_config: Any) -> bool:
    model = MODELS.load(architecture)  # If it is no `CausalLM`, building it says so.
    return hasattr(model, "overflows_float16") and model.overflows_float16(hf_config)


def _quantization(args: EngineArgs, hf_config: Any) -> str | None:
    stored = (getattr(hf_config, "quantization_config", None) or {}).get("quant_method")
    names = [_installed(QUANTIZATION_METHODS, name) for name in (args.quantization, stored) if name]
    if len({QUANTIZATION_METHODS.load(name) for name in names}) > 1:
        checks.refuse("quantization", args.quantization, f"unset, or the checkpoint's {stored!r}")
    return names[0] if names else None


def _limits_from_environment() -> dict[str, int]:
    usual = vars(RequestLimits())
    return {name: checks.env_int(f"VLLM_{name.upper()}", usual[name]) for name in usual}
