"""Classifiers of tokens, and rerankers that read a decoder's own logits."""

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Transformer
from sentence_transformers.cross_encoder.modules import LogitScore

from support.engines import start
from support.pooling import TEXTS, pooling_model
from vllm.exceptions import VLLMValidationError

QUIET = {"use_tqdm": False}
QUERY, DOCUMENTS = "why?", TEXTS[:3]
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if messages %}Is it? {% endif %}"
)
# As Qwen3-Reranker's users pass them to upstream.
OVERRIDES = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["n", "y"],
    "is_original_qwen3_reranker": True,
}


def assert_close(actual, expected, tolerance=5e-5):
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


def scores(llm, **options):
    return [each.outputs.score for each in llm.score(QUERY, DOCUMENTS, **options, **QUIET)]


def check_token_classes(name, model, texts):
    with start(name) as llm:
        for output in llm.encode(texts, pooling_task="token_classify", **QUIET):
            with torch.no_grad():
                logits = model(torch.tensor([output.prompt_token_ids])).logits[0]
            assert_close(output.outputs.data, logits.softmax(-1))
        with pytest.raises(VLLMValidationError, match="classifies tokens"):
            llm.classify("a")


@pytest.mark.parametrize("family", ["roberta", "distilbert", "modernbert", "qwen3"])
def test_token_classification(family):
    check_token_classes(*pooling_model(family, "ForTokenClassification", 5), TEXTS[:4])


@pytest.mark.thorough
def test_a_real_tagger():
    name = "dslim/bert-base-NER"
    model = transformers.AutoModelForTokenClassification.from_pretrained(name)
    check_token_classes(name, model, ["Ada Lovelace met Babbage in London.", "Nobody did."])


@pytest.mark.thorough
def test_a_real_mpnet():
    name, texts = "sentence-transformers/all-mpnet-base-v2", ["A cat.", "Rain, then sun. " * 50]
    with start(name) as llm:
        actual = [each.outputs.embedding for each in llm.embed(texts, **QUIET)]
    assert_close(actual, SentenceTransformer(name, device="cpu").encode(texts))


@pytest.mark.parametrize("false_token", [None, 40])
def test_a_reranker_that_sentence_transformers_saved(false_token, tmp_path):
    folder, _ = pooling_model("qwen3", "ForCausalLM")
    options = {"processor_kwargs": {"chat_template": TEMPLATE}}
    first = Transformer(folder, transformer_task="text-generation", **options)
    prompts = {"prompts": {"query": "Judge."}, "default_prompt_name": "query"}
    parts = [first, LogitScore(50, false_token)]
    CrossEncoder(modules=parts, device="cpu", **prompts).save(str(tmp_path))
    reference, pairs = CrossEncoder(str(tmp_path), device="cpu"), [(QUERY, x) for x in DOCUMENTS]
    with start(tmp_path) as llm:
        assert_close(scores(llm), reference.predict(pairs))
        assert_close(
            scores(llm, instruction="Be kind."), reference.predict(pairs, prompt="Be kind.")
        )


def test_a_reranker_by_upstreams_overrides():
    folder, model = pooling_model("qwen3", "ForCausalLM")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.convert_tokens_to_ids(OVERRIDES["classifier_from_token"])

    def chances(text):
        tokens = tokenizer.encode(text, add_special_tokens=False)
        return model(torch.tensor([tokens])).logits[0, -1, ids].softmax(0)

    template = "{{ instruction }}|{{ messages[-2].content }}|{{ messages[-1].content }}="
    with start(folder, hf_overrides=OVERRIDES, max_num_batched_tokens=16) as llm:
        expected = [chances(f"Judge|{QUERY}|{each}=")[1] for each in DOCUMENTS]
        assert_close(scores(llm, chat_template=template, instruction="Judge"), expected)
        with pytest.raises(VLLMValidationError, match="instruction must be unset"):
            scores(llm, chat_template=template.partition("|")[2], instruction="Judge")
    with start(folder, hf_overrides=OVERRIDES | {"method": "no_post_processing"}) as llm:
        [output] = llm.classify("so", tokenization_kwargs={"add_special_tokens": False}, **QUIET)
        assert_close(output.outputs.probs, chances("so"))
    with pytest.raises(VLLMValidationError, match="as the vocabulary spells them"):
        start(folder, hf_overrides=OVERRIDES | {"classifier_from_token": ["n", "perhaps"]})
