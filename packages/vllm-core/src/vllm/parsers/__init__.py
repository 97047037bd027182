"""Splits a model's reply into content, reasoning and tool calls.

One reader serves streamed and whole replies, and gives the same result however the text is cut.

    parsers = Parsers(tokenizer, chat_template=source)

    plan = parsers.plan(body, prompt_token_ids)  # For each request. Raises VLLMValidationError.
    params.structured_outputs = plan.structured_outputs
    if plan.keep_special_tokens:
        params.skip_special_tokens = False

    reader = plan.reader()  # One for each choice.
    delta = reader.feed(text)  # .content, .reasoning and .tool_calls; false if all are empty.
    delta = reader.finish(last_text)  # With no `feed` before it, this is the whole message.
    reason = reader.finish_reason(engine_reason)  # "tool_calls" only if every call is finished.
"""

from vllm.parsers.plan import Parsers, ReplyPlan
from vllm.parsers.reply import Delta, ReplyReader, ToolCallDelta

__all__ = ["Delta", "Parsers", "ReplyPlan", "ReplyReader", "ToolCallDelta"]
