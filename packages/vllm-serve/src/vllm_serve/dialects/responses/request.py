"""From a request for a response to a chat."""

from collections.abc import Mapping
from typing import Any

from vllm.api import checks
from vllm_serve.dialects.openai.protocol import ChatCompletionRequest
from vllm_serve.dialects.requests import (
    ChatFields,
    Json,
    List,
    function_call,
    function_tool,
    image_part,
    objects,
    text_of,
    text_part,
    with_one_system_message,
)

# This API's names for a chat's fields.
NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "verbosity": "text.verbosity",
}

_LOGPROBS = "message.output_text.logprobs"
_ITEMS = (
    "message",
    "function_call",
    "function_call_output",
    "reasoning",
    "custom_tool_call",
    "custom_tool_call_output",
)
_ROLES = "user", "assistant", "system", "developer"
_TEXT_KEYS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}
_UNBUILT = {
    "background": "background responses",
    "conversation": "stored conversations",
    "prompt": "stored prompts",
    "context_management": "compaction",
    "personality": "personalities",
    "previous_input_messages": "Harmony messages",
}


class ResponsesRequest(ChatFields):
    input: str | List[Json] | None = None
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: List[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    text: Json | None = None
    reasoning: Json | None = None
    include: List[str] | None = None
    top_logprobs: int | None = None
    truncation: str | None = None
    store: bool | None = None
    previous_response_id: str | None = None
    metadata: Json | None = None
    user: str | None = None
    background: bool | None = None
    conversation: Any = None
    prompt: Any = None
    context_management: Any = None
    personality: Any = None
    previous_input_messages: Any = None
    prompt_cache_options: Json | None = None

    def turns(self) -> list[Json]:
        """`input`, as a chat's messages."""
        if isinstance(self.input, str):
            return [{"role": "user", "content": _parts("input", self.input)}]
        return as_turns(self.input or [])

    def translate(self, turns: list[Json]) -> ChatCompletionRequest:
        for name, feature in _UNBUILT.items():
            if getattr(self, name):
                checks.unsupported(name, feature)
        if self.truncation not in (None, "disabled"):
            checks.refuse("truncation", self.truncation, '"disabled", as no input is ever dropped')
        if not turns:
            checks.refuse("input", self.input, "a text, or a list of at least one item")
        scored = _LOGPROBS in (self.include or ()) or bool(self.top_logprobs)
        if scored and self.tools and self.tool_choice != "none":
            name = "top_logprobs" if self.top_logprobs else "include"
            checks.refuse(name, getattr(self, name), "without logprobs if a tool may be called")
        system = {"role": "system", "content": _parts("instructions", self.instructions or [])}
        reasoning, verbosity = self.reasoning or {}, (self.text or {}).get("verbosity")
        effort = reasoning.get("effort")
        checks.choice("reasoning.mode", reasoning.get("mode") or "standard", ("standard",))
        if reasoning.get("experimental"):
            checks.unsupported("reasoning.experimental", "persistent reasoning")
        if (self.prompt_cache_options or {}).get("prewarm"):
            checks.unsupported(
                "prompt_cache_options.prewarm", "way to fill the cache with no output"
            )
        context = reasoning.get("context") or "auto"
        if checks.choice("reasoning.context", context, ("auto", "current_turn")) != "auto":
            last = max((i for i, turn in enumerate(turns) if turn["role"] == "user"), default=0)
            turns = [turn | {"reasoning": None} for turn in turns[:last]] + turns[last:]
        return self.as_chat(
            messages=with_one_system_message([system, *turns]),
            max_tokens=self.max_output_tokens,
            tools=[_tool(*each) for each in objects("tools", self.tools or [])] or None,
            tool_choice=_choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=_format((self.text or {}).get("format")),
            reasoning_effort=effort and checks.text("reasoning.effort", effort),
            verbosity=verbosity and checks.text("text.verbosity", verbosity),
            logprobs=scored,
            top_logprobs=self.top_logprobs,
        )


def as_turns(items: list[Json]) -> list[Json]:
    """The reasoning, text and calls that make up one reply are one turn in a chat."""
    turns: list[Json] = []
    for name, item in objects("input", items):
        match checks.choice(f"{name}.type", item.get("type") or "message", _ITEMS):
            case "message":
                role = checks.choice(f"{name}.role", item.get("role"), _ROLES)
                parts = _parts(f"{name}.content", item.get("content"))
                if role == "assistant":
                    _reply(turns)["content"] += parts
                else:
                    turns.append({"role": role, "content": parts})
            case "function_call":
                fields = (text_of(name, item, key) for key in ("call_id", "name", "arguments"))
                _reply(turns)["tool_calls"].append(function_call(*fields))
            case "custom_tool_call":
                id, tool, text = (text_of(name, item, key) for key in ("call_id", "name", "input"))
                _reply(turns)["tool_calls"].append(function_call(id, tool, {"input": text}))
            case "function_call_output" | "custom_tool_call_output":
                keys = {"tool_call_id": "call_id", "name": "name"}
                call = {new: text_of(name, item, old) for new, old in keys.items() if item.get(old)}
                content = _parts(f"{name}.output", item.get("output"))
                turns.append({"role": "tool", **call, "content": content})
            case "reasoning":
                key = "content" if item.get("content") else "summary"
                thoughts = objects(f"{name}.{key}", item.get(key) or [])
                _reply(turns)["reasoning"] += [text_of(*each, "text") for each in thoughts]
    return [x | {"reasoning": "\n".join(x.get("reasoning", ())) or None} for x in turns]


def _reply(turns: list[Json]) -> Json:
    if not turns or turns[-1]["role"] != "assistant":
        turns.append({"role": "assistant", "content": [], "tool_calls": [], "reasoning": []})
    return turns[-1]


def _parts(name: str, content: Any) -> list[Json]:
    if isinstance(content, str):
        return [text_part(checks.text(name, content))]
    return [_part(*each) for each in objects(name, content)]


def _part(name: str, part: Mapping[str, Any]) -> Json:
    kind = checks.choice(f"{name}.type", part.get("type"), (*_TEXT_KEYS, "input_image"))
    if kind == "input_image":
        return image_part(text_of(name, part, "image_url"), part.get("detail"))
    return text_part(text_of(name, part, _TEXT_KEYS[kind]))


def _tool(name: str, tool: Mapping[str, Any]) -> Json:
    if (kind := tool.get("type")) != "function":
        checks.refuse(f"{name}.type", kind, '"function", as the server runs no tools itself')
    return function_tool(name, tool, "parameters")


def _choice(choice: str | Json | None) -> str | Json | None:
    if isinstance(choice, dict):
        kind = checks.choice("tool_choice.type", choice.get("type"), ("function", "allowed_tools"))
        if kind == "function":
            return {"function": {"name": text_of("tool_choice", choice, "name")}}
        tools = [_tool(*each) for each in objects("tool_choice.tools", choice.get("tools"))]
        return {"type": kind, kind: {"mode": choice.get("mode"), "tools": tools}}
    if choice is not None:
        checks.choice("tool_choice", choice, ("none", "auto", "required"))
    return choice


def _format(format: Any) -> Json | None:
    if format is None:
        return None
    name, kinds = "text.format", ("text", "json_object", "json_schema")
    kind = checks.choice(f"{name}.type", checks.mapping(name, format).get("type"), kinds)
    if kind != "json_schema":
        return {"type": kind}
    schema = checks.mapping(f"{name}.schema", format.get("schema"))
    return {"type": kind, "json_schema": {"schema": schema}}
