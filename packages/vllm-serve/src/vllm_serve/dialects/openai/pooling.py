"""Embeddings, classes and scores: the bodies of their requests, and their replies."""

from __future__ import annotations

import base64
import time
import uuid
from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from pydantic import AliasChoices, Field

from vllm.api import PoolingParams, PreparedRequest, RequestOutput, Scoring, checks, first_tokens
from vllm_serve import limits
from vllm_serve.dialects.fields import Body, CacheSalt, Json, List, Object, TokenIds
from vllm_serve.dialects.openai.conversation import read_conversation
from vllm_serve.dialects.openai.protocol import ChatFields
from vllm_serve.errors import APIError

if TYPE_CHECKING:
    from vllm_serve.service import Service

Texts = str | List[str]

_CUTS = "max_tokens_per_query", "max_tokens_per_doc"
_UNBUILT_FOR_PAIRS = {
    "chat_template_kwargs": "template variables for scoring",
    "max_chunks_per_doc": "splitting of documents",
}


def _listed(texts: Texts) -> list[str]:
    return [texts] if isinstance(texts, str) else texts


class PoolingBody(Body):
    """A field that `PoolingParams` has too is passed to it."""

    use_activation: bool | None = None
    normalize: bool | None = None
    activation: bool | None = None
    softmax: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None
    prompt_name: str | None = None
    add_special_tokens: bool | None = None
    priority: int | None = None
    request_id: str | None = None
    cache_salt: CacheSalt | None = None
    user: str | None = None
    padding: str | None = None

    def repeated_chars(self) -> int:
        """How much text its prompts hold, beyond what the body does."""
        return 0


class ClassificationRequest(PoolingBody, ChatFields):
    input: Texts | TokenIds | List[TokenIds] | None = Field(None, union_mode="left_to_right")


class EmbeddingRequest(ClassificationRequest):
    encoding_format: Literal["float", "base64"] | None = None
    embed_dtype: Literal["float32", "float16"] | None = None  # These two are for base64.
    endianness: Literal["native", "little", "big"] | None = None
    dimensions: int | None = None


class PoolingRequest(EmbeddingRequest):
    task: str | None = None


class PairsBody(PoolingBody):
    """Queries, and documents to score against them."""

    names: ClassVar[tuple[str, str]]
    max_tokens_per_query: int | None = None  # 0 is no limit.
    max_tokens_per_doc: int | None = None
    instruction: str | None = None
    chat_template_kwargs: Object | None = None
    max_chunks_per_doc: int | None = None

    def repeated_chars(self) -> int:
        queries, documents = (_listed(getattr(self, name)) for name in self.names)
        shared = len(self.instruction or "") + (len(queries[0]) if len(queries) == 1 else 0)
        return shared * len(documents)


class ScoreRequest(PairsBody):
    names = "text_1", "text_2"
    text_1: Texts = Field(validation_alias=AliasChoices("text_1", "queries", "data_1"))
    text_2: Texts = Field(validation_alias=AliasChoices("text_2", "documents", "items", "data_2"))


class RerankRequest(PairsBody):
    names = "query", "documents"
    query: str
    documents: List[str]
    top_n: int | None = None


class PoolingReply:
    """Made on a worker thread, where it checks the body and fills `requests`."""

    stream = False
    id_prefix: ClassVar[str] = "pool"
    task: ClassVar[str | None] = None
    _parameter = "input"

    def __init__(self, service: Service, body: PoolingBody, request_id: str | None) -> None:
        arrival_time, options = time.time(), service.options
        self._service = service
        self._body: Any = body
        suffix = checks.text("request_id", request_id or body.request_id or uuid.uuid4().hex)
        self._envelope = {
            "id": f"{self.id_prefix}-{suffix[:256]}",
            "object": "list",
            "created": int(arrival_time),
            "model": service.resolve_model(body.model),
        }
        checks.choice("padding", body.padding or "do_not_pad", ("do_not_pad",))
        given: Any = {x.name: getattr(body, x.name, None) for x in fields(PoolingParams)}
        params = PoolingParams(**given | ({"task": self.task} if self.task else {}))
        prompts, name = self._prompts(), self._parameter
        maximum = service.max_completion_prompts
        limits.check_count(name, len(prompts), maximum, "prompts", "--max-completion-prompts")
        if params.truncate_prompt_tokens:  # Or else each has to fit.
            texts = (x for each in prompts for x in each.values() if isinstance(x, str))
            limits.check_text(name, texts, options)
        templated, special = getattr(body, "messages", None), body.add_special_tokens
        self.requests: list[PreparedRequest] = []
        self._tokens = 0
        for prompt in prompts:
            request = service.engine.preparer.prepare(
                f"{self._envelope['id']}-{uuid.uuid4().hex[:12]}",  # A client's may not be unique.
                {**prompt, "cache_salt": body.cache_salt},  # type: ignore[arg-type]
                params,
                priority=body.priority,
                lora_request=service.adapters.get(body.model or ""),
                arrival_time=arrival_time,
                add_special_tokens=not templated if special is None else special,
            )
            self.requests.append(request)
            self._tokens += len(request.prompt_token_ids)
            maximum = options.max_request_tokens
            limits.check_count(
                name, self._tokens, maximum, "tokens or more", "--max-request-tokens"
            )

    def whole(self, outputs: Mapping[int, RequestOutput]) -> Json:
        ordered = [outputs[request_index] for request_index in range(len(self.requests))]
        if any(x.pooled is None or not np.isfinite(x.pooled).all() for x in ordered):
            raise APIError(500, "The model gave no finite result. A wider --dtype may help.")
        counts = dict.fromkeys(("prompt_tokens", "total_tokens"), self._tokens)
        usage = counts | {"completion_tokens": 0}
        return {**self._envelope, **self._results(ordered), "usage": usage}

    def _prompts(self) -> list[dict[str, Any]]:
        body = self._body
        if (body.input is None) == (body.messages is None):
            checks.refuse("input", body.input, "given if messages isn't, and only then")
        if body.messages is not None:
            conversation = read_conversation(body)
            conversation.add_generation_prompt = bool(body.add_generation_prompt)
            text = self._service.render(conversation)
            return [{"prompt": text, "templated": True}]
        if body.input == []:
            checks.refuse("input", body.input, "a text, or a list of at least one")
        single = isinstance(body.input, str) or isinstance(body.input[0], int)
        listed = [body.input] if single else body.input
        return [{"prompt" if isinstance(x, str) else "prompt_token_ids": x} for x in listed]

    def _results(self, outputs: list[RequestOutput]) -> Json:
        return {"data": [{"index": i, **self._item(x.pooled)} for i, x in enumerate(outputs)]}

    def _item(self, values: Any) -> Json:
        return {"object": "pooling", "data": self._encoded(values)}

    def _encoded(self, values: np.ndarray) -> Any:
        body = self._body
        if body.encoding_format != "base64":
            return values.tolist()
        dtype = np.dtype(body.embed_dtype or "float32").newbyteorder(body.endianness or "little")
        return base64.b64encode(values.astype(dtype).tobytes()).decode()


class EmbeddingReply(PoolingReply):
    id_prefix, task = "embd", "embed"

    def _item(self, values: Any) -> Json:
        return {"object": "embedding", "embedding": self._encoded(values)}


class ClassificationReply(PoolingReply):
    id_prefix = task = "classify"

    def _item(self, values: Any) -> Json:
        label = self._service.engine.model_config.hf_config.id2label.get(int(values.argmax()))
        return {"label": label, "probs": values.tolist(), "num_classes": len(values)}


class ScoreReply(PoolingReply):
    id_prefix, _parameter = "score", "text_2"

    def _prompts(self) -> list[dict[str, Any]]:
        body = self._body
        body.refuse_unbuilt(_UNBUILT_FOR_PAIRS)
        first, second = map(self._cut, body.names, _CUTS)
        model = self._service.engine.model_config
        # An embedding model's template is for `messages`.
        crossed = model.pooling is not None and model.pooling.task == "classify"
        self._scoring = Scoring(
            model,
            first,
            second,
            body.names,
            chat_template=self._service.chat_template if crossed else None,
            instruction=body.instruction,
        )
        return self._scoring.prompts

    def _cut(self, name: str, limit: str) -> list[str]:
        texts, service = _listed(getattr(self._body, name)), self._service
        if not (maximum := checks.integer(limit, getattr(self._body, limit) or 0, 0)):
            return texts
        if not service.tokenizer().is_fast:
            checks.refuse(
                limit, maximum, "unset, as this tokenizer can't tell where its tokens are"
            )
        allowed = service.max_completion_prompts
        limits.check_count(name, len(texts), allowed, "prompts", "--max-completion-prompts")
        limits.check_text(name, texts, service.options)
        return [first_tokens(service.tokenizer(), checks.text(name, x), maximum) for x in texts]

    def _results(self, outputs: list[RequestOutput]) -> Json:
        return super()._results(self._scoring.combine(outputs))

    def _item(self, values: Any) -> Json:
        return {"object": "score", "score": values.item()}


class RerankReply(ScoreReply):
    id_prefix, _parameter = "rerank", "documents"

    def _prompts(self) -> list[dict[str, Any]]:
        checks.integer("top_n", self._body.top_n or 0, 0)
        return super()._prompts()

    def _results(self, outputs: list[RequestOutput]) -> Json:
        scored = zip(super()._results(outputs)["data"], self._body.documents, strict=True)
        results = [
            {"index": item["index"], "document": {"text": text}, "relevance_score": item["score"]}
            for item, text in scored
        ]
        results.sort(key=lambda result: -result["relevance_score"])
        return {"results": results[: self._body.top_n or None]}


REPLIES: dict[type[PoolingBody], type[PoolingReply]] = {
    PoolingRequest: PoolingReply,
    EmbeddingRequest: EmbeddingReply,
    ClassificationRequest: ClassificationReply,
    ScoreRequest: ScoreReply,
    RerankRequest: RerankReply,
}
BODIES: dict[str, type[PoolingBody]] = {  # By route.
    "/v1/embeddings": EmbeddingRequest,
    "/pooling": PoolingRequest,
    "/classify": ClassificationRequest,
    **dict.fromkeys(("/score", "/v1/score"), ScoreRequest),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), RerankRequest),
}
