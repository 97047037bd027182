"""From a request for a response to a conversation."""

from dataclasses import replace
from typing import Any

from vllm.api import Conversation, Message, ReasoningOptions, checks, requested_constraint
from vllm_serve.dialects.fields import ConversationRequest, List, Object, Setting, Settings
from vllm_serve.dialects.reading import (
    objects,
    optional_text,
    output_format,
    with_one_system_message,
)
from vllm_serve.dialects.responses.items import Item, ItemReader, read_parts
from vllm_serve.dialects.responses.tools import ClientTool, ResponseTools
from vllm_serve.dialects.responses.truncation import truncated
from vllm_serve.service import Service

_LOGPROBS = "message.output_text.logprobs"
_FORMATS = "text", "json_object", "json_schema"
_UNBUILT = {
    "background": "background responses",
    "conversation": "stored conversations",
    "prompt": "stored prompts",
    "context_management": "compaction",
    "personality": "personalities",
    "previous_input_messages": "Harmony messages",
}


class ResponsesRequest(ConversationRequest):
    input: str | List[Object] | None = None
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: List[Object] | None = None
    tool_choice: str | Object | None = None
    parallel_tool_calls: bool | None = None
    text: Object | None = None
    reasoning: Object | None = None
    include: List[str] | None = None
    top_logprobs: int | None = None
    truncation: str | None = None
    store: bool | None = None
    previous_response_id: str | None = None
    metadata: Object | None = None
    user: str | None = None
    background: bool | None = None
    conversation: Any = None
    prompt: Any = None
    context_management: Any = None
    personality: Any = None
    previous_input_messages: Any = None
    prompt_cache_options: Object | None = None

    def items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [("input", {"role": "user", "content": checks.text("input", self.input)})]
        return list(objects("input", self.input or []))

    def read(
        self, service: Service, history: list[Item]
    ) -> tuple[Conversation, dict[str, ClientTool]]:
        """With what the client knows each tool as. `history` is of the previous responses."""
        self._check_supported()
        toolbox = ResponseTools(self.tools or [])
        reader = ItemReader(toolbox)
        if not (messages := reader.read(history + self.items())):
            checks.refuse("input", self.input, "a text, or a list of at least one item")
        context = (self.reasoning or {}).get("context") or "auto"
        if checks.choice("reasoning.context", context, ("auto", "current_turn")) != "auto":
            last = max((i for i, each in enumerate(messages) if each.role == "user"), default=0)
            messages = [replace(each, reasoning=None) for each in messages[:last]] + messages[last:]
        instructions = read_parts("instructions", self.instructions or [])
        system = Message(role="system", parts=instructions, field="instructions")
        choice = toolbox.read_choice(self.tool_choice, self.parallel_tool_calls is not False)
        tools, choice = toolbox.resolve(choice)
        field, reasoning = reader.updates.get("reasoning", ("reasoning", self.reasoning or {}))
        effort = optional_text(field, reasoning, "effort")
        field, text = reader.updates.get("text", ("text", self.text or {}))
        format = output_format(f"{field}.format", text.get("format"), _FORMATS)
        conversation = Conversation(
            messages=with_one_system_message([system, *messages]),
            field="input",
            tools=tools,
            tool_choice=choice,
            output_format=requested_constraint(vars(self), format),
            reasoning=ReasoningOptions.from_effort(effort),
            verbosity=optional_text("text", self.text, "verbosity"),
            verbosity_field="text.verbosity",
            **self.template_options(),
        )
        if self.truncation == "auto":
            conversation = truncated(service, conversation, self.max_output_tokens, self.cache_salt)
        return conversation, toolbox.client_tools

    def settings(self, may_call: bool = False) -> Settings:
        settings = super().settings()
        settings["max_tokens"] = Setting("max_output_tokens", self.max_output_tokens)
        if self.top_logprobs or _LOGPROBS in (self.include or ()):
            if may_call:
                name = "top_logprobs" if self.top_logprobs else "include"
                checks.refuse(name, getattr(self, name), "without logprobs if a tool may be called")
            settings["logprobs"] = Setting("top_logprobs", self.top_logprobs or 0)
        return settings

    def _check_supported(self) -> None:
        self.refuse_unbuilt(_UNBUILT)
        checks.choice("truncation", self.truncation or "disabled", ("auto", "disabled"))
        reasoning = self.reasoning or {}
        checks.choice("reasoning.mode", reasoning.get("mode") or "standard", ("standard",))
        if reasoning.get("experimental"):
            checks.unsupported("reasoning.experimental", "persistent reasoning")
        if (self.prompt_cache_options or {}).get("prewarm"):
            checks.unsupported(
                "prompt_cache_options.prewarm", "way to fill the cache with no output"
            )
