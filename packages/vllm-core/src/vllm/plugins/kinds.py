"""The registries that the engine looks things up in. Each holds classes, whose base is in a
layer above.
"""

from __future__ import annotations

from typing import Any

from vllm.plugins.registry import Registry

MODELS: Registry[Any] = Registry("models", "model architecture")
FALLBACK_MODEL = "fallback"  # The entry that runs any decoder from Transformers' own code.
PLATFORMS: Registry[Any] = Registry("platforms", "platform")
EXECUTORS: Registry[Any] = Registry("executors", "executor")
CACHE_CONNECTORS: Registry[Any] = Registry("cache_connectors", "cache connector")
EVENT_PUBLISHERS: Registry[Any] = Registry("event_publishers", "publisher of cache events")
WEIGHT_LOADERS: Registry[Any] = Registry("weight_loaders", "load format")
MODEL_FORMATS: Registry[Any] = Registry("model_formats", "model format")
ATTENTION_BACKENDS: Registry[Any] = Registry("attention_backends", "attention backend")
QUANTIZATION_METHODS: Registry[Any] = Registry("quantization_methods", "quantization method")
PROPOSERS: Registry[Any] = Registry("proposers", "speculative method")
GRAMMAR_BACKENDS: Registry[Any] = Registry("grammar_backends", "grammar backend")
GRAMMAR_COMPILERS: Registry[Any] = Registry("grammar_compilers", "grammar compiler")
TOOL_PARSERS: Registry[Any] = Registry("tool_parsers", "tool parser")
REASONING_PARSERS: Registry[Any] = Registry("reasoning_parsers", "reasoning parser")


class ModelRegistry:
    """Adds models from code. An installed package uses an entry point instead."""

    @staticmethod
    def register_model(model_arch: str, model_cls: type | str) -> None:
        """Serve `model_arch` with a class, or with a "module:Class" that is imported on use."""
        if not isinstance(model_arch, str):
            raise TypeError(f"model_arch must be a string, got {model_arch!r}.")
        if not isinstance(model_cls, type | str):
            raise TypeError(f"model_cls must be a class or a string, got {model_cls!r}.")
        if isinstance(model_cls, str) and model_cls.count(":") != 1:
            raise ValueError(f'model_cls must have the form "module:Class", got {model_cls!r}.')
        MODELS.register(model_arch, model_cls)

    @staticmethod
    def get_supported_archs() -> list[str]:
        return [name for name in MODELS.names() if name != FALLBACK_MODEL]
