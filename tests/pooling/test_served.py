"""Embeddings, classes and scores over HTTP, and from `AsyncLLMEngine`."""

import asyncio
import base64
import json

import numpy as np
import openai
import pytest
import torch.nn.functional as F
from transformers import AutoTokenizer

from support.pooling import TEXTS, pair_logits, pooling_model, states
from support.servers import CHAT, COMPLETIONS, HELLO, Server, wait_for
from vllm import AsyncEngineArgs, AsyncLLMEngine, PoolingParams

EMBEDDINGS = "/v1/embeddings"
TEMPLATE = "{% for message in messages %}<s>{{ message.content }}</s>{% endfor %}"
CROSS_ENCODER = "bert", "ForSequenceClassification"


@pytest.fixture(scope="module")
def embedder():
    flags = "--served-model-name", "tiny", "--chat-template", TEMPLATE
    with Server(pooling_model()[0], *flags, "--hf-overrides.is_matryoshka", "true") as server:
        yield server.ready()


def expected(server, text, dimensions=None):
    ids = server.json("/tokenize", prompt=text)["tokens"]
    return F.normalize(states(pooling_model()[1], ids)[0, :dimensions], dim=0).numpy()


def test_the_openai_client(embedder):
    with openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="none") as client:
        for how in {}, {"encoding_format": "float"}, {"dimensions": 8}:  # Its default is base64.
            reply = client.embeddings.create(model="tiny", input=TEXTS, **how)
            assert [item.index for item in reply.data] == list(range(len(TEXTS)))
            for item, text in zip(reply.data, TEXTS, strict=True):
                vector = expected(embedder, text, how.get("dimensions"))
                assert item.embedding == pytest.approx(vector, abs=2e-5)
    counts = (embedder.json("/tokenize", prompt=text)["count"] for text in TEXTS)
    assert (reply.model, reply.usage.total_tokens) == ("tiny", sum(counts))
    wait_for(embedder.is_idle)
    assert embedder.metric("prompt_tokens_total") and not embedder.metric("generation_tokens_total")
    assert embedder.get("/health_generate").status_code == 200


def test_other_forms_of_input_and_output(embedder):
    vector, ids = expected(embedder, "hello"), embedder.json("/tokenize", prompt="hello")["tokens"]
    cut = {"input": "hello there", "truncate_prompt_tokens": len(ids)}
    for body in {"input": "hello"}, {"input": ids}, {"input": [ids]}, {"messages": HELLO}, cut:
        for path, key in (EMBEDDINGS, "embedding"), ("/pooling", "data"):
            assert embedder.json(path, **body)["data"][0][key] == pytest.approx(vector, abs=2e-5)
    how = {"encoding_format": "base64", "embed_dtype": "float16", "endianness": "big"}
    data = base64.b64decode(embedder.json("/invocations", input=ids, **how)["data"][0]["embedding"])
    assert np.frombuffer(data, ">f2") == pytest.approx(vector, abs=1e-3)
    (best,) = embedder.json("/rerank", query="dog", documents=["a", "dog"], top_n=1)["results"]
    assert (best["index"], best["document"]) == (1, {"text": "dog"})
    (item,) = embedder.json("/score", text_1="hello", text_2="dog")["data"]
    assert item["score"] == pytest.approx(vector @ expected(embedder, "dog"), abs=2e-5)


def test_queries_and_documents_are_cut_to_their_limits(embedder):
    def length(text):
        return embedder.json("/tokenize", prompt=text, add_special_tokens=False)["count"]

    query, document = "hello there", "the dog" + " jumps over the fox" * 300
    cuts = {"max_tokens_per_query": length("hello"), "max_tokens_per_doc": length("the dog")}
    score = pytest.approx(expected(embedder, "hello") @ expected(embedder, "the dog"), abs=2e-5)
    [result] = embedder.json("/rerank", query=query, documents=[document], **cuts)["results"]
    assert (result["relevance_score"], result["document"]["text"]) == (score, document)
    assert (
        embedder.json("/score", text_1=query, text_2=document, **cuts)["data"][0]["score"] == score
    )


@pytest.mark.parametrize("side", ["left", "right"])
def test_either_side_is_truncated_as_transformers_does(embedder, side):
    folder, model = pooling_model()
    tokenizer, text = AutoTokenizer.from_pretrained(folder, truncation_side=side), "hello dog " * 9
    ids = tokenizer(text, truncation=True, max_length=7)["input_ids"]
    reply = embedder.json(EMBEDDINGS, input=text, truncate_prompt_tokens=7, truncation_side=side)
    vector = F.normalize(states(model, ids)[0], dim=0).numpy()
    assert reply["data"][0]["embedding"] == pytest.approx(vector, abs=2e-5)


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        (COMPLETIONS, {"prompt": "a"}, 400, "is an embedding model"),
        (CHAT, {"messages": HELLO, "stream": True}, 400, "is an embedding model"),
        ("/classify", {"input": "a"}, 400, "is an embedding model"),
        (EMBEDDINGS, {"input": "a", "model": "other"}, 404, "does not exist"),
        (EMBEDDINGS, {}, 400, "input must be given"),
        (EMBEDDINGS, {"input": []}, 400, "at least one"),
        (EMBEDDINGS, {"input": [[]]}, 400, "empty"),
        (EMBEDDINGS, {"input": ["a", 1]}, 400, "input[1]"),
        (EMBEDDINGS, {"input": "\ud800"}, 400, "Unicode"),
        (EMBEDDINGS, {"input": ["a"] * 1025}, 400, "--max-completion-prompts"),
        (EMBEDDINGS, {"input": ["a", "a " * 600]}, 400, "truncate_prompt_tokens"),
        (EMBEDDINGS, {"input": "a", "encoding_format": "hex"}, 400, "encoding_format"),
        (EMBEDDINGS, {"input": "a", "dimensions": 0}, 400, "dimensions"),
        ("/score", {"text_1": ["a", "b"], "text_2": "c"}, 400, "as many as text_2"),
        ("/rerank", {"query": "a", "documents": []}, 400, "documents"),
        ("/rerank", {"query": "a", "documents": ["b"], "top_n": -1}, 400, "top_n"),
        ("/rerank", {"query": "a", "documents": ["b"], "instruction": "c"}, 400, "instruction"),
        ("/score", {"text_1": "a", "text_2": "b", "max_tokens_per_doc": -1}, 400, "per_doc"),
        (EMBEDDINGS, {"input": "a", "padding": "max_length"}, 400, "padding"),
    ],
)
def test_a_bad_request(embedder, path, body, status, message):
    response = embedder.post(path, body)
    assert response.status_code == status
    assert message in response.json()["error"]["message"]


@pytest.mark.slow
def test_a_cross_encoder():
    folder, model = pooling_model(*CROSS_ENCODER)
    scores = [pair_logits(folder, model, "a fox", text).sigmoid().item() for text in TEXTS]
    with Server(folder) as server:
        reply = server.ready().json("/v1/score", queries="a fox", documents=TEXTS)
        assert [item["score"] for item in reply["data"]] == pytest.approx(scores, abs=2e-5)
        for path in "/rerank", "/v1/rerank", "/v2/rerank":
            results = server.json(path, query="a fox", documents=TEXTS, top_n=3)["results"]
            assert [each["index"] for each in results] == np.argsort(scores)[:-4:-1].tolist()
            assert results[0]["document"] == {"text": TEXTS[np.argmax(scores)]}
            assert results[0]["relevance_score"] == pytest.approx(max(scores), abs=2e-5)
        (item,) = server.json("/classify", input="a")["data"]
        assert (item["label"], item["num_classes"], len(item["probs"])) == ("LABEL_0", 1, 1)
        assert "is a classifier" in server.post(EMBEDDINGS, {"input": "a"}).text


@pytest.mark.slow
def test_the_async_engine():
    async def embed():
        return [each async for each in engine.encode([5, 6], PoolingParams(), "a")]

    folder, model = pooling_model()
    args = AsyncEngineArgs(folder, device="cpu", dtype="float32")
    with AsyncLLMEngine.from_engine_args(args) as engine:
        (output,) = asyncio.run(embed())
    assert output.outputs.data @ F.normalize(states(model, [5, 6])[0], dim=0) > 0.9999


@pytest.mark.slow
def test_a_batch_file(tmp_path):
    from vllm_serve.batch.run import run_batch
    from vllm_serve.options import ServiceOptions

    bodies = {EMBEDDINGS: {"input": "a"}, "/rerank": {"query": "a", "documents": ["a", "b"]}}
    lines = (json.dumps({"custom_id": url, "url": url, "body": x}) for url, x in bodies.items())
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(lines))
    args = AsyncEngineArgs(pooling_model()[0], device="cpu")
    run_batch(str(source), str(target), False, args, ServiceOptions())
    first, second = (json.loads(x)["response"]["body"] for x in target.read_text().splitlines())
    assert len(first["data"][0]["embedding"]) == 64
    assert second["results"][0]["relevance_score"] == pytest.approx(1)
