"""A long chat is tokenized a turn at a time, to the ids that the whole text has."""

import random
import tracemalloc
from functools import partial

import pytest
from tokenizers import AddedToken, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from support.checkpoints import save_checkpoint
from support.engines import SMOL
from support.tokenizers import byte_fallback_tokenizer, byte_level_tokenizer
from vllm import LLM, SamplingParams
from vllm.frontend.token_cache import TokenCache

WORDS = [
    *" \n\t<>|[]_a7é",
    "  ",
    "\r\n",
    "the",
    " dog",
    "'s",
    "123",
    "東京",
    "🙂",
    "\u0338",
    "e\u0301",
]


def first_word_spaced():
    """Like Mistral's: only the text's very first piece gets a space. It also composes accents."""
    tokenizer = byte_fallback_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    return tokenizer


def real(name):
    return partial(AutoTokenizer.from_pretrained, name)


class Counted:
    """A cache, and how many characters it has had to tokenize."""

    def __init__(self, tokenizer, **settings):
        self.whole = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
        self._cache = TokenCache(tokenizer, self._tokenize, **settings)

    def cost(self, text, salt=None):
        self._chars = 0
        assert self._cache.encode(text, salt) == self.whole(text), text
        return self._chars

    def _tokenize(self, text):
        self._chars += len(text)
        return self.whole(text)


def share_tokenized(tokenizer, rng, chats):
    """Of chats that grow and are edited, made of words, added tokens and parts of those."""
    added = [token.content for token in tokenizer.added_tokens_decoder.values()]
    added = added[:8] + added[-8:]
    parts = [part for x in added for part in (x[: len(x) // 2], x[len(x) // 2 :], x[1:], x[:-1])]
    counted, cost, size = Counted(tokenizer, segment_chars=rng.choice([1, 5, 20])), 0, 0
    for _ in range(chats):
        text = ""
        for _ in range(6):
            text = text[: len(text) - rng.choice([0, 0, 3])]
            text += "".join(rng.choice(rng.choice([WORDS, added, parts])) for _ in range(20))
            cost, size = cost + counted.cost(text), size + len(text)
    return cost / size


@pytest.mark.parametrize(
    "load",
    [
        byte_level_tokenizer,
        byte_fallback_tokenizer,
        first_word_spaced,
        pytest.param(real(SMOL), id="smollm2"),
        *(
            pytest.param(real(name), id=name, marks=pytest.mark.slow)
            for name in ("google-t5/t5-small", "google-bert/bert-base-uncased")
        ),
    ],
)
def test_the_ids_are_those_of_the_whole_text(load):
    assert share_tokenized(load(), random.Random(0), chats=20) < 0.7


@pytest.mark.parametrize("load", [byte_level_tokenizer, first_word_spaced])
def test_with_added_tokens_that_overlap_or_take_in_spaces(load):
    spellings = ["<a>", "<a>>", "<<a>", "a><", "<b>", "><b", "[c]", "]<", " <d>", "<d>", "<e>", "e"]
    shares = []
    for seed in range(40):
        rng, tokenizer = random.Random(seed), load()
        for spelling in rng.sample(spellings, 5):
            flags = "lstrip", "rstrip", "single_word", "normalized", "special"
            tokenizer.add_tokens(AddedToken(spelling, **{x: rng.random() < 0.3 for x in flags}))
        shares.append(share_tokenized(tokenizer, rng, chats=2))
    assert min(shares) < 0.5


def test_a_tokenizer_with_rules_of_its_own_gets_the_whole_text():
    splitting, shouting = byte_level_tokenizer(), byte_level_tokenizer()
    splitting.split_special_tokens = True

    class Shouting(type(shouting)):
        def _encode_plus(self, text, **options):
            return super()._encode_plus(text + "!", **options)

    shouting.__class__ = Shouting
    for tokenizer in splitting, shouting:
        assert share_tokenized(tokenizer, random.Random(0), chats=1) == 1


def turns(*numbers):
    return "".join(f"<|start|>{number:03} {'the dog ' * 300}<|end|>" for number in numbers)


def test_work_is_shared_only_by_prompts_with_one_salt_and_one_start():
    counted, chat = Counted(byte_level_tokenizer()), turns(*range(20))
    for salt in None, "None", "a", "b":
        assert counted.cost(chat, salt) == len(chat)
        assert counted.cost(chat + turns(20), salt) < 1.1 * len(turns(20))
    assert counted.cost("a" + chat, "a") == len(chat) + 1


def test_memory_is_bounded_and_what_is_in_use_stays():
    counted = Counted(byte_level_tokenizer(), capacity=20_000)
    counted.cost(turns(0, 1))
    tracemalloc.start()
    for number in range(2, 30):
        counted.cost(turns(number, number))
        assert counted.cost(turns(0, 1)) < 20
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 50_000 and counted.cost(turns(2, 2)) == len(turns(2, 2))


@pytest.mark.parametrize("caching", [True, False])
def test_a_chats_next_turn(tmp_path, monkeypatch, caching):
    model = save_checkpoint(tmp_path, max_position_embeddings=8192)
    settings = {"device": "cpu", "dtype": "float32", "kv_cache_memory_bytes": 2**24}
    with LLM(str(model), enable_prefix_caching=caching, **settings) as llm:
        tokenizer, sizes = llm.get_tokenizer(), []
        messages = [{"role": role, "content": "the dog " * 300} for role in ("user", "assistant")]
        llm.chat(messages, SamplingParams(max_tokens=1))
        encode = tokenizer.encode
        monkeypatch.setattr(
            tokenizer, "encode", lambda text, **how: sizes.append(len(text)) or encode(text, **how)
        )
        messages.append({"role": "user", "content": "hello"})
        [output] = llm.chat(messages, SamplingParams(max_tokens=1))
        assert (sum(sizes) < 100) == caching
        assert output.prompt_token_ids == encode(output.prompt, add_special_tokens=False)
