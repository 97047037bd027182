"""For commands and servers, which run an engine: its arguments, its front end and its messages."""

from typing import TYPE_CHECKING

from vllm.api._lazy import export

if TYPE_CHECKING:
    from vllm import sliced_json as sliced_json
    from vllm.cache.names import BlockNames as BlockNames
    from vllm.cache.sizing import format_bytes as format_bytes
    from vllm.cache.sizing import plan_cache as plan_cache
    from vllm.config.args import DTYPES as DTYPES
    from vllm.config.args import AsyncEngineArgs as AsyncEngineArgs
    from vllm.config.args import EngineArgs as EngineArgs
    from vllm.config.guard_flags import is_blank as is_blank
    from vllm.config.guard_flags import is_guard as is_guard
    from vllm.config.options import human_int as human_int
    from vllm.config.options import json_value as json_value
    from vllm.config.tokenizer import load_tokenizer as load_tokenizer
    from vllm.engine.core import Engine as Engine
    from vllm.engine.stats import AT_START as AT_START
    from vllm.engine.stats import combined as combined
    from vllm.frontend import get_tokenizer as get_tokenizer
    from vllm.frontend.chat import CONTENT_FORMATS as CONTENT_FORMATS
    from vllm.frontend.chat import load_chat_template as load_chat_template
    from vllm.frontend.chat import render_chat as render_chat
    from vllm.frontend.chat import resolve_chat_template as resolve_chat_template
    from vllm.frontend.detokenizer import TokenBytes as TokenBytes
    from vllm.frontend.front_end import EngineHandle as EngineHandle
    from vllm.frontend.front_end import FrontEnd as FrontEnd
    from vllm.frontend.loader import LoadedSequence as LoadedSequence
    from vllm.frontend.loader import SequenceLoader as SequenceLoader
    from vllm.frontend.messages import read_messages as read_messages
    from vllm.frontend.preparer import Preparer as Preparer
    from vllm.frontend.prompts import in_turn as in_turn
    from vllm.frontend.request import PreparedRequest as PreparedRequest
    from vllm.frontend.scoring import Scoring as Scoring
    from vllm.frontend.scoring import first_tokens as first_tokens
    from vllm.frontend.turns import multi_modal_data as multi_modal_data
    from vllm.inputs import PromptType as PromptType
    from vllm.layers.model import begin_binding as begin_binding
    from vllm.layers.model import construct_model as construct_model
    from vllm.library.llm import LLM as LLM
    from vllm.library.llm_engine import LLMEngine as LLMEngine
    from vllm.library.llm_engine import LoadedRequest as LoadedRequest
    from vllm.library.profiler import Profiler as Profiler
    from vllm.lora.request import adapter_source as adapter_source
    from vllm.ops.hooks import offered_kernels as offered_kernels
    from vllm.outputs import Logprob as Logprob
    from vllm.outputs import PoolingRequestOutput as PoolingRequestOutput
    from vllm.outputs import RequestMetrics as RequestMetrics
    from vllm.parallel.division import keep_first_rank as keep_first_rank
    from vllm.plugins.choice import choose_platform as choose_platform
    from vllm.plugins.commands import Command as Command
    from vllm.plugins.hooks import hookspec as hookspec
    from vllm.plugins.hooks import load_hooks as load_hooks
    from vllm.plugins.kinds import QUANTIZATION_METHODS as QUANTIZATION_METHODS
    from vllm.plugins.registry import Registry as Registry
    from vllm.pooling_params import PoolingParams as PoolingParams
    from vllm.runner.cache import DeviceCache as DeviceCache
    from vllm.sampling_params import RequestOutputKind as RequestOutputKind
    from vllm.sampling_params import SamplingParams as SamplingParams
    from vllm.sliced_json import SLICE as SLICE
    from vllm.types.adapters import Adapter as Adapter
    from vllm.types.conversation import Conversation as Conversation
    from vllm.types.conversation import ImagePart as ImagePart
    from vllm.types.conversation import Message as Message
    from vllm.types.conversation import Part as Part
    from vllm.types.conversation import ReasoningOptions as ReasoningOptions
    from vllm.types.conversation import TextPart as TextPart
    from vllm.types.conversation import Tool as Tool
    from vllm.types.conversation import ToolCall as ToolCall
    from vllm.types.conversation import ToolChoice as ToolChoice
    from vllm.types.conversation import read_tool_choice as read_tool_choice
    from vllm.types.conversation import read_tools as read_tools
    from vllm.types.lora_request import LoRARequest as LoRARequest
    from vllm.types.messages import AdapterSource as AdapterSource
    from vllm.types.messages import EngineInfo as EngineInfo
    from vllm.types.messages import EngineOutput as EngineOutput
    from vllm.types.messages import EngineRequest as EngineRequest
    from vllm.types.messages import EngineStats as EngineStats
else:
    __all__, __getattr__ = export(__name__)
