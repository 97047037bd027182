"""How a speech model is asked to transcribe one window of audio, and how its answer is read."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm.config import ModelConfig


@dataclass(frozen=True, kw_only=True)
class SpeechTask:
    translate: bool = False  # Into English.
    language: str | None = None  # A key of `Transcriber.languages`. None has the model detect it.
    prompt: str = ""  # Words to expect. It has none of the tokenizer's added tokens.
    timestamps: bool = False


class SpeechPrompt(NamedTuple):
    token_ids: list[int]  # With the audio's placeholder, if the model has one.
    model_args: dict[str, Any] | None = None  # For its own logits processors.


class Segment(NamedTuple):
    start: float  # In seconds, within the window.
    end: float
    token_ids: list[int]  # Only those of its text.


class Heard(NamedTuple):
    language: str | None
    segments: list[Segment]
    header: int  # How many of the first tokens come before the text, such as one for the language.
    resume_at: float | None = None  # If the model left the rest of the window for another request.


class Transcriber(ABC):
    """The front end has one, and calls it from any thread."""

    languages: Mapping[str, str]  # Their names in lower case, by ISO 639 code.
    window_seconds: float = 30  # Longer audio is cut at pauses.
    translates = False
    # If the model has one: the token whose probability, as the first, is that nobody speaks.
    no_speech_id: int | None = None

    def __init__(self, model: ModelConfig, tokenizer: Any) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.added_tokens: list[str] = list(tokenizer.get_added_vocab())

    @abstractmethod
    def prompt(self, task: SpeechTask) -> SpeechPrompt: ...

    @abstractmethod
    def read(self, token_ids: Sequence[int], task: SpeechTask, seconds: float) -> Heard:
        """From the output for a window that long, or as much of the output as has come.

        A model that has no timestamps gives the whole window as one segment.
        """
