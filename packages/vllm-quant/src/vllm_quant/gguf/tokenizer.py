"""From a file's vocabulary to a Transformers tokenizer's files."""

import re
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from vllm.api import CheckpointError
from vllm_quant.gguf.header import Header
from vllm_quant.gguf.special_tokens import SpecialTokens

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4  # Kinds of token.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3 = "llama-bpe", "llama3", "llama-v3"
# How text is cut into words, by the name that a file gives. None is GPT-2's way.
_SPLITS = {
    **dict.fromkeys(_LLAMA3, _WORDS.replace("DIGITS", r"\p{N}{1,3}")),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _WORDS.replace("DIGITS", r"\p{N}")),
    **dict.fromkeys(("gpt-2", "smollm")),
}
_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
_TEMPLATE = "tokenizer.chat_template"


def tokenizer_files(header: Header) -> tuple[str, dict[str, Any]]:
    """tokenizer.json's text, and tokenizer_config.json's values."""
    values = {key.removeprefix("tokenizer.ggml."): value for key, value in header.values.items()}
    model, split = values.get("model"), values.get("pre")
    if "tokens" not in values or not (model == "llama" or (model == "gpt2" and split in _SPLITS)):
        raise CheckpointError(
            f"The tokenizer in {header.path} is of the kind {model!r}, split by {split!r}. "
            f"Supported: 'llama', and 'gpt2' split by one of {', '.join(_SPLITS)}. Name the "
            "original model with `tokenizer`."
        )
    tokens: list[str] = values["tokens"]
    specials = SpecialTokens(header)
    vocabulary = specials.vocabulary
    named = {
        f"{theirs}_token": tokens[token]
        for ours, theirs in _ROLES.items()
        if (token := specials.role(ours)) is not None and 0 <= token < len(tokens)
    }
    if model == "llama":
        scores, prefixed = (
            header.need("tokenizer.ggml.scores"),
            values.get("add_space_prefix", True),
        )
        tokenizer = _sentence_piece(vocabulary, scores, named.get("unk_token"), prefixed)
    else:
        tokenizer = _byte_level(vocabulary, header.need("tokenizer.ggml.merges"), str(split))
    tokenizer.add_tokens(_whole_tokens(header, specials))
    usually = {"bos": model == "llama" or split in _LLAMA3, "eos": False}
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


def _byte_level(vocabulary: dict[str, int], merges: list[str], split: str) -> Tokenizer:
    pairs = [(left, right) for left, _, right in (merge.partition(" ") for merge in merges)]
    tokenizer = Tokenizer(BPE(vocabulary, pairs, ignore_merges=split in _LLAMA3))
    pattern = _SPLITS[split]
    steps: list[pre_tokenizers.PreTokenizer] = []
    if split == "smollm":
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    if pattern:
        steps.append(pre_tokenizers.Split(Regex(pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.Sequence(steps),
        decoders.ByteLevel(),
    )
    if "qwen" in split:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentence_piece(
    vocabulary: dict[str, int], scores: list[float], unknown: str | None, prefixed: bool
) -> Tokenizer:
    """It joins the neighbours that make the best-scoring token, which is BPE with those merges."""
    pairs = [
        (token[:cut], token[cut:])
        for token in vocabulary
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    # Among equals, such as runs of spaces, the leftmost pair goes first, and so keeps growing.
    pairs.sort(key=lambda pair: (-scores[vocabulary[pair[0] + pair[1]]], -len(pair[0])))
    tokenizer = Tokenizer(
        BPE(vocabulary, pairs, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    # Each text between special tokens gets a space, even one that starts with its own.
    spaces = [normalizers.Prepend("▁")] * prefixed + [normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(spaces)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * prefixed)
    return tokenizer
