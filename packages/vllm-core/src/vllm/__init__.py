"""vLLM: fast LLM inference. Each name here is imported when it is first used."""

from typing import TYPE_CHECKING

from vllm.compat import paths
from vllm.version import __version__ as __version__
from vllm.version import __version_tuple__ as __version_tuple__

if TYPE_CHECKING:
    from vllm.config.args import AsyncEngineArgs, EngineArgs
    from vllm.inputs import PromptType, TextPrompt, TokensPrompt
    from vllm.library.llm import LLM
    from vllm.library.llm_engine import LLMEngine
    from vllm.outputs import (
        ClassificationOutput,
        ClassificationRequestOutput,
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        PoolingOutput,
        PoolingRequestOutput,
        RequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from vllm.plugins.kinds import ModelRegistry
    from vllm.pooling_params import PoolingParams
    from vllm.sampling_params import SamplingParams
    from vllm_serve.engine.async_llm import AsyncLLM as AsyncLLMEngine

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLMEngine",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "LLMEngine",
    "ModelRegistry",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptType",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "TextPrompt",
    "TokensPrompt",
]

__getattr__ = paths.lazy_getattr(__name__, __all__)
paths.install()


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
