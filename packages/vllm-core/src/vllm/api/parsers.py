"""For tool parsers, reasoning parsers and grammar backends."""

from typing import TYPE_CHECKING

from vllm.api._lazy import export

if TYPE_CHECKING:
    from vllm.parsers.base import ReasoningParser as ReasoningParser
    from vllm.parsers.base import ReplyShape as ReplyShape
    from vllm.parsers.base import ToolParser as ToolParser
    from vllm.parsers.cursor import Cursor as Cursor
    from vllm.parsers.cursor import Reading as Reading
    from vllm.parsers.json_calls import read_arguments as read_arguments
    from vllm.parsers.json_calls import read_call as read_call
    from vllm.parsers.json_calls import read_call_list as read_call_list
    from vllm.parsers.plan import Parsers as Parsers
    from vllm.parsers.plan import ReplyPlan as ReplyPlan
    from vllm.parsers.reply import Delta as Delta
    from vllm.parsers.reply import Reply as Reply
    from vllm.parsers.reply import ReplyReader as ReplyReader
    from vllm.parsers.reply import ToolCallDelta as ToolCallDelta
    from vllm.plugins.general import load_plugin_file as load_plugin_file
    from vllm.plugins.kinds import GRAMMAR_BACKENDS as GRAMMAR_BACKENDS
    from vllm.plugins.kinds import REASONING_PARSERS as REASONING_PARSERS
    from vllm.plugins.kinds import TOOL_PARSERS as TOOL_PARSERS
    from vllm.structured.backend import Grammar as Grammar
    from vllm.structured.backend import GrammarBackend as GrammarBackend
    from vllm.structured.compiler import GrammarCompiler as GrammarCompiler
    from vllm.structured.request import requested_constraint as requested_constraint
    from vllm.structured.schema import Schema as Schema
    from vllm.structured.schema import follow as follow
    from vllm.structured.schema import subschemas as subschemas
    from vllm.structured.spec import ConstraintSpec as ConstraintSpec
    from vllm.structured.spec import Reasoning as Reasoning
    from vllm.structured.tags import TagFormat as TagFormat
    from vllm.structured.tags import subformats as subformats
    from vllm.structured.vocabulary import Vocabulary as Vocabulary
    from vllm.structured.vocabulary import allows as allows
    from vllm.types.constraint import TokenConstraint as TokenConstraint
    from vllm.types.constraint import fork as fork
    from vllm.types.structured_outputs import StructuredOutputsParams as StructuredOutputsParams
else:
    __all__, __getattr__ = export(__name__)
