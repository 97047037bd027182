"""Follows a checkpoint's own `response_template`, with Transformers' reader of those."""

from collections.abc import Iterable
from typing import Any, ClassVar

from vllm.api import Cursor, Reading, ReasoningParser, Reply, ToolParser, VLLMValidationError
from vllm_structured.parsers.typed import as_json

_REASONING_FIELDS = "reasoning_content", "reasoning", "thinking"


class TemplateReasoning(ReasoningParser):
    @classmethod
    def recognizes(cls, chat_template: str) -> bool:
        return False

    @classmethod
    def for_tokenizer(cls, tokenizer: Any) -> type[ReasoningParser]:
        return TemplateParser.for_tokenizer(tokenizer).reasoning or cls


class TemplateParser(ToolParser):
    """Each call is sent when it is whole. One that breaks down is content, as is all after it."""

    template: ClassVar[dict[str, Any]]

    @classmethod
    def for_tokenizer(cls, tokenizer: Any) -> type[ToolParser]:
        described: dict[str, Any] = getattr(tokenizer, "response_template", None) or {}
        if not described:
            message = "The parser 'hf' needs a response_template in the tokenizer's config."
            raise VLLMValidationError(message, parameter="tool_call_parser")
        fields = described.get("fields", {})
        thought: dict[str, Any] = next(
            (fields[name] for name in _REASONING_FIELDS if name in fields), {}
        )

        class OwnReasoning(ReasoningParser):
            start = _tag(thought, "open", ReasoningParser.start)
            end = _tag(thought, "close", ReasoningParser.end)

            @classmethod
            def reply_parser(cls) -> type[ToolParser]:
                return OwnParser

        class OwnParser(TemplateParser):
            template, reasoning, markers = (
                described,
                OwnReasoning,
                tuple(tokenizer.all_special_tokens),
            )

        return OwnParser

    def read(self, text: Cursor, reply: Reply) -> Reading[None]:
        from transformers.utils.chat_parsing import ResponseParser

        tools = [{"name": name, "parameters": each} for name, each in self.schemas.items()]
        parser = ResponseParser(self.template, prefix=self.prompt, tools=tools)
        unread: list[str] = []  # All since the last text or call that was passed on.
        try:
            while character := (yield from text.take()):  # So that no result depends on the pieces.
                unread.append(text.taken())
                self._pass_on(parser.feed(character), reply, unread)
            self._pass_on(parser.finalize()[1], reply, unread)
        except (ValueError, LookupError, TypeError, RecursionError):
            reply.unfinished = True
            reply.content("".join(unread))

    def _pass_on(self, events: Iterable[dict[str, Any]], reply: Reply, unread: list[str]) -> None:
        for event in events:
            match event:
                case {"type": "region_chunk", "field": "content", "text": text}:
                    reply.content(text)
                    del unread[: len(text)]
                case {"type": "region_chunk", "field": field, "text": text} if (
                    field in _REASONING_FIELDS
                ):
                    reply.reasoning(text)
                    unread.clear()
                case {"type": "region_close", "field": "tool_calls", "value": value}:
                    if not self.tool_names:
                        reply.content("".join(unread))
                    for call in _listed(value) if self.tool_names else ():
                        function = call["function"]
                        arguments = function.get("arguments") or {}
                        reply.begin_call(str(function["name"]))
                        reply.arguments(
                            arguments if isinstance(arguments, str) else as_json(arguments)
                        )
                        reply.end_call()
                    unread.clear()
                case {"type": "region_close", "field": field} if field in _REASONING_FIELDS:
                    unread.clear()


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _tag(field: dict[str, Any], key: str, usual: str) -> str:
    """A pattern is no tag, so constraints then wait for the usual one."""
    return tag.strip() if isinstance(tag := field.get(key), str) else usual
