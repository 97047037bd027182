"""A chat's tools and its choice among them, from any of OpenAI's spellings."""

from typing import Any, TypeVar

from vllm.api import checks
from vllm_serve.dialects.openai.protocol import Conversation

ChatT = TypeVar("ChatT", bound=Conversation)


def with_plain_tools(chat: ChatT) -> ChatT:
    """With only `tools`, all of which may be called, and a word or a name as `tool_choice`."""
    tools, choice = chat.tools, chat.tool_choice
    changes: dict[str, Any] = {}
    if chat.functions:
        if tools:
            checks.refuse("functions", chat.functions, "unset with tools, which replace them")
        tools = [{"type": "function", "function": function} for function in chat.functions]
        changes = {"functions": None, "parallel_tool_calls": False}
    if chat.function_call is not None:
        if choice is not None:
            checks.refuse("function_call", chat.function_call, "unset with tool_choice")
        choice = _older_choice(chat.function_call, tools or [])
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        tools, choice = _allowed(choice.get("allowed_tools"), tools or [])
    for index, tool in enumerate(tools or ()):
        if tool.get("type") not in (None, "function"):
            checks.refuse(f"tools[{index}].type", tool["type"], '"function"')
    if not changes and choice is chat.tool_choice:
        return chat
    changes |= {"tools": tools, "tool_choice": choice, "function_call": None}
    return chat.model_copy(update=changes)


def _older_choice(choice: str | dict[str, Any], tools: list[dict[str, Any]]) -> Any:
    if isinstance(choice, str):
        return checks.choice("function_call", choice, ("none", "auto"))
    if choice.get("name") not in map(_name, tools):
        checks.refuse("function_call", choice, "the name of one of functions")
    return {"type": "function", "function": choice}


def _allowed(given: Any, tools: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], str]:
    """The others are left out of the prompt too, or the model could still call them."""
    name = "tool_choice.allowed_tools"
    allowed = checks.mapping(name, given)
    mode = checks.choice(f"{name}.mode", allowed.get("mode"), ("auto", "required"))
    names = set(map(_name, checks.items(f"{name}.tools", allowed.get("tools"))))
    if not names <= set(map(_name, tools)):
        checks.refuse(f"{name}.tools", allowed["tools"], "functions that are among tools")
    return [tool for tool in tools if _name(tool) in names], mode


def _name(tool: Any) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None
