"""From a chat's fields, in any of OpenAI's spellings, to a conversation."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vllm.api import (
    Conversation,
    ReasoningOptions,
    Tool,
    ToolChoice,
    checks,
    read_messages,
    read_tool_choice,
    read_tools,
)
from vllm_serve.dialects.openai.protocol import ChatFields
from vllm_serve.dialects.reading import objects
from vllm_serve.dialects.tools import check_allowed, custom_tool


def read_conversation(chat: ChatFields, parallel_calls: bool = True) -> Conversation:
    tools = _tools(chat)
    return Conversation(
        messages=read_messages(chat.messages),
        tools=tools,
        tool_choice=_choice(chat, tools, parallel_calls and not chat.functions),
        documents=chat.documents,
        add_generation_prompt=chat.add_generation_prompt,
        continue_final_message=chat.continue_final_message,
        chat_template=chat.chat_template,
        reasoning=ReasoningOptions.from_effort(chat.reasoning_effort),
        verbosity=chat.verbosity,
        **chat.template_options(),
    )


def _tools(chat: ChatFields) -> list[Tool]:
    if not chat.functions:
        return [_tool(*each) for each in objects("tools", chat.tools or [])]
    if chat.tools:
        checks.refuse("functions", chat.functions, "unset with tools, which replace them")
    return read_tools([_definition(function) for function in chat.functions], "functions")


def _tool(field: str, tool: Mapping[str, Any]) -> Tool:
    kind = "function" if tool.get("type") is None else tool["type"]
    if checks.choice(f"{field}.type", kind, ("function", "custom")) == "function":
        return Tool.from_definition(tool, field)
    field = f"{field}.custom"
    return custom_tool(field, checks.mapping(field, tool.get("custom")), grammar_key="grammar")


def _choice(chat: ChatFields, tools: list[Tool], parallel: bool) -> ToolChoice:
    choice = chat.tool_choice
    if chat.function_call is not None:
        if choice is not None:
            checks.refuse("function_call", chat.function_call, "unset with tool_choice")
        choice = _older_choice(chat.function_call, tools)
    if isinstance(choice, dict) and choice.get("type") == "custom":
        return ToolChoice(
            mode="required", name=_tool("tool_choice", choice).name, parallel=parallel
        )
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        field = "tool_choice.allowed_tools"
        given = checks.mapping(field, choice.get("allowed_tools"))
        mode = checks.choice(f"{field}.mode", given.get("mode"), ("auto", "required"))
        names = [_tool(*each).name for each in objects(f"{field}.tools", given.get("tools"))]
        allowed = check_allowed(f"{field}.tools", names, tools)
        return replace(read_tool_choice(mode, parallel), allowed=allowed)
    return read_tool_choice(choice, parallel)


def _older_choice(choice: str | dict[str, Any], tools: list[Tool]) -> Any:
    if isinstance(choice, str):
        return checks.choice("function_call", choice, ("none", "auto"))
    if choice.get("name") not in [tool.name for tool in tools]:
        checks.refuse("function_call", choice, "the name of one of functions")
    return _definition(choice)


def _definition(function: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": function}
