"""Whisper's special tokens. All but the text lie at the vocabulary's end, in one order."""

from vllm.api import ModelConfig

RATE = 16000
FEATURE_SAMPLES = 320  # For each of the encoder's features, and between timestamps.
ANY_LANGUAGE = -1  # In a header, where the model is to choose.

_TIMESTAMPS = 1501
_MULTILINGUAL_VOCABULARY = 51865


class WhisperTokens:
    """A fine-tuned checkpoint may have little of generation_config.json, or none."""

    def __init__(self, model: ModelConfig) -> None:
        from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

        config, self.count = model.hf_config, model.vocab_size
        stated = {**vars(config), **(model.files.read_json("generation_config.json") or {})}
        stated = {key: value for key, value in stated.items() if value is not None}
        self.end: int = min(model.eos_token_ids)  # Text comes before it.
        self.start: int = config.decoder_start_token_id
        self.no_timestamps: int = stated.get("no_timestamps_token_id", self.count - _TIMESTAMPS - 1)
        self.first_timestamp = self.no_timestamps + 1
        self.translate, self.transcribe, _, self.previous, self.no_speech = range(
            self.no_timestamps - 5, self.no_timestamps
        )
        self.last_initial_timestamp = self.first_timestamp + stated.get(
            "max_initial_timestamp_index", self.count
        )
        self.suppressed: list[int] = stated.get("suppress_tokens", [])
        self.suppressed_first: list[int] = stated.get("begin_suppress_tokens", [])

        self.languages: dict[str, int] = {}  # By code. None if it knows only English.
        if stated.get("is_multilingual", self.count >= _MULTILINGUAL_VOCABULARY):
            listed = {key.strip("<|>"): x for key, x in stated.get("lang_to_id", {}).items()}
            in_order = zip(LANGUAGES, range(self.start + 1, self.translate), strict=False)
            self.languages = listed or dict(in_order)
        self.language_names = {code: LANGUAGES.get(code, code) for code in self.languages or ["en"]}
        usual = str(stated.get("language", "")).strip("<|>").lower()
        self._usual_language = self.languages.get(TO_LANGUAGE_CODE.get(usual, usual), ANY_LANGUAGE)

    def header(
        self, language: str | None = None, translate: bool = False, timestamps: bool = False
    ) -> list[int]:
        """What comes between `start` and the text."""
        spoken = self.languages.get(language or "", self._usual_language)
        task = [spoken, self.translate if translate else self.transcribe] if self.languages else []
        return task if timestamps else [*task, self.no_timestamps]
