"""Whisper's prompt for a window of audio, and the segments of its answer."""

from collections.abc import Sequence
from typing import Any

from vllm.api import Heard, ModelConfig, Segment, SpeechPrompt, SpeechTask, Transcriber
from vllm_models.whisper.tokens import FEATURE_SAMPLES, RATE, WhisperTokens

_MAX_RESUMES = 30  # Of one window. Each must get on by that share of it.


class WhisperTranscriber(Transcriber):
    def __init__(self, model: ModelConfig, tokenizer: Any) -> None:
        super().__init__(model, tokenizer)
        self._tokens = tokens = WhisperTokens(model)
        self._codes = {token: code for code, token in tokens.languages.items()}
        self.languages, self.translates = tokens.language_names, bool(tokens.languages)
        self.window_seconds = model.hf_config.max_source_positions * FEATURE_SAMPLES / RATE
        self.no_speech_id = tokens.no_speech

    def prompt(self, task: SpeechTask) -> SpeechPrompt:
        """The task's prompt poses as what was said before. Its end takes up to half the context."""
        tokens, earlier = self._tokens, []
        if text := task.prompt.strip():
            ids = self.tokenizer.encode(f" {text}", add_special_tokens=False, verbose=False)
            earlier = [tokens.previous, *ids[-max(self.model.max_model_len // 2 - 1, 1) :]]
        return SpeechPrompt([*earlier, tokens.start], {"header": self._header(task)})

    def read(self, token_ids: Sequence[int], task: SpeechTask, seconds: float) -> Heard:
        tokens = self._tokens
        language = self._codes.get(token_ids[0], "en") if token_ids else None
        header = len(self._header(task))
        segments: list[Segment] = []
        start, text, is_open = 0.0, [], False
        for token in token_ids[header:]:
            if token < tokens.end:
                text.append(token)
            elif token >= tokens.first_timestamp and task.timestamps:
                time = min((token - tokens.first_timestamp) * FEATURE_SAMPLES / RATE, seconds)
                if text:
                    segments.append(Segment(start, time, text))
                start, text, is_open = time, [], not text
        # To open a segment and not close it says that it runs past what the model could follow.
        if (
            is_open
            and segments
            and self.window_seconds / _MAX_RESUMES <= segments[-1].end < seconds
        ):
            return Heard(language, segments, header, resume_at=segments[-1].end)
        segments += [Segment(start, seconds, text)] if text else []
        return Heard(language, segments, header)

    def _header(self, task: SpeechTask) -> list[int]:
        return self._tokens.header(task.language, task.translate, task.timestamps)
