"""The tags that families reason in, where those aren't `<think>` and `</think>`."""

from typing import Any

from vllm.api import ReasoningParser


class SeedOssReasoning(ReasoningParser):
    start, end = "<seed:think>", "</seed:think>"


class MiniMaxM3Reasoning(ReasoningParser):
    start, end = "<mm:think>", "</mm:think>"


class MistralReasoning(ReasoningParser):
    start, end = "[THINK]", "[/THINK]"


class Gemma4Reasoning(ReasoningParser):
    start, label, end = "<|channel>", "thought\n", "<channel|>"


class HunyuanReasoning(ReasoningParser):
    @classmethod
    def recognizes(cls, chat_template: str) -> bool:
        return "<tool_sep{}>" in chat_template

    @classmethod
    def for_tokenizer(cls, tokenizer: Any) -> type[ReasoningParser]:
        suffix = token_suffix(tokenizer)

        class Suffixed(ReasoningParser):
            start, end = f"<think{suffix}>", f"</think{suffix}>"

        return Suffixed


def token_suffix(tokenizer: Any) -> str:
    return getattr(tokenizer, "init_kwargs", {}).get("token_suffix") or ""
