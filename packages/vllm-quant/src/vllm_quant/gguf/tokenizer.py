"""From a file's vocabulary to a Transformers tokenizer's files."""

import re
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from vllm.api import CheckpointError
from vllm_quant.gguf.header import Header
from vllm_quant.gguf.special_tokens import SpecialTokens
from vllm_quant.gguf.splits import SPLITS, Split

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4  # Kinds of token.
_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
_TEMPLATE = "tokenizer.chat_template"


def tokenizer_files(header: Header) -> tuple[str, dict[str, Any]]:
    """tokenizer.json's text, and tokenizer_config.json's values."""
    values = {key.removeprefix("tokenizer.ggml."): value for key, value in header.values.items()}
    model, pre = values.get("model"), values.get("pre")
    split = SPLITS.get(str(pre)) if model == "gpt2" else None
    if "tokens" not in values or not (split or model in ("llama", "gemma4")):
        raise CheckpointError(
            f"The tokenizer in {header.path} is of the kind {model!r}, split by {pre!r}. "
            f"Supported: 'llama', 'gemma4', and 'gpt2' split by one of {', '.join(SPLITS)}. Name "
            "the original model with `tokenizer`."
        )
    tokens: list[str] = values["tokens"]
    specials = SpecialTokens(header)
    vocabulary = specials.vocabulary
    named = {
        f"{theirs}_token": tokens[token]
        for ours, theirs in _ROLES.items()
        if (token := specials.role(ours)) is not None and 0 <= token < len(tokens)
    }
    if split:
        tokenizer = _byte_level(vocabulary, _merges(header), split)
    elif model == "llama":
        merges = _merges_by_score(vocabulary, header.need("tokenizer.ggml.scores"))
        prefixed = values.get("add_space_prefix", True)
        tokenizer = _sentence_piece(vocabulary, merges, named.get("unk_token"), prefixed)
    else:
        tokenizer = _sentence_piece(vocabulary, _merges(header), named.get("unk_token"), False)
        values["add_bos_token"] = True  # Gemma 4 needs it, though its first files say otherwise.
    tokenizer.add_tokens(_whole_tokens(header, specials))
    usually = {"bos": not split or split.bos, "eos": False}
    added = {
        role: named[f"{role}_token"]
        for role, default in usually.items()
        if values.get(f"add_{role}_token", default) and f"{role}_token" in named
    }
    tokenizer.post_processor = TemplateProcessing(
        single=["bos"] * ("bos" in added) + ["$A"] + ["eos"] * ("eos" in added),
        special_tokens=[
            {"id": role, "ids": [vocabulary[token]], "tokens": [token]}
            for role, token in added.items()
        ],
    )
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    return tokenizer.to_str(), settings | named | {"chat_template": _chat_template(header)}


def _whole_tokens(header: Header, specials: SpecialTokens) -> list[AddedToken]:
    """Those that are found in a text before it is split."""
    kinds = dict(enumerate(header.values.get("tokenizer.ggml.token_type", ())))
    kinds |= dict.fromkeys(specials.controls(), _CONTROL)
    # Phi-3's swallow the space after them. The format has no place to say so, but the model's name.
    is_phi3 = re.search("phi-?3", header.values.get("general.name", ""), re.IGNORECASE)
    return [
        AddedToken(
            token,
            special=kinds[number] != _USER_DEFINED,
            normalized=False,
            rstrip=bool(is_phi3) and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, number in specials.vocabulary.items()
        if kinds.get(number) in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]


def _chat_template(header: Header) -> str | list[dict[str, str]] | None:
    """The one, or each with its name."""
    templates = {
        key.removeprefix(_TEMPLATE)[1:] or "default": text
        for key, text in header.values.items()
        if f"{key}.".startswith(f"{_TEMPLATE}.")
    }
    if templates.keys() <= {"default"}:
        return templates.get("default")
    return [{"name": name, "template": text} for name, text in templates.items()]


def _merges(header: Header) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ") for merge in header.need("tokenizer.ggml.merges"))
    return [(left, right) for left, _, right in pairs]


def _byte_level(
    vocabulary: dict[str, int], merges: list[tuple[str, str]], split: Split
) -> Tokenizer:
    tokenizer = Tokenizer(BPE(vocabulary, merges, ignore_merges=split.whole_words))
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split.like_gpt2)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    if split.nfc:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _merges_by_score(vocabulary: dict[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best-scoring token."""
    pairs = [
        (token[:cut], token[cut:])
        for token in vocabulary
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    # Among equals, such as runs of spaces, the leftmost pair goes first, and so keeps growing.
    return sorted(pairs, key=lambda pair: (-scores[vocabulary[pair[0] + pair[1]]], -len(pair[0])))


def _sentence_piece(
    vocabulary: dict[str, int], merges: list[tuple[str, str]], unknown: str | None, prefixed: bool
) -> Tokenizer:
    tokenizer = Tokenizer(
        BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    # Each text between special tokens gets a space, even one that starts with its own.
    spaces = [normalizers.Prepend("▁")] * prefixed + [normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(spaces)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * prefixed)
    return tokenizer
