"""One model, answering the API's requests. Routes, plugins' routes and batches all use this."""

import asyncio
import re
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Self, TypeVar

from pydantic import BaseModel

from vllm.api import (
    TOOL_PARSERS,
    EngineArgs,
    Parsers,
    ReasoningParser,
    RequestOutput,
    VLLMValidationError,
    chat_images,
    checks,
    in_turn,
    load_chat_template,
    load_plugin_file,
    render_chat,
    resolve_chat_template,
)
from vllm_serve import limits
from vllm_serve.adapters import ServedAdapters, parse_modules
from vllm_serve.dialects.openai.chat import ChatReply
from vllm_serve.dialects.openai.completions import CompletionReply
from vllm_serve.dialects.openai.pooling import REPLIES, PoolingBody, PoolingReply
from vllm_serve.dialects.openai.protocol import (
    ChatCompletionRequest,
    Conversation,
    DetokenizeRequest,
    TokenizeRequest,
)
from vllm_serve.dialects.openai.reply import Json, Reply
from vllm_serve.dialects.openai.tools import with_plain_tools
from vllm_serve.engine.async_llm import AsyncLLM
from vllm_serve.engine.generation import Generation
from vllm_serve.engine.lanes import VALUE_CHARS, Size, size_of
from vllm_serve.errors import APIError
from vllm_serve.options import ServerOptions, ServiceOptions

T = TypeVar("T")


class Service:
    def __init__(
        self, engine: AsyncLLM, options: ServiceOptions, chat_template: str | None = None
    ) -> None:
        self.engine, self.options, self.chat_template = engine, options, chat_template
        self.model_names = list(options.served_model_name) or [
            engine.model_config.served_model_name
        ]
        self.adapters = ServedAdapters(engine, self.model_names)
        self.max_completion_prompts = options.max_completion_prompts or checks.env_int(
            "VLLM_MAX_COMPLETION_PROMPTS", 1024
        )
        self.parsers = Parsers(
            engine.tokenizer,
            tool_parser=options.tool_call_parser,
            reasoning_parser=engine.vllm_config.structured_outputs_config.reasoning_parser,
            chat_template=chat_template,
        )
        if options.enable_auto_tool_choice and self.parsers.tool_parser is None:
            known = f"one of {', '.join(TOOL_PARSERS.names())} with --enable-auto-tool-choice"
            checks.refuse("--tool-call-parser", None, f"{known}, as the template shows no format")
        # Served without an API key. A plugin may add a static page's path.
        self.public_paths = {"/health", "/ping", "/version", "/metrics"}
        # By path, the body of an error, for a route of another API.
        self.error_bodies: dict[str, Callable[[APIError], Json]] = {}
        self._preparing = 0
        self._started = int(time.time())

    @classmethod
    def start(cls, engine_args: EngineArgs, options: ServiceOptions) -> Self:
        """Load the model, after what is quick to fail."""
        template = load_chat_template(options.chat_template)
        if options.tool_parser_plugin:
            load_plugin_file(options.tool_parser_plugin)
        if options.tool_call_parser not in (None, "", "auto"):
            TOOL_PARSERS.claim(options.tool_call_parser or "")
        if (modules := parse_modules(options.lora_modules)) and not engine_args.enable_lora:
            checks.refuse("--lora-modules", options.lora_modules, "unset without --enable-lora")
        engine = AsyncLLM.from_engine_args(engine_args)
        try:
            service = cls(engine, options, template)
            for module in modules:
                asyncio.run(service.adapters.load(module))
            return service
        except BaseException:
            engine.shutdown()
            raise

    async def prepare(
        self,
        body: BaseModel,
        request_id: str | None = None,
        kind: Callable[..., Reply] | None = None,
    ) -> Reply | PoolingReply:
        """Check, template and tokenize, off the event loop. Nothing is queued.

        `kind` is a subclass of `ChatReply` or `CompletionReply` that answers in another API's form.
        """
        self._check_room(1, self._preparing)
        usual: Any = ChatReply if isinstance(body, ChatCompletionRequest) else CompletionReply
        if isinstance(body, PoolingBody):
            usual = REPLIES[type(body)]
        else:
            self.engine.preparer.check_generates()
        self._preparing += 1
        try:
            return await self.offload(body, partial(kind or usual, self, body, request_id))
        finally:
            self._preparing -= 1

    async def offload(self, body: BaseModel, job: Callable[[], T]) -> T:
        """Work on `body` in a thread, where it waits only for bodies of about its size."""
        size = size_of(vars(body))
        if isinstance(body, PoolingBody):
            size = size._replace(chars=size.chars + body.repeated_chars())
        return await self.engine.lanes.run(size, job)

    def submit(self, reply: Reply | PoolingReply) -> AbstractAsyncContextManager[Generation]:
        """Pass each item of the generation to `reply.chunks`. Leaving aborts what is left."""
        self._check_room(sum(len(request.engine_requests) for request in reply.requests))
        return self.engine.submit(reply.requests, self.options.stream_interval)

    async def whole(self, reply: Reply | PoolingReply) -> Json:
        outputs: dict[int, RequestOutput] = {}
        async with self.submit(reply) as generation:
            async for news in generation:
                outputs |= news
        if numbers := sum(map(_numbers, outputs.values())):
            size = Size(numbers * VALUE_CHARS)
            if len(outputs) > 1 or not isinstance(reply, PoolingReply):
                return await self.engine.lanes.run(size, partial(reply.whole, outputs))
        return reply.whole(outputs)

    def resolve_model(self, name: str | None) -> str:
        """The name to report for a request's `model`."""
        if name and name in self.adapters:
            return name
        if name and name not in self.model_names:
            message = f"The model `{name:.200}` does not exist. /v1/models lists those that do."
            raise APIError(404, message, "model")
        return self.model_names[0]

    def model_cards(self) -> list[Json]:
        model = self.engine.model_config
        card = {
            "object": "model",
            "created": self._started,
            "owned_by": "vllm",
            "root": model.model,
            "parent": None,
            "max_model_len": model.max_model_len,
            "permission": [{"id": "modelperm-0", "created": self._started, **_PERMISSION}],
        }
        adapted = {"parent": self.model_names[0]}
        return [{"id": name, **card} for name in self.model_names] + [
            {"id": name, **card, **adapted, "root": name} for name in list(self.adapters)
        ]

    def render(self, chat: Conversation) -> str:
        options, variables = self.options, chat.chat_template_kwargs or {}
        if chat.chat_template is not None and not options.trust_request_chat_template:
            raise VLLMValidationError(
                "A request may set chat_template only if the server has "
                "--trust-request-chat-template.",
                parameter="chat_template",
            )
        if chat.media_io_kwargs:
            checks.unsupported("media_io_kwargs", "options for decoding media")
        chat, template = with_plain_tools(chat), chat.chat_template or self.chat_template
        if chat.reasoning_effort is not None or chat.verbosity is not None:
            variables = self._style(chat, template) | variables
        hidden = chat.tool_choice == "none" and options.exclude_tools_when_tool_choice_none
        limits.check_arguments(chat.messages or (), options)
        prompt = render_chat(
            self.engine.tokenizer,
            chat.messages,
            chat_template=template,
            content_format=options.chat_template_content_format,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            tools=None if hidden else chat.tools,
            documents=chat.documents,
            chat_template_kwargs=(options.default_chat_template_kwargs or {}) | variables,
            image_placeholder=self.engine.preparer.image_placeholder,
        )
        if chat.reasoning_effort == "none" and not variables["enable_thinking"]:
            tags = self.parsers.reasoning_parser or ReasoningParser
            if prompt.rstrip().endswith(tags.start):  # The template has no switch for it.
                return f"{prompt.rstrip()}\n\n{tags.end}\n\n"
        return prompt

    def tokenize(self, body: TokenizeRequest) -> Json:
        self.resolve_model(body.model)
        if (body.prompt is None) == (body.messages is None):
            checks.refuse("prompt", body.prompt, "given if messages isn't, and only then")
        text = checks.text("prompt", self.render(body) if body.prompt is None else body.prompt)
        limits.check_text("prompt", [text], self.options)
        special = body.add_special_tokens
        special = body.messages is None if special is None else special
        tokenizer = self.tokenizer()
        tokens = in_turn(tokenizer.encode, text, add_special_tokens=special, verbose=False)
        if body.messages is not None and (images := chat_images(body.messages)):
            tokens = self.engine.preparer.with_images(tokens, images, body.mm_processor_kwargs)
        spellings = tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None
        return {
            "count": len(tokens),
            "max_model_len": self.engine.model_config.max_model_len,
            "tokens": tokens,
            "token_strs": spellings,
        }

    def detokenize(self, body: DetokenizeRequest) -> Json:
        self.resolve_model(body.model)
        tokens = checks.token_ids("tokens", body.tokens, self.engine.model_config.vocab_size)
        tokenizer, pieces = self.tokenizer(), self.engine.preparer.token_bytes()
        limits.check_text_size("tokens", sum(len(pieces[x]) for x in tokens), self.options)
        return {"prompt": tokenizer.decode(tokens)}

    def tokenizer(self) -> Any:
        if self.engine.tokenizer is None:
            raise VLLMValidationError("There is no tokenizer, because of --skip-tokenizer-init.")
        return self.engine.tokenizer

    def _style(self, chat: Conversation, template: str | None) -> Json:
        """The template's variables for `reasoning_effort` and `verbosity`."""
        variables: Json = {}
        text = resolve_chat_template(self.tokenizer(), template, chat.tools) or ""
        if (effort := chat.reasoning_effort) is not None:
            variables = dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
            # A template with a switch may raise for a level that it doesn't name.
            if effort != "none" or "enable_thinking" not in text or re.search("[\"']none", text):
                variables["reasoning_effort"] = effort
        if chat.verbosity is not None:
            if chat.verbosity != "medium" and "verbosity" not in text:
                expected = '"medium", as the chat template has no such setting'
                checks.refuse("verbosity", chat.verbosity, expected)
            variables["verbosity"] = chat.verbosity
        return variables

    def _check_room(self, sequences: int, ahead: int = 0) -> None:
        options, meter = self.options, self.engine.meter
        if not isinstance(options, ServerOptions):  # A batch paces itself.
            return
        if sequences > options.max_num_queued_reqs:  # Trying again would never help.
            limit = f"at most {options.max_num_queued_reqs} (--max-num-queued-reqs)"
            checks.refuse("n", sequences, f"such that prompts times n is {limit}")
        if meter.sequences + ahead + sequences > options.max_num_queued_reqs:
            full = f"{meter.sequences + ahead} sequences are open (--max-num-queued-reqs)"
        elif meter.backlog >= options.max_num_queued_tokens:
            full = f"{meter.backlog} prompt tokens are waiting (--max-num-queued-tokens)"
        else:
            return
        raise APIError(503, f"The queue is full: {full}. Try again shortly.")


def _numbers(output: RequestOutput) -> int:
    """About how many scores, or values of an embedding, there are to write."""
    scored = [output.prompt_logprobs, *(completion.logprobs for completion in output.outputs)]
    scores = sum(len(places) * len(places[-1] or "1") for places in scored if places)
    return scores if output.pooled is None else output.pooled.size


_PERMISSION = {
    "object": "model_permission",
    **dict.fromkeys(["allow_sampling", "allow_logprobs", "allow_view"], True),
    **dict.fromkeys(["allow_create_engine", "allow_search_indices", "allow_fine_tuning"], False),
    "organization": "*",
    "group": None,
    "is_blocking": False,
}
