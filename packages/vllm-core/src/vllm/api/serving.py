"""For routes and stats sinks. These are vllm-serve's, so import them inside a hook."""

from typing import TYPE_CHECKING

from vllm.api._lazy import export

if TYPE_CHECKING:
    from vllm.outputs import CompletionOutput as CompletionOutput
    from vllm.outputs import RequestOutput as RequestOutput
    from vllm_serve.dialects.fields import SamplingFields as SamplingFields
    from vllm_serve.dialects.fields import Setting as Setting
    from vllm_serve.dialects.openai.chat import ChatReply as ChatReply
    from vllm_serve.dialects.openai.completions import CompletionReply as CompletionReply
    from vllm_serve.dialects.openai.pooling import PoolingBody as PoolingBody
    from vllm_serve.dialects.openai.pooling import PoolingReply as PoolingReply
    from vllm_serve.dialects.openai.protocol import ChatCompletionRequest as ChatCompletionRequest
    from vllm_serve.dialects.openai.protocol import CompletionRequest as CompletionRequest
    from vllm_serve.dialects.openai.protocol import DetokenizeRequest as DetokenizeRequest
    from vllm_serve.dialects.openai.protocol import StreamOptions as StreamOptions
    from vllm_serve.dialects.openai.protocol import TokenizeRequest as TokenizeRequest
    from vllm_serve.dialects.reply import GenerationReply as GenerationReply
    from vllm_serve.engine.async_llm import AsyncLLM as AsyncLLM
    from vllm_serve.engine.generation import Generation as Generation
    from vllm_serve.engine.process import EngineProcess as EngineProcess
    from vllm_serve.errors import APIError as APIError
    from vllm_serve.errors import as_api_error as as_api_error
    from vllm_serve.http.responses import Answer as Answer
    from vllm_serve.metrics.stats import FinishedRequest as FinishedRequest
    from vllm_serve.metrics.stats import StatsReport as StatsReport
    from vllm_serve.metrics.stats import StatsSink as StatsSink
    from vllm_serve.options import ServiceOptions as ServiceOptions
    from vllm_serve.service import Service as Service
else:
    __all__, __getattr__ = export(__name__)
