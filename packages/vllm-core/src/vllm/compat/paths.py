"""Upstream's import paths, as tables. A real module of the same name always wins."""

import os
import sys
from collections.abc import Callable, Collection
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_TRANSFER_TYPES = (
    "ModuleSource",
    "ParamMeta",
    "WeightSource",
    "WeightTransferInitRequest",
    "WeightTransferUpdateRequest",
)

# Where each public name is defined, as "module" or as "module:another_name".
_HOMES = {
    "LLM": "vllm.library.llm",
    "LLMEngine": "vllm.library.llm_engine",
    "AsyncLLM": "vllm_serve.engine.async_llm",
    "AsyncLLMEngine": "vllm_serve.engine.async_llm:AsyncLLM",
    "AsyncEngineDeadError": "vllm.exceptions:EngineDeadError",
    "EngineDeadError": "vllm.exceptions",
    "ChatCompletionRequest": "vllm_serve.dialects.openai.protocol",
    "CompletionRequest": "vllm_serve.dialects.openai.protocol",
    "DetokenizeRequest": "vllm_serve.dialects.openai.protocol",
    "TokenizeRequest": "vllm_serve.dialects.openai.protocol",
    "StreamOptions": "vllm_serve.dialects.openai.protocol",
    "EngineArgs": "vllm.config.args",
    "AsyncEngineArgs": "vllm.config.args",
    "SamplingParams": "vllm.sampling_params",
    "BeamSearchOutput": "vllm.library.beams",
    "BeamSearchSequence": "vllm.library.beams",
    "PromptType": "vllm.inputs",
    "TextPrompt": "vllm.inputs",
    "TokensPrompt": "vllm.inputs",
    "RequestOutput": "vllm.outputs",
    "CompletionOutput": "vllm.outputs",
    **{
        f"{kind}{scope}Output": "vllm.outputs"
        for kind in ("Classification", "Embedding", "Pooling", "Scoring")
        for scope in ("", "Request")
    },
    "PoolingParams": "vllm.pooling_params",
    "Logprob": "vllm.outputs",
    "RequestMetrics": "vllm.outputs",
    "ModelRegistry": "vllm.plugins.kinds",
    "Metric": "vllm.library.metrics",
    "Counter": "vllm.library.metrics",
    "Gauge": "vllm.library.metrics",
    "Vector": "vllm.library.metrics",
    "get_tokenizer": "vllm.config.tokenizer",
    "load_chat_template": "vllm.frontend.chat",
    "resolve_chat_template": "vllm.frontend.chat",
    "resolve_hf_chat_template": "vllm.frontend.chat:resolve_chat_template",
    "FlexibleArgumentParser": "vllm.config.parser",
    "random_uuid": "vllm.compat.names",
    "destroy_model_parallel": "vllm.compat.names:nothing_to_destroy",
    "destroy_distributed_environment": "vllm.compat.names:nothing_to_destroy",
    "cleanup_dist_env_and_memory": "vllm.compat.names:nothing_to_destroy",
    "init_logger": "logging:getLogger",
    "current_platform": "vllm.compat.platforms",
    "process_weights_after_loading": "vllm.compat.workers",
    "Worker": "vllm.compat.workers:UpstreamWorker",
    "LinearBase": "vllm.layers.linear:Linear",
    "WeightTransferConfig": "vllm.config",
    **dict.fromkeys(
        ("get_ip", "get_open_port", "print_embeddings", "UsageContext"), "vllm.compat.names"
    ),
    **dict.fromkeys(
        (
            *_TRANSFER_TYPES,
            "HTTPVLLMWeightSyncClient",
            "NCCLTrainerInitInfo",
            "NCCLTrainerWeightTransferEngine",
            "PyNcclCommunicator",
            "StatelessProcessGroup",
            "packed_nccl_broadcast_producer",
            "trainer_init",
        ),
        "vllm.compat.senders",
    ),
}

# Internals that verl imports whether or not it will use them. Calling one raises.
_UNBUILT = {
    "vllm.entrypoints.cli.serve": ("run_headless",),
    "vllm.entrypoints.openai.parser.harmony_utils": ("get_encoding",),
    "vllm.lora.lora_model": ("LoRAModel",),
    "vllm.lora.utils": ("get_adapter_absolute_path",),
    "vllm.lora.worker_manager": ("LRUCacheWorkerLoRAManager",),
    "vllm.model_executor.layers.quantization.fp8": ("Fp8Config",),
}

_TEARDOWN = (
    "destroy_model_parallel",
    "destroy_distributed_environment",
    "cleanup_dist_env_and_memory",
)

# The names that each of upstream's modules offers.
MODULES: dict[str, tuple[str, ...]] = {
    "vllm.beam_search": ("BeamSearchOutput", "BeamSearchSequence"),
    "vllm.config.weight_transfer": ("WeightTransferConfig",),
    "vllm.distributed": _TEARDOWN,
    "vllm.distributed.device_communicators.pynccl": ("PyNcclCommunicator",),
    "vllm.distributed.parallel_state": _TEARDOWN,
    "vllm.distributed.utils": ("StatelessProcessGroup",),
    "vllm.distributed.weight_transfer.base": _TRANSFER_TYPES,
    "vllm.distributed.weight_transfer.clients": ("HTTPVLLMWeightSyncClient",),
    "vllm.distributed.weight_transfer.nccl_common": ("trainer_init",),
    "vllm.distributed.weight_transfer.nccl_engine": (
        "NCCLTrainerInitInfo",
        "NCCLTrainerWeightTransferEngine",
    ),
    "vllm.distributed.weight_transfer.packed_tensor": ("packed_nccl_broadcast_producer",),
    "vllm.engine.arg_utils": ("EngineArgs", "AsyncEngineArgs"),
    "vllm.engine.async_llm_engine": ("AsyncLLMEngine", "AsyncEngineDeadError", "AsyncEngineArgs"),
    "vllm.engine.llm_engine": ("LLMEngine",),
    "vllm.entrypoints.chat_utils": ("load_chat_template", "resolve_hf_chat_template"),
    "vllm.entrypoints.llm": ("LLM",),
    "vllm.entrypoints.openai.chat_completion.protocol": ("ChatCompletionRequest",),
    "vllm.entrypoints.openai.completion.protocol": ("CompletionRequest",),
    "vllm.entrypoints.openai.protocol": (
        "ChatCompletionRequest",
        "CompletionRequest",
        "DetokenizeRequest",
        "StreamOptions",
        "TokenizeRequest",
    ),
    "vllm.envs": (),
    "vllm.logger": ("init_logger",),
    "vllm.logprobs": ("Logprob",),
    "vllm.model_executor.layers.linear": ("LinearBase",),
    "vllm.model_executor.model_loader.utils": ("process_weights_after_loading",),
    "vllm.model_executor.models": ("ModelRegistry",),
    "vllm.platforms": ("current_platform",),
    "vllm.renderers.hf": ("resolve_chat_template",),
    "vllm.sequence": ("Logprob", "RequestMetrics"),
    "vllm.tokenizers": ("get_tokenizer",),
    "vllm.transformers_utils.tokenizer": ("get_tokenizer",),
    "vllm.usage.usage_lib": ("UsageContext",),
    "vllm.utils": ("random_uuid", "FlexibleArgumentParser"),
    "vllm.utils.argparse_utils": ("FlexibleArgumentParser",),
    "vllm.utils.network_utils": ("get_ip", "get_open_port"),
    "vllm.utils.print_utils": ("print_embeddings",),
    "vllm.v1.engine.async_llm": ("AsyncLLM",),
    "vllm.v1.engine.exceptions": ("EngineDeadError",),
    "vllm.v1.engine.llm_engine": ("LLMEngine",),
    "vllm.v1.metrics.reader": ("Metric", "Counter", "Gauge", "Vector"),
    "vllm.v1.worker.gpu_worker": ("Worker",),
}
_PATHS = {*MODULES, *_UNBUILT}


def lazy_getattr(module: str, names: Collection[str]) -> Callable[[str], Any]:
    """A `__getattr__` for `module` that imports each of `names` from its home."""

    def getattr_(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        from vllm.plugins.packages import import_home

        home, _, other_name = _HOMES[name].partition(":")
        return getattr(import_home(home, name), other_name or name)

    return getattr_


class _AliasImporter:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if not name.startswith("vllm."):
            return None
        is_package = any(module.startswith(f"{name}.") for module in _PATHS)
        if not is_package and name not in _PATHS:
            return None
        spec = ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]
        if name == "vllm.entrypoints":  # `python -m` needs real files.
            spec.submodule_search_locations = [
                os.path.join(os.path.dirname(__file__), "entrypoints")
            ]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        names = MODULES.get(module.__name__, ())
        vars(module).update(__all__=list(names), __getattr__=lazy_getattr(module.__name__, names))
        if module.__name__ in _UNBUILT:
            from vllm.compat.names import unbuilt

            vars(module).update({name: unbuilt(name) for name in _UNBUILT[module.__name__]})
        elif module.__name__ == "vllm.envs":
            from vllm.compat import envs

            vars(module).update(__getattr__=envs.read, __dir__=envs.DEFAULTS.keys)


def install() -> None:
    sys.meta_path.append(_AliasImporter())
