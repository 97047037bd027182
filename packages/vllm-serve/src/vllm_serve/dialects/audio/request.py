"""The form that OpenAI's audio routes take."""

from typing import Any, Literal

from fastapi import Request
from pydantic import Field, ValidationError
from python_multipart.exceptions import FormParserError

from vllm.api import SpeechTask, Transcriber, checks
from vllm_serve.dialects.fields import Body, CacheSalt, List
from vllm_serve.errors import APIError, schema_error

_LISTS = "timestamp_granularities", "include", "keywords", "languages", "known_speaker_names"
_SAMPLING = {
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "ignore_eos",
}
_UNBUILT = {
    "include": "logprobs of a transcript",
    "known_speaker_names": "diarization",
    "use_beam_search": "beam search for a transcript",
}
_MAX_PROMPT_CHARS = 2**14


class AudioRequest(Body):
    file: bytes = Field(strict=True)
    language: str | None = None
    languages: List[str] = Field(default_factory=list)
    to_language: str | None = None
    prompt: str = ""
    hotwords: str = ""
    keywords: List[str] = Field(default_factory=list)
    response_format: Literal["json", "text", "srt", "verbose_json", "vtt"] = "json"
    timestamp_granularities: List[Literal["segment", "word"]] = Field(default_factory=list)
    stream: bool = False
    temperature: float = Field(0, ge=0, le=2)
    max_completion_tokens: int | None = Field(None, ge=1)  # For each window.
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None
    n: int = Field(1, ge=1, le=1)
    priority: int = 0
    cache_salt: CacheSalt | None = None
    include: List[str] = Field(default_factory=list)
    known_speaker_names: List[str] = Field(default_factory=list)
    use_beam_search: bool = False

    def sampling(self) -> dict[str, Any]:
        """As keywords for `SamplingParams`."""
        return self.model_dump(include=_SAMPLING, exclude_none=True)

    def task(self, transcriber: Transcriber, translate: bool) -> SpeechTask:
        self.refuse_unbuilt(_UNBUILT)
        if "word" in self.timestamp_granularities:
            checks.unsupported("timestamp_granularities", 'timestamps of words. Use "segment"')
        timestamps = self.response_format not in ("json", "text")
        if self.stream and timestamps:
            checks.refuse("response_format", self.response_format, "json or text, with stream")
        if translate and not transcriber.translates:
            raise APIError(400, "This model transcribes speech, and doesn't translate it.", "model")
        if translate and (self.to_language or "en").lower() not in ("en", "english"):
            checks.refuse("to_language", self.to_language, "en, the one that the model gives")
        return SpeechTask(
            translate=translate,
            language=self._language(transcriber),
            prompt=self._prompt(transcriber),
            timestamps=timestamps,
        )

    def _language(self, transcriber: Transcriber) -> str | None:
        """A code, a tag such as "en-US", or a name."""
        if len(self.languages) > 1:
            checks.refuse("languages", self.languages, "one language, or unset to detect it")
        given = (self.language or "".join(self.languages)).strip().lower()
        if given in ("", "auto"):
            return None
        for code, name in transcriber.languages.items():
            if given == name or given.replace("_", "-").partition("-")[0] == code:
                return code
        checks.refuse("language", given, f"one of {', '.join(sorted(transcriber.languages))}")

    def _prompt(self, transcriber: Transcriber) -> str:
        text = " ".join(filter(None, [self.prompt, self.hotwords, ", ".join(self.keywords)]))
        if len(checks.text("prompt", text)) > _MAX_PROMPT_CHARS:
            checks.reject("prompt", f"has {len(text)} characters, over {_MAX_PROMPT_CHARS}.")
        if found := next((each for each in transcriber.added_tokens if each in text), None):
            checks.reject("prompt", f"must be plain text, and has the model's token {found!r}.")
        return text


async def read_form(request: Request) -> AudioRequest:
    """An empty field is the same as none."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise APIError(
            400, "The body must be multipart/form-data, with the audio as `file`.", "file"
        )
    fields: dict[str, Any] = {}
    try:
        async with request.form(max_files=1, max_fields=256) as form:
            for key, value in form.multi_items():
                name = key.removesuffix("[]")
                if name in _LISTS:
                    fields.setdefault(name, []).extend([value] if value else [])
                elif not isinstance(value, str):
                    fields[name] = await value.read()
                elif value:
                    fields[name] = value
        return AudioRequest.model_validate(fields)
    except FormParserError as error:
        raise APIError(400, f"The body is not a valid form: {error!s:.200}.") from None
    except ValidationError as error:
        raise schema_error(error.errors()) from None
