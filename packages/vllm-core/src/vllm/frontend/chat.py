"""From a conversation to a prompt. Transformers renders the template, in Jinja's sandbox."""

import inspect
import json
import os
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

from vllm import checks
from vllm.exceptions import VLLMValidationError
from vllm.frontend.fitting import Template, fit
from vllm.frontend.rewrites import Chat
from vllm.frontend.turns import as_turn, with_content_as
from vllm.types.conversation import Conversation, MediaPart, media_parts

CONTENT_FORMATS: tuple[str, ...] = ("auto", "string", "openai")

# The arguments of the renderer that `chat_template_kwargs` may set.
_SETTABLE = {"add_generation_prompt", "continue_final_message", "tools", "documents"}


def load_chat_template(source: str | os.PathLike[str] | None) -> str | None:
    """A template from a file, or the text itself. Never pass this what a client sent."""
    if source is None:
        return None
    if not isinstance(source, os.PathLike) and "{" in checks.text("chat_template", source):
        return os.fspath(source)
    path = Path(source).expanduser()
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".json":
            text = json.loads(text)["chat_template"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise VLLMValidationError(
            "chat_template must be Jinja text, a UTF-8 file of it, or a JSON file with the key "
            f"'chat_template'. Reading {str(path)!r} failed: {error}.",
            parameter="chat_template",
        ) from error
    if "{" not in checks.text("chat_template", text):
        checks.refuse("chat_template", str(path), "a file that holds a Jinja template")
    # Blank lines outside the outermost tags come from an editor, and would enter each prompt.
    text = text.lstrip() if text.lstrip().startswith("{") else text
    return text.rstrip() if text.rstrip().endswith("}") else text


def resolve_chat_template(
    tokenizer: Any, chat_template: str | None = None, tools: Any = None, **unused: Any
) -> str | None:
    """The template given, or else the tokenizer's own, or None."""
    if chat_template is None and not getattr(tokenizer, "chat_template", None):
        return None
    try:
        return tokenizer.get_chat_template(chat_template, tools).removeprefix("\ufeff")
    except ValueError:  # There are several, and none is the default.
        return None


def render_chat(
    tokenizer: Any,
    conversation: Conversation,
    *,
    content_format: str | None = "auto",
    placeholders: Mapping[str, str] | None = None,
) -> str:
    """The prompt's text. It holds its special tokens, so tokenize it without adding more.

    With the preparer's `placeholders`, it also has one for each image, video and sound.
    """
    messages, field = conversation.messages, conversation.field
    if tokenizer is None:
        raise VLLMValidationError(
            "Chat needs a tokenizer. Start without skip_tokenizer_init.", parameter=field
        )
    if not messages:
        checks.refuse(field, messages, "a list of at least one message")
    opens_reply = conversation.add_generation_prompt
    variables = {
        "add_generation_prompt": opens_reply is None or opens_reply,
        "continue_final_message": conversation.continue_final_message or False,
        "tools": [tool.definition for tool in conversation.tools if not tool.deferred],
        "documents": conversation.documents,
        **_variables(tokenizer, conversation.chat_template_kwargs),
    }
    tools, documents = (_listed(name, variables.pop(name)) for name in ("tools", "documents"))
    documents = [checks.mapping("documents", document) for document in documents]
    flags = "add_generation_prompt", "continue_final_message"
    if all([checks.boolean(name, variables[name]) for name in flags]):  # noqa: C419
        checks.refuse("add_generation_prompt", True, "False with continue_final_message")
    if (chat_template := conversation.chat_template) is not None:
        checks.text("chat_template", chat_template)
    template = resolve_chat_template(tokenizer, chat_template, tools or None)
    if template is None:
        raise VLLMValidationError(
            "This model has no chat template. Give one with chat_template (--chat-template), or "
            "send a plain prompt.",
            parameter="chat_template",
        )
    form = checks.choice("chat_template_content_format", content_format or "auto", CONTENT_FORMATS)
    media, placeholders = media_parts(messages), placeholders or {}
    for part in media:
        if part.modality not in placeholders:
            _refuse_part(field, part, placeholders)
    as_parts = form == "openai"
    if form == "auto":
        as_parts = _wants_parts(template, bool(media))
    chat = Chat([as_turn(message) for message in messages], tools, documents)
    tokens = tuple((k, x) for k, x in tokenizer.special_tokens_map.items() if isinstance(x, str))
    try:
        chat = fit(chat, messages, Template(template, as_parts, tokens), variables)
        return tokenizer.apply_chat_template(
            with_content_as(chat.messages, as_parts, placeholders),
            tools=chat.tools or None,
            documents=chat.documents or None,
            chat_template=template,
            tokenize=False,
            **variables,
        )
    except VLLMValidationError:
        raise
    except Exception as error:  # A template is a program, and may raise anything.
        raise VLLMValidationError(
            f"The chat template failed on these messages: {error}", parameter=field
        ) from error


def _refuse_part(field: str, part: MediaPart, known: Mapping[str, str]) -> NoReturn:
    what = {"image": "an image", "video": "a video"}.get(part.modality, part.modality)
    name, kinds = f"{part.field}.type", " or ".join(["text", *known])
    model = f"takes no {part.modality}" if known else "is not multimodal"
    raise VLLMValidationError(
        f"A part of {field} is {what}, and this model {model}: {name} must be a kind of {kinds}.",
        parameter=name,
    )


def _listed(name: str, value: Any) -> list[Any]:
    return [] if value is None else checks.items(name, value)


def _variables(tokenizer: Any, given: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if given is None:
        return {}
    own = {*inspect.signature(tokenizer.apply_chat_template).parameters, "self", "messages"}
    for name in checks.mapping("chat_template_kwargs", given):
        if not isinstance(name, str) or name in own - _SETTABLE:
            checks.refuse("chat_template_kwargs", name, "keyed by the template's own variables")
    return given


@lru_cache(maxsize=16)
def _wants_parts(template: str, has_media: bool) -> bool:
    """Whether the template shows content only as a list of parts, or places media by itself."""
    from transformers.utils.chat_template_utils import render_jinja_template

    def shown(content: Any) -> str:
        conversation = [{"role": "user", "content": content}]
        try:
            texts, _ = render_jinja_template(
                [conversation], chat_template=template, bos_token="", eos_token=""
            )
        except Exception:
            return ""
        return texts[0]

    plain, parts = shown("probe"), shown([{"type": "text", "text": "probe"}])
    if has_media and parts == plain:  # One for transcription may show no user's text in either.
        return bool(parts)
    return "probe" in parts and "probe" not in plain
