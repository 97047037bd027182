"""One model, answering the API's requests. Routes, plugins' routes and batches all use this."""

import asyncio
import re
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar
from uuid import uuid4

from pydantic import BaseModel

from vllm.api import (
    TOOL_PARSERS,
    Conversation,
    EngineArgs,
    Parsers,
    ReasoningParser,
    RequestOutput,
    SamplingParams,
    VLLMValidationError,
    checks,
    in_turn,
    load_chat_template,
    multi_modal_data,
    render_chat,
    resolve_chat_template,
)
from vllm_serve import limits, preflight
from vllm_serve.adapters import ServedAdapters
from vllm_serve.dialects.fields import Json
from vllm_serve.dialects.openai.chat import ChatReply
from vllm_serve.dialects.openai.completions import CompletionReply
from vllm_serve.dialects.openai.conversation import read_conversation
from vllm_serve.dialects.openai.pooling import REPLIES, PoolingBody, PoolingReply, PoolingRequest
from vllm_serve.dialects.openai.protocol import (
    ChatCompletionRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
)
from vllm_serve.dialects.reply import GenerationReply, client_names
from vllm_serve.dialects.strict_calls import CallValidator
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
        self.call_validator = CallValidator(engine)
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
        preflight.load_tool_parser(options)
        modules = preflight.lora_modules(engine_args, options)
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
        kind: Callable[..., GenerationReply] | None = None,
    ) -> GenerationReply | PoolingReply:
        """Check, template and tokenize, off the event loop. Nothing is queued.

        `kind` answers in another API's form. It is a subclass of `GenerationReply`, as `ChatReply`
        and `CompletionReply` are.
        """
        self.check_room(1, self._preparing)
        usual: Any = ChatReply if isinstance(body, ChatCompletionRequest) else CompletionReply
        if isinstance(body, PoolingBody):
            usual = REPLIES[type(body)]
        else:
            self.engine.preparer.check_generates()
        self._preparing += 1
        try:
            reply = await self.offload(body, partial(kind or usual, self, body, request_id))
            if isinstance(reply, GenerationReply):
                await reply.admit()
            return reply
        finally:
            self._preparing -= 1

    async def offload(self, body: BaseModel, job: Callable[[], T]) -> T:
        """Work on `body` in a thread, where it waits only for bodies of about its size."""
        size = size_of(vars(body))
        if isinstance(body, PoolingBody):
            size = size._replace(chars=size.chars + body.repeated_chars())
        return await self.engine.lanes.run(size, job)

    def submit(
        self, reply: GenerationReply | PoolingReply
    ) -> AbstractAsyncContextManager[Generation]:
        """Pass each item of the generation to `reply.chunks`. Leaving aborts what is left."""
        self.check_room(sum(len(request.engine_requests) for request in reply.requests))
        check = reply.output_check if isinstance(reply, GenerationReply) else None
        return self.engine.submit(reply.requests, self.options.stream_interval, check)

    async def whole(self, reply: GenerationReply | PoolingReply) -> Json:
        outputs: dict[int, RequestOutput] = {}
        async with self.submit(reply) as generation:
            async for updates in generation:
                outputs |= updates
        if numbers := sum(map(_numbers, outputs.values())):
            size = Size(numbers * VALUE_CHARS)
            if len(outputs) > 1 or not isinstance(reply, PoolingReply):
                return await self.engine.lanes.run(size, partial(reply.whole, outputs))
        return reply.whole(outputs)

    async def probe(self) -> None:
        """Have the model give one result."""
        preparer = self.engine.preparer
        if preparer.media and preparer.media.cross and preparer.transcriber:  # It must hear some.
            prompt: Any = {"prompt_token_ids": [0], "multi_modal_data": {"audio": [0.0]}}
            async for _ in self.engine.generate(prompt, SamplingParams(max_tokens=1), uuid4().hex):
                pass
            return
        body: Any = CompletionRequest(prompt=[0], max_tokens=1)
        body = PoolingRequest(input=[0]) if self.engine.model_config.pooling else body
        await self.whole(await self.prepare(body))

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

    def render(self, conversation: Conversation) -> str:
        """The prompt's text, with the server's template and its options."""
        options, own_template = self.options, conversation.chat_template
        if own_template is not None and not options.trust_request_chat_template:
            raise VLLMValidationError(
                "A request may set chat_template only if the server has "
                "--trust-request-chat-template.",
                parameter="chat_template",
            )
        limits.check_arguments(conversation.messages, options)
        template = own_template or self.chat_template
        variables = self._style(conversation, template)
        variables.update(conversation.chat_template_kwargs or {})
        hides_tools = options.exclude_tools_when_tool_choice_none
        hidden = hides_tools and conversation.tool_choice.mode == "none"
        shown = replace(
            conversation,
            tools=[] if hidden else conversation.tools,
            chat_template=template,
            chat_template_kwargs=(options.default_chat_template_kwargs or {}) | variables,
        )
        prompt = render_chat(
            self.engine.tokenizer,
            shown,
            content_format=options.chat_template_content_format,
            placeholders=self.engine.preparer.placeholders,
        )
        if conversation.reasoning.enabled is False and not variables["enable_thinking"]:
            tags = self.parsers.reasoning_parser or ReasoningParser
            if prompt.rstrip().endswith(tags.start):  # The template has no switch for it.
                return f"{prompt.rstrip()}\n\n{tags.end}\n\n"
        return prompt

    def conversation_tokens(
        self, conversation: Conversation, add_special_tokens: bool = False
    ) -> list[int]:
        """Its prompt, which need not fit the context. Nothing of it is kept."""
        encode = partial(self._encode, add_special_tokens=add_special_tokens)
        return self._tokens(conversation, encode)

    def chat_tokens(self, conversation: Conversation, cache_salt: str | None) -> list[int]:
        """The same, sharing the work with the other requests that have this salt."""

        def encode(text: str) -> list[int]:
            limits.check_text("prompt", [checks.text("prompt", text)], self.options)
            return self.engine.preparer.chat_ids(text, cache_salt)

        return self._tokens(conversation, encode)

    def tokenize(self, body: TokenizeRequest) -> Json:
        self.resolve_model(body.model)
        if (body.prompt is None) == (body.messages is None):
            checks.refuse("prompt", body.prompt, "given if messages isn't, and only then")
        if body.prompt is None:
            tokens = self.conversation_tokens(
                read_conversation(body), bool(body.add_special_tokens)
            )
        else:
            tokens = self._encode(body.prompt, body.add_special_tokens is not False)
        tokenizer = self.tokenizer()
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

    def _tokens(self, conversation: Conversation, encode: Callable[[str], list[int]]) -> list[int]:
        text = self.render(conversation)
        with client_names({}, conversation.field):
            tokens = encode(text)
            if data := multi_modal_data(conversation.messages):
                options = conversation.mm_processor_kwargs
                return self.engine.preparer.with_media(text, tokens, data, options)
        return tokens

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        limits.check_text("prompt", [checks.text("prompt", text)], self.options)
        encode = self.tokenizer().encode
        return in_turn(encode, text, add_special_tokens=add_special_tokens, verbose=False)

    def _style(self, conversation: Conversation, template: str | None) -> Json:
        """The template's variables for reasoning and verbosity."""
        reasoning, verbosity = conversation.reasoning, conversation.verbosity
        variables: Json = {}
        text = ""
        if reasoning.enabled is False or verbosity is not None:
            tools = [tool.definition for tool in conversation.tools] or None
            text = resolve_chat_template(self.tokenizer(), template, tools) or ""
        if reasoning.enabled is not None:
            variables = dict.fromkeys(("enable_thinking", "thinking"), reasoning.enabled)
        # A template with a switch may raise for a level that it doesn't name.
        takes_none = "enable_thinking" not in text or re.search("[\"']none", text)
        if reasoning.effort is not None:
            variables["reasoning_effort"] = reasoning.effort
        elif reasoning.enabled is False and takes_none:
            variables["reasoning_effort"] = "none"
        if verbosity is not None:
            if verbosity != "medium" and "verbosity" not in text:
                expected = '"medium", as the chat template has no such setting'
                checks.refuse(conversation.verbosity_field, verbosity, expected)
            variables["verbosity"] = verbosity
        return variables

    def check_room(self, sequences: int, ahead: int = 0) -> None:
        """Refuse so many more sequences if the queue is full. `ahead` are being prepared."""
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
