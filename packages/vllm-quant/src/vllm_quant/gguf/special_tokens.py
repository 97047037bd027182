"""A vocabulary's special tokens. Headers leave some out, which llama.cpp knows by spelling."""

# ruff: noqa: RUF001 (DeepSeek spells its tokens with wide bars)

from vllm_quant.gguf.header import Header

_ENDS = {
    "</s>",
    "<eos>",
    "[EOS]",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<｜end▁of▁sentence｜>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "<turn|>",
    "[e~[",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<|tool_response>",
}
# For filling in the middle, by role: the spellings that stand in if the header names no token.
_INFILL = {
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> "
    "<|code_prefix|> <|prefix|>",
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> "
    "<|code_suffix|> <|suffix|>",
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> "
    "<|code_middle|> <|middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
_OLDER_ROLES = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
_ENDING_ROLES = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
_SENTENCE_PIECE_ROLES = {"unknown": 0, "bos": 1, "eos": 2}


class SpecialTokens:
    def __init__(self, header: Header) -> None:
        self._values = header.values
        tokens = header.values.get("tokenizer.ggml.tokens", ())
        self.vocabulary: dict[str, int] = {token: number for number, token in enumerate(tokens)}

    def role(self, name: str) -> int | None:
        """The id of the token that has that role."""
        named = self._named(name)
        return self._stand_in(name) if named is None else named

    def ends(self) -> list[int]:
        """The ids that end an output."""
        by_role = {self.role(name) for name in _ENDING_ROLES}
        return sorted({token for token in by_role if token is not None} | self._spelled_ends())

    def controls(self) -> set[int]:
        """The ids that are special by their spelling, whatever kind the header gives them."""
        stand_ins = (self._stand_in(name) for name in _INFILL if self._named(name) is None)
        return {token for token in stand_ins if token is not None} | self._spelled_ends()

    def _named(self, role: str) -> int | None:
        for name in role, _OLDER_ROLES.get(role, role):
            if (token := self._values.get(f"tokenizer.ggml.{name}_token_id")) is not None:
                return token
        is_sentence_piece = self._values.get("tokenizer.ggml.model") == "llama"
        return _SENTENCE_PIECE_ROLES.get(role) if is_sentence_piece else None

    def _stand_in(self, role: str) -> int | None:
        spellings = _INFILL.get(role, "").split()
        return next((self.vocabulary[each] for each in spellings if each in self.vocabulary), None)

    def _spelled_ends(self) -> set[int]:
        found = _ENDS & self.vocabulary.keys()
        if found & {"<|call|>", "<|calls|>"} and found & {"<|return|>", "<|flush|>"}:
            found.discard("<|end|>")  # In Harmony it only ends one message of a turn.
        if "<|tool_response>" in found:
            found.discard("</s>")  # In Gemma 4 it is HTML.
        return {self.vocabulary[each] for each in found}
