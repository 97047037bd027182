"""From a request for a message to a conversation."""

from collections.abc import Mapping
from typing import Any

from vllm.api import (
    Conversation,
    Message,
    ReasoningOptions,
    StructuredOutputsParams,
    TextPart,
    ToolChoice,
    checks,
    requested_constraint,
)
from vllm_serve.dialects.fields import ConversationRequest, Json, List, Object, Setting, Settings
from vllm_serve.dialects.messages.content import ContentReader
from vllm_serve.dialects.messages.tools import read_toolbox
from vllm_serve.dialects.reading import objects, output_format, text_of, with_one_system_message
from vllm_serve.dialects.tools import Toolbox

_MODES: dict[str, Any] = {"auto": "auto", "any": "required", "none": "none", "tool": "required"}
_UNBUILT = dict.fromkeys(("container", "mcp_servers"), "tools that the server runs")


class CountRequest(ConversationRequest):
    messages: List[Object]
    system: str | List[Object] | None = None
    max_tokens: int | None = None
    stop_sequences: List[str] | None = None
    tools: List[Object] | None = None
    tool_choice: Object | None = None
    thinking: Object | None = None
    output_config: Object | None = None
    output_format: Object | None = None  # The older name of output_config.format.
    container: Any = None
    mcp_servers: Any = None
    thread: Object | None = None

    def conversation(self) -> Conversation:
        self.refuse_unbuilt(_UNBUILT)
        if not self.messages:
            checks.refuse("messages", self.messages, "a list of at least one message")
        if (self.thread or {}).get("type") == "continue":
            checks.unsupported("thread", "stored conversations")
        toolbox = read_toolbox(self.tools or [])
        messages = self._messages(toolbox)
        tools, choice = toolbox.resolve(_choice(self.tool_choice))
        last = messages[-1]
        prefilled = last.role == "assistant" and not last.tool_calls
        if prefilled and not any(isinstance(part, TextPart) and part.text for part in last.parts):
            del messages[-1]
            prefilled = False
        return Conversation(
            messages=with_one_system_message(messages),
            tools=tools,
            tool_choice=choice,
            output_format=requested_constraint(vars(self), self._format()),
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
            reasoning=self._reasoning(),
            **self.template_options(),
        )

    def _messages(self, toolbox: Toolbox) -> list[Message]:
        reader = ContentReader(toolbox)
        messages = [reader.system(self.system or [])]
        roles = [message.get("role") for message in self.messages]
        last_user = max((index for index, role in enumerate(roles) if role == "user"), default=0)
        for index, (field, message) in enumerate(objects("messages", self.messages)):
            read = reader.messages(field, message)
            if roles[index] != "system" or (
                read[0].parts and not _is_cleared(field, message, index < last_user)
            ):
                messages += read
        return messages

    def _format(self) -> StructuredOutputsParams | None:
        if given := (self.output_config or {}).get("format"):
            return output_format("output_config.format", given, ["json_schema"])
        return output_format("output_format", self.output_format, ["json_schema"])

    def _reasoning(self) -> ReasoningOptions:
        """Unlike a chat's, the effort doesn't turn thinking on."""
        enabled = effort = None
        if self.thinking is not None:
            enabled = text_of("thinking", self.thinking, "type") != "disabled"
        configs = [("output_config", self.output_config)]  # A system message may change it.
        for field, message in objects("messages", self.messages):
            configs.append((f"{field}.output_config", message.get("output_config")))
        for field, config in configs:
            if config and checks.mapping(field, config).get("effort"):
                effort = text_of(field, config, "effort")
        return ReasoningOptions(enabled=enabled, effort=effort)


class MessagesRequest(CountRequest):
    max_tokens: int

    def settings(self) -> Settings:
        settings = super().settings()
        if self.stop_sequences:
            settings["stop"] = Setting("stop_sequences", self.stop_sequences)
        return settings


def _is_cleared(field: str, system: Mapping[str, Any], user_follows: bool) -> bool:
    times = "never", "next_user_message"
    when = checks.choice(f"{field}.clear_at", system.get("clear_at") or "never", times)
    return user_follows and when != "never"


def _choice(choice: Json | None) -> ToolChoice:
    if choice is None:
        return ToolChoice()
    kind = checks.choice("tool_choice.type", choice.get("type"), _MODES)
    name = text_of("tool_choice", choice, "name") if kind == "tool" else None
    single = choice.get("disable_parallel_tool_use") or False
    single = checks.boolean("tool_choice.disable_parallel_tool_use", single)
    return ToolChoice(mode=_MODES[kind], name=name, parallel=not single)
