"""How byte-level tokenizers cut text into words, by the name that a file gives."""

from typing import NamedTuple

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_letters(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, suffix: str = "") -> str:
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class Split(NamedTuple):
    patterns: tuple[str, ...] = ()  # Each cuts what the one before leaves.
    like_gpt2: bool = False  # GPT-2's own pattern comes last.
    whole_words: bool = False  # A word that is in the vocabulary is taken with no merging.
    nfc: bool = False
    bos: bool = False  # Unless the file says.


_LLAMA3 = Split((_by_letters(_DIGITS),), whole_words=True, bos=True)
_DEEPSEEK_WORDS = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
)
SPLITS = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"), _LLAMA3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), Split((_by_letters(_DIGIT),), nfc=True)),
    **dict.fromkeys(("tekken", "pixtral"), Split((_by_case(_DIGIT),), whole_words=True, bos=True)),
    "qwen35": Split((_by_letters(_DIGIT, r"\p{L}\p{M}"),), nfc=True),
    "gpt-2": Split(like_gpt2=True),
    "smollm": Split((_DIGIT,), like_gpt2=True),
    "dbrx": Split((_by_letters(_DIGITS),)),  # Also Phi-4's.
    "glm4": Split((_by_letters(_DIGITS),), whole_words=True),
    "gpt-4o": Split((_by_case(_DIGITS, f"{_SUFFIX}?"),)),  # Also gpt-oss's and Phi-4-mini's.
    "minimax-m2": Split((_by_case(_DIGITS, f"{_SUFFIX}?"),), nfc=True),
    "deepseek-v3": Split((_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_WORDS + _SPACES)),
}
