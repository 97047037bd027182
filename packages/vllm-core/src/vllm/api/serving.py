"""For routes and stats sinks. These need the server's libraries, so import them inside a hook."""

from typing import TYPE_CHECKING

from vllm.api._lazy import export

if TYPE_CHECKING:
    from vllm.outputs import CompletionOutput as CompletionOutput
    from vllm.outputs import RequestOutput as RequestOutput
    from vllm.remote.async_llm import AsyncLLM as AsyncLLM
    from vllm.remote.stats import StatsReport as StatsReport
    from vllm.remote.stats import StatsSink as StatsSink
    from vllm.server.chat import ChatReply as ChatReply
    from vllm.server.completions import CompletionReply as CompletionReply
    from vllm.server.errors import APIError as APIError
    from vllm.server.errors import as_api_error as as_api_error
    from vllm.server.protocol import ChatCompletionRequest as ChatCompletionRequest
    from vllm.server.protocol import CompletionRequest as CompletionRequest
    from vllm.server.protocol import TokenizeRequest as TokenizeRequest
    from vllm.server.responses import Answer as Answer
    from vllm.server.service import Service as Service
else:
    __all__, __getattr__ = export(__name__)
