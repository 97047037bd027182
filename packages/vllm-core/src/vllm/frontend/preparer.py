"""Admission: the one place where a request is checked, for the library and for every route."""

import itertools
import random
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vllm import checks
from vllm.config import EngineConfig
from vllm.config.media import may_be_multimodal
from vllm.frontend.constraints import SpecBuilder
from vllm.frontend.detokenizer import TokenBytes
from vllm.frontend.message_ends import MessageEnds
from vllm.frontend.pooling import PoolingReader, refuse_task
from vllm.frontend.prompts import PromptReader, Retokenize
from vllm.frontend.reasoning import ReasoningBudgets
from vllm.frontend.request import PreparedRequest
from vllm.frontend.sampling import SamplingRules, adapt_processor
from vllm.inputs import PromptType
from vllm.layers.transcriber import Transcriber
from vllm.lora.request import adapter_source
from vllm.outputs import RequestMetrics
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.types.messages import BeamSearch, EngineRequest, Sampling

if TYPE_CHECKING:
    from vllm.frontend.multimodal import MediaReader

_NO_TEXT = SamplingParams(max_tokens=1, detokenize=False)  # What a request that pools runs under.


class Preparer:
    """`max_model_len` is the engine's own, which may be less than the config's."""

    def __init__(
        self,
        config: EngineConfig,
        tokenizer: Any,
        max_model_len: int,
        *,
        supports_logits_processors: bool = True,
    ) -> None:
        model = config.model_config
        self._config, self.tokenizer = config, tokenizer
        self._supports_logits_processors = supports_logits_processors
        self.max_model_len = max_model_len
        self.vocab_size = model.vocab_size
        own_eos: Any = getattr(tokenizer, "eos_token_id", None)
        usable = own_eos is not None and own_eos < model.vocab_size
        self.eos_token_ids = model.eos_token_ids | {own_eos} if usable else model.eos_token_ids
        self._default_sampling = model.default_sampling
        self._rules = SamplingRules(model.vocab_size, self.eos_token_ids, config.limits, tokenizer)
        self.media: MediaReader | None = None
        self.transcriber: Transcriber | None = None
        if may_be_multimodal(model):  # Others are spared Pillow's import.
            from vllm.frontend.multimodal import load_media_reader
            from vllm.layers.multimodal import load_transcriber

            self.media = load_media_reader(config, tokenizer, max_model_len)
            self.transcriber = load_transcriber(model, tokenizer)
        self.placeholders = self.media.placeholders if self.media else {}  # For `render_chat`.
        caching = config.cache_config.enable_prefix_caching
        self._prompts = PromptReader(
            tokenizer, model.vocab_size, max_model_len, self.media, caching
        )
        self._pooling = None
        if model.pooling is not None:
            self._pooling = PoolingReader(model, tokenizer, self._prompts, max_model_len)
        self._specs = SpecBuilder(config, tokenizer)
        parser_name = config.structured_outputs_config.reasoning_parser
        self._budgets = ReasoningBudgets(tokenizer, parser_name)
        self._message_ends = MessageEnds(tokenizer, frozenset(model.eos_token_ids))
        self._ids = itertools.count()
        self._seeds = random.Random(model.seed % 2**64)
        self._tables: dict[tuple[bool, bool], TokenBytes] = {}

    def default_params(self, **given: Any) -> SamplingParams:
        """`given`, then the model's generation config, then the usual defaults."""
        return SamplingParams(**self._default_sampling | given)

    def check_generates(self) -> None:
        if self._pooling is not None:
            refuse_task(self._config.model_config, "generate text")

    def token_bytes(self, skip_special: bool = False, spaced: bool = True) -> TokenBytes:
        """A table from token id to bytes. It needs a tokenizer."""
        if (key := (skip_special, spaced)) not in self._tables:
            self._tables[key] = TokenBytes(self.tokenizer, *key)
        return self._tables[key]

    def schema_text(self, name: str, schema: dict[str, Any]) -> str:
        """The field `name`'s JSON Schema as text, if it is within the limits on constraints."""
        return self._specs.schema_text(name, schema)

    def chat_ids(self, text: str, cache_salt: str | None) -> list[int]:
        """A rendered chat's ids, however many. Its next turn reuses the work."""
        return self._prompts.encode(text, False, cache_salt)

    def chat_length(self, prompt: PromptType) -> int:
        """A rendered chat's tokens, its media's included. Or raises `PromptTooLongError`."""
        return len(self._prompts.read(prompt, None, None, add_special_tokens=False).token_ids)

    def with_media(self, text: str, ids: list[int], data: Any, options: Any) -> list[int]:
        """A rendered chat's ids, with the tokens of its images, videos and sounds."""
        if self.media is None:
            return ids
        retokenize = Retokenize(text, lambda longer: self.chat_ids(longer, None))
        return self.media.read(ids, data, options, None, retokenize)[0]

    def read_ahead(self, prompts: list[Any]) -> Iterable[Any]:
        """The same prompts, for `prepare`, while threads work on the media of those to come."""
        return self.media.read_ahead(prompts) if self.media and len(prompts) > 1 else prompts

    def prepare(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams | PoolingParams,
        *,
        priority: int | None = 0,
        arrival_time: float | None = None,
        lora_request: Any = None,
        add_special_tokens: bool = True,
        like: PreparedRequest | None = None,
        model_args: dict[str, Any] | None = None,
    ) -> PreparedRequest:
        """Check and tokenize a request, or raise `VLLMValidationError`. Nothing is queued.

        `like` was made from the same `SamplingParams`, so their checks aren't repeated.
        `model_args` are a `Transcriber`'s, and aren't checked.
        """
        arrival_time = time.time() if arrival_time is None else arrival_time
        arrival_time = checks.number("arrival_time", arrival_time)
        request_id = checks.text("request_id", request_id)
        priority = checks.integer("priority", priority or 0)
        adapter = None if lora_request is None else adapter_source(lora_request, self._config)
        finish_pooling = None
        if isinstance(params, PoolingParams):
            if self._pooling is None:
                refuse_task(self._config.model_config, "embed or classify")
            read = self._pooling.read(prompt, params, add_special_tokens)
            prompt, params, finish_pooling = read.prompt, _NO_TEXT, read.finish
            sampling = Sampling(pair_start=read.pair_start, pool_start=read.pool_start)
        elif like is not None:
            params, sampling = like.params, like.engine_requests[0].sampling
        elif isinstance(params, SamplingParams):
            self.check_generates()
            params = params.clone()
            sampling = self._rules.translate(params)
            if params.logits_processors and not self._supports_logits_processors:
                checks.unsupported("logits_processors", "way to send functions to another process")
        else:
            checks.refuse("sampling_params", params, "a SamplingParams")
        if model_args is not None:
            sampling = replace(sampling, model_args=model_args)
        text, ids, salt, encoder_inputs = self._prompts.read(
            prompt,
            params.max_tokens,
            params.truncate_prompt_tokens,
            add_special_tokens,
            keep_start=params.truncation_side == "right",
        )
        constraint, structure = None, params.structured_outputs or params.guided_decoding
        if structure and like is not None and like.constraint is not None:
            constraint = self._specs.after(structure, ids, like.constraint)
        elif structure:
            constraint = self._specs.build(structure, ids)
        room = max(self.max_model_len - len(ids), 1)
        max_tokens = min(params.max_tokens or room, room)
        if params.thinking_token_budget is not None:
            budget = self._budgets.after(ids, params.thinking_token_budget, max_tokens)
            sampling = replace(sampling, reasoning_budget=budget)
        width, search = params.best_of or params.n, None
        sequences = tuple(
            itertools.islice(self._ids, params.n if params.use_beam_search else width)
        )
        if params.use_beam_search:
            search = BeamSearch(sequences, width, params.length_penalty, params.early_stopping)
        streamed = params.output_kind is not RequestOutputKind.FINAL_ONLY and width == params.n
        message_ends = self._message_ends.find(ids)
        engine_requests = [
            EngineRequest(
                id=sequence,
                prompt=ids,
                max_tokens=max_tokens,
                sampling=self._for_sequence(sampling, params, index),
                priority=priority,
                cache_salt=salt,
                encoder_inputs=encoder_inputs,
                search=search,
                adapter=adapter,
                streamed=streamed,
                message_ends=message_ends,
            )
            for index, sequence in enumerate(sequences)
        ]
        as_text = params.detokenize and self.tokenizer is not None
        style = params.skip_special_tokens, params.spaces_between_special_tokens
        return PreparedRequest(
            request_id=request_id,
            prompt=text,
            prompt_token_ids=ids,
            params=params,
            engine_requests=engine_requests,
            constraint=constraint,
            lora_request=lora_request,
            metrics=RequestMetrics(arrival_time),
            text_bytes=self.token_bytes(*style) if as_text else None,
            token_bytes=self.token_bytes() if as_text else None,
            finish_pooling=finish_pooling,
        )

    def _for_sequence(self, sampling: Sampling, params: SamplingParams, index: int) -> Sampling:
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed + index
        return replace(
            sampling,
            seed=(seed + 2**63) % 2**64 - 2**63,
            # The others may then take the prompt from the prefix cache.
            prompt_logprobs=sampling.prompt_logprobs if index == 0 else None,
            logits_processors=tuple(map(adapt_processor, params.logits_processors or ())),
        )
