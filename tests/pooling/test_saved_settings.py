"""What sentence-transformers saves beside a model's modules, against that library's results."""

import json

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from support.checkpoints import edit_json
from support.engines import start
from support.pooling import TEXTS, pooling_model
from vllm import PoolingParams
from vllm.exceptions import CheckpointError, VLLMValidationError

PROMPTS = {"prompts": {"query": "the query: ", "document": "doc: "}, "default_prompt_name": "query"}
METHODS = "lasttoken", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "cls"
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}answer:{% endif %}"
)
CUT = {"truncate_prompt_tokens": -1, "use_tqdm": False}


def save(folder, *later, family="bert", **settings):
    first = modules.Transformer(pooling_model(family)[0], max_seq_length=60)
    parts = [first, *(later or [modules.Pooling(64)])]
    model = SentenceTransformer(modules=parts, device="cpu", **settings)
    model.save(str(folder), create_model_card=False)


def library(folder):
    return SentenceTransformer(str(folder), device="cpu")


def embed(llm, prompts, **params):
    return [each.outputs.embedding for each in llm.embed(prompts, PoolingParams(**params), **CUT)]


def scores(llm, query, documents):
    return [each.outputs.score for each in llm.score(query, documents, **CUT)]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=5e-5, rtol=1e-5)


def through_the_template(folder):
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    file = folder / "sentence_bert_config.json"
    text = json.loads(file.read_text())["modality_config"]["text"]
    edit_json(
        file,
        modality_config={"text": text, "message": text | {"format": "flat"}},
        processing_kwargs={"chat_template": {"add_generation_prompt": True}},
    )


@pytest.mark.parametrize("include_prompt", [True, False])
def test_prompts(include_prompt, tmp_path):
    save(tmp_path, modules.Pooling(64, METHODS, include_prompt=include_prompt), **PROMPTS)
    reference = library(tmp_path)
    with start(tmp_path) as llm:
        assert_close(embed(llm, TEXTS), reference.encode(TEXTS))
        assert_close(embed(llm, TEXTS, prompt_name="document"), reference.encode_document(TEXTS))
        bare = reference.encode(TEXTS[:2], prompt="")
        assert_close(embed(llm, TEXTS[:2], prompt_name=""), bare)
        assert_close(embed(llm, llm.get_tokenizer()(TEXTS[:2]).input_ids), bare)
        with pytest.raises(VLLMValidationError, match=r"prompt_name.*document, query"):
            embed(llm, "a", prompt_name="passage")


@pytest.mark.parametrize("similarity", ["cosine", "dot", "euclidean", "manhattan"])
def test_truncate_dim_and_the_similarity(similarity, tmp_path):
    later = modules.Pooling(64), modules.Normalize()
    save(tmp_path, *later, truncate_dim=16, similarity_fn_name=similarity)
    reference = library(tmp_path)
    expected = reference.encode(TEXTS)
    with start(tmp_path) as llm:
        assert_close(embed(llm, TEXTS), expected)
        similarities = reference.similarity(expected[0], expected[1:])[0]
        assert_close(scores(llm, TEXTS[0], TEXTS[1:]), similarities)


def test_a_chat_template(tmp_path):
    save(tmp_path, modules.Pooling(64, ("lasttoken", "mean")), family="llama", **PROMPTS)
    through_the_template(tmp_path)
    with start(tmp_path) as llm:
        assert_close(embed(llm, TEXTS), library(tmp_path).encode(TEXTS))


@pytest.mark.parametrize("templated", [False, True])
def test_a_cross_encoders_prompt_and_template(templated, tmp_path):
    folder, _ = pooling_model("qwen2", "ForSequenceClassification")
    CrossEncoder(folder, device="cpu", max_length=100, **PROMPTS).save(str(tmp_path))
    if templated:
        through_the_template(tmp_path)
    expected = CrossEncoder(str(tmp_path), device="cpu").predict([("why?", x) for x in TEXTS[:4]])
    with start(tmp_path) as llm:
        assert_close(scores(llm, "why?", TEXTS[:4]), expected)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("bert", {"tokenizer_args": {"model_max_length": 9}}),
        ("bert", {"processing_kwargs": {"text": {"max_length": 9}}}),
        ("xlm-roberta", {"max_seq_length": 9}),
    ],
)
def test_each_place_for_the_length(name, values, tmp_path):
    save(tmp_path, family=name)
    file = tmp_path / "sentence_bert_config.json"
    edit_json(file.rename(tmp_path / f"sentence_{name}_config.json"), **values)
    with start(tmp_path) as llm:
        assert_close(embed(llm, TEXTS), library(tmp_path).encode(TEXTS))


@pytest.mark.parametrize(
    ("file", "values", "message"),
    [
        ("sentence_bert_config.json", {"config_args": {"num_hidden_layers": 1}}, "num_hidden"),
        ("sentence_bert_config.json", {"tokenizer_args": {"add_eos_token": True}}, "add_eos"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "default_prompt_name"),
        ("2_Dense/config.json", {"module_output_name": "scores"}, "module_output_name"),
    ],
)
def test_what_is_not_followed_is_refused(file, values, message, tmp_path):
    save(tmp_path, modules.Pooling(64), modules.Dense(64, 1))
    edit_json(tmp_path / file, **values)
    with pytest.raises((CheckpointError, VLLMValidationError), match=message):
        start(tmp_path)
