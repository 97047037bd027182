"""`LLM.embed`, `classify` and `score`, against Transformers and sentence-transformers."""

import json
import shutil
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from support.checkpoints import CONTEXT, checkpoint, edit_json, random_prompts
from support.engines import drain, start
from support.oracle import oracle
from support.pooling import ENCODERS, TEXTS, pair_logits, pooling_model, states
from vllm import PoolingParams, SamplingParams
from vllm.config import PoolerConfig
from vllm.exceptions import CheckpointError, VLLMValidationError

CLASSIFIER = "ForSequenceClassification"
QUIET = {"use_tqdm": False}
SMALL_STEPS = {"max_num_batched_tokens": 40, "max_num_seqs": 3, "async_scheduling": True}


@cache
def engine(*model):
    return start(pooling_model(*model)[0])


def assert_close(actual, expected, tolerance=2e-5):
    expected = torch.stack(list(map(torch.as_tensor, expected)))
    torch.testing.assert_close(torch.as_tensor(actual), expected, atol=tolerance, rtol=0)


def embeddings(llm, prompts, **options):
    return [output.outputs.embedding for output in llm.embed(prompts, **options, **QUIET)]


def scores(llm, *texts, **options):
    return [output.outputs.score for output in llm.score(*texts, **options, **QUIET)]


def test_minilm_matches_sentence_transformers():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = [*TEXTS, "A [SEP] in a text", "Far too long. " * 100]
    with start(name) as llm:
        assert llm.model_config.max_model_len == 256
        expected = SentenceTransformer(name, device="cpu").encode(texts)
        assert_close(embeddings(llm, texts, truncate_prompt_tokens=-1), expected)
        assert_close(scores(llm, texts[1], texts[:4]), expected[:4] @ expected[1])


def test_a_real_reranker_matches_sentence_transformers():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    documents = ["Berlin has 3.5 million inhabitants.", "Paris is a city. " * 200]
    expected = CrossEncoder(name, device="cpu").predict([(query, each) for each in documents])
    with start(name) as llm:
        assert_close(scores(llm, query, documents, truncate_prompt_tokens=-1), expected, 2e-4)


@pytest.mark.parametrize(
    ("family", "head", "settings"),
    [
        ("bert", "", SMALL_STEPS),
        ("bert", "ForMaskedLM", {"attention_backend": "reference"}),
        ("roberta", "", {}),
        ("xlm-roberta", "ForMaskedLM", {}),
        ("distilbert", "ForMaskedLM", {}),
        ("mpnet", "", SMALL_STEPS),
        ("modernbert", "ForMaskedLM", {}),
        ("gemma3_text", "", {}),
        ("qwen3", "", SMALL_STEPS),
        ("mistral", "", {}),
        ("gpt2", "ForCausalLM", {"runner": "pooling"}),
        ("llama", CLASSIFIER, {"task": "embed"}),
    ],
)
def test_the_first_token_of_an_encoder_and_the_last_of_a_decoder(family, head, settings):
    folder, model = pooling_model(family, head)
    prompts = random_prompts(1, 2, 300, 17, CONTEXT, 64) * 2
    place = 0 if family in ENCODERS else -1
    with start(folder, **settings) as llm:
        expected = [F.normalize(states(model, ids)[place], dim=0) for ids in prompts]
        assert_close(embeddings(llm, prompts), expected)
        assert bool(llm.llm_engine.stats().prefix_hits) == (family not in ENCODERS)


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_each_method_and_module_of_sentence_transformers(family, tmp_path):
    methods = "lasttoken", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "cls"
    parts = [modules.Transformer(pooling_model(family)[0], max_seq_length=50)]
    parts += [modules.Pooling(64, pooling_mode=methods), modules.Dense(384, 32)]
    parts += [modules.Normalize(), modules.Dense(32, 8, False, torch.nn.Identity())]
    reference = SentenceTransformer(modules=parts, device="cpu")
    reference.save(str(tmp_path), create_model_card=False)
    with start(tmp_path, **SMALL_STEPS) as llm:
        assert_close(embeddings(llm, TEXTS, truncate_prompt_tokens=-1), reference.encode(TEXTS))
    edit_json(tmp_path / "sentence_bert_config.json", do_lower_case=True)
    with start(tmp_path) as llm:
        assert_close(embeddings(llm, "HELLO"), reference.encode(["hello"]))


@pytest.mark.parametrize(
    "family", ["bert", "xlm-roberta", "distilbert", "modernbert", "qwen2", "gpt2"]
)
def test_classifiers_and_cross_encoders(family):
    folder, model = pooling_model(family, CLASSIFIER, 3)
    with start(folder) as llm:
        outputs = llm.classify(TEXTS, **QUIET)
        logits = [model(torch.tensor([x.prompt_token_ids])).logits[0] for x in outputs]
        assert_close([x.outputs.probs for x in outputs], [each.softmax(0) for each in logits])
        raw = llm.encode(TEXTS, PoolingParams(use_activation=False), **QUIET)
        assert_close(torch.stack([x.outputs.data for x in raw]), logits, 1e-4)
    folder, model = pooling_model(family, CLASSIFIER)
    with start(folder, **SMALL_STEPS) as llm:
        for keep in None, 24, 25:
            cut = {"truncation": True, "max_length": keep} if keep else {}
            pairs = [*list(zip(TEXTS, [*TEXTS[3:], *TEXTS[2::-1]], strict=True)), TEXTS[2:3] * 2]
            expected = [pair_logits(folder, model, *pair, **cut)[0].sigmoid() for pair in pairs]
            texts = zip(*pairs, strict=True)
            assert_close(scores(llm, *texts, truncate_prompt_tokens=keep), expected)


def test_overrides_and_dimensions():
    (folder, model), (ids,) = pooling_model(), random_prompts(9)
    settings = {"hf_overrides": {"is_matryoshka": True}}
    config = PoolerConfig(pooling_type="MEAN", normalize=False)
    with start(folder, override_pooler_config=config, **settings) as llm:
        mean = states(model, ids).mean(0)
        params = [None, PoolingParams(dimensions=64, normalize=True)]
        assert_close(embeddings(llm, [ids] * 2, pooling_params=params), [mean, mean / mean.norm()])
        params = PoolingParams(dimensions=8, use_activation=True)
        assert_close(embeddings(llm, ids, pooling_params=params), [mean[:8] / mean[:8].norm()])
        with pytest.raises(VLLMValidationError, match="dimensions must be at most 64"):
            llm.embed(ids, PoolingParams(dimensions=65))
    with start(folder, pooler_config={"pooling_type": "all", "use_activation": False}) as llm:
        llm.llm_engine.add_request("a", ids[:3], PoolingParams())
        llm.llm_engine.add_request("b", ids, PoolingParams(task="token_embed"))
        assert_close(drain(llm.llm_engine)[1].outputs.data, states(model, ids))


def test_with_an_adapter():
    from support.adapters import adapter

    (request, adapted), (ids,) = adapter(), random_prompts(40)
    with start(checkpoint(), runner="pooling", enable_lora=True) as llm:
        actual = embeddings(llm, [ids] * 2, lora_request=[request, None])
    expected = [
        each.model(torch.tensor([ids]), output_hidden_states=True).hidden_states[-1][0, -1]
        for each in (adapted, oracle(checkpoint()))
    ]
    assert_close(actual, F.normalize(torch.stack(expected)).detach())


@pytest.mark.parametrize(
    ("model", "call", "message"),
    [
        ((), lambda llm: llm.generate("a"), "can't generate text: it is an embedding model"),
        ((), lambda llm: llm.chat([{"role": "user", "content": "a"}]), "is an embedding model"),
        ((), lambda llm: llm.classify("a"), "can't classify: it is an embedding model"),
        ((), lambda llm: llm.embed(["a", "a " * CONTEXT]), "Prompt 1.*truncate_prompt_tokens"),
        ((), lambda llm: llm.embed("a" * 10**6), "1000000 characters"),
        ((), lambda llm: llm.embed([[]]), "empty"),
        ((), lambda llm: llm.embed([[9999]]), "in the vocabulary"),
        ((), lambda llm: llm.embed([None]), "prompt must be"),
        ((), lambda llm: llm.embed("a", truncate_prompt_tokens=1), "at least 2"),
        ((), lambda llm: llm.embed("a", truncate_prompt_tokens=0), "at least 1"),
        ((), lambda llm: llm.embed("a", truncate_prompt_tokens=999), "at most max_model_len"),
        ((), lambda llm: llm.embed("a", PoolingParams(dimensions=8)), "is_matryoshka"),
        ((), lambda llm: llm.embed("a", SamplingParams()), "a PoolingParams"),
        ((), lambda llm: llm.embed({"prompt_token_ids": [5], "token_type_ids": [2]}), "zeros"),
        ((), lambda llm: llm.score(["a", "b"], ["c"]), "text_1 must be one text, or as many"),
        ((), lambda llm: llm.score("a", []), "text_2 must be a text"),
        (("bert", CLASSIFIER, 3), lambda llm: llm.embed("a"), "can't embed: it is a classifier"),
        (("bert", CLASSIFIER, 3), lambda llm: llm.score("a", "b"), "if it has one label"),
        (("llama", "ForCausalLM"), lambda llm: llm.embed("a"), "runner='pooling'"),
        (("llama", "ForCausalLM"), lambda llm: llm.score("a", "b"), "it generates text"),
    ],
)
def test_a_bad_request(model, call, message):
    with pytest.raises(VLLMValidationError, match=message):
        call(llm := engine(*model))
    assert not llm.llm_engine.has_unfinished_requests()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"runner": "generate"}, "BertModel is used to embed"),
        ({"convert": "classify"}, "no head that classifies"),
        ({"pooler_config": {"pooling_type": "STEP"}}, "pooling_type must be one of CLS"),
        ({"pooler_config": {"step_tag_id": 1}}, "pooler_config must be one of"),
        ({"spec_method": "ngram", "spec_tokens": 2}, "doesn't generate"),
        ({"hf_overrides": {"position_embedding_type": "relative_key"}}, "relative_key"),
    ],
)
def test_a_bad_argument(arguments, message):
    with pytest.raises((VLLMValidationError, CheckpointError), match=message):
        start(pooling_model()[0], **arguments)


@pytest.mark.parametrize(
    ("kinds", "message"),
    [(["Transformer", "LSTM"], "Transformer then LSTM"), (["Transformer", "Pooling"], "lacks 1/")],
)
def test_modules_that_cannot_be_followed(kinds, message, tmp_path):
    shutil.copytree(pooling_model()[0], tmp_path, dirs_exist_ok=True)
    listed = [{"type": kind, "path": str(i or "")} for i, kind in enumerate(kinds)]
    (tmp_path / "modules.json").write_text("\ufeff" + json.dumps(listed))
    with pytest.raises(CheckpointError, match=message):
        start(tmp_path)
