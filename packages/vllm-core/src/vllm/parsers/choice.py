"""Which parsers serve a model."""

from typing import Any

from vllm import checks
from vllm.exceptions import PluginError
from vllm.parsers.base import ReasoningParser, ToolParser
from vllm.plugins.kinds import REASONING_PARSERS, TOOL_PARSERS
from vllm.plugins.registry import Registry

RESPONSE_TEMPLATE = "hf"  # The parsers that follow a checkpoint's own `response_template`.


def choose_parsers(
    tokenizer: Any, tool_name: str | None, reasoning_name: str | None, chat_template: str | None
) -> tuple[type[ToolParser] | None, type[ReasoningParser] | None]:
    """A name may be "none". With no name, or "auto", the chat template decides."""
    templates = chat_template or getattr(tokenizer, "chat_template", None) or ""
    template = "\n".join(templates.values()) if isinstance(templates, dict) else templates
    tool_name, reasoning_name = tool_name or "auto", reasoning_name or "auto"
    tools = _choose(TOOL_PARSERS, tool_name, template, tokenizer)
    reasoning = _choose(REASONING_PARSERS, reasoning_name, template, tokenizer)
    described = getattr(tokenizer, "response_template", None) and RESPONSE_TEMPLATE in TOOL_PARSERS
    if described and tools is None and tool_name == reasoning_name == "auto":
        tools = _choose(TOOL_PARSERS, RESPONSE_TEMPLATE, template, tokenizer)

    if tools is not None and tools.reasoning is not None:
        return tools, tools.reasoning
    if reasoning is None or (whole := reasoning.reply_parser()) is None:
        return tools, reasoning
    if tool_name not in ("auto", "none"):
        expected = f"unset, as the reasoning parser {reasoning_name!r} reads the calls too"
        checks.refuse("tool_call_parser", tool_name, expected)
    return whole, reasoning


def _choose(registry: Registry[Any], name: str, template: str, tokenizer: Any) -> Any:
    """The parser called `name`. For "auto", the only one that recognizes `template`, if any."""
    if name == "none":
        return None
    if name != "auto":
        return registry.load(name).for_tokenizer(tokenizer)
    found = set()
    for candidate in registry.names() if template else ():
        try:
            found.add(registry.load(candidate))
        except PluginError:
            continue  # Nobody asked for it.
    found = {parser for parser in found if parser.recognizes(template)}
    return found.pop().for_tokenizer(tokenizer) if len(found) == 1 else None
