"""A transcription in each of OpenAI's response formats, and as a stream's events."""

import html
import math

from fastapi import Response
from fastapi.responses import PlainTextResponse

from vllm_serve.dialects.audio.transcription import TimedText, Transcription
from vllm_serve.dialects.fields import Json
from vllm_serve.http.responses import JsonResponse


def whole(done: Transcription, response_format: str) -> Response:
    usage = {"type": "duration", "seconds": math.ceil(done.duration)}
    match response_format:
        case "text":
            return PlainTextResponse(f"{done.text}\n")
        case "srt":
            return PlainTextResponse(srt(done.segments))
        case "vtt":
            return PlainTextResponse(vtt(done.segments), media_type="text/vtt")
        case "verbose_json":
            details = {
                "task": "translate" if done.task.translate else "transcribe",
                "language": "english" if done.task.translate else done.language_name,
                "duration": done.duration,
                "segments": [{"id": i, **each._asdict()} for i, each in enumerate(done.segments)],
            }
            return JsonResponse({"text": done.text, **details, "usage": usage})
    return JsonResponse({"text": done.text, "usage": usage})


def srt(segments: list[TimedText]) -> str:
    """It has no escapes, so text can only be kept from looking like a cue's times."""
    return "".join(
        f"{number}\n{_times(each, ',')}\n{_line(each).replace('-->', '- ->')}\n\n"
        for number, each in enumerate(segments, 1)
    )


def vtt(segments: list[TimedText]) -> str:
    cues = (f"{_times(x, '.')}\n{html.escape(_line(x), quote=False)}\n\n" for x in segments)
    return "WEBVTT\n\n" + "".join(cues)


def _line(segment: TimedText) -> str:
    return " ".join(segment.text.split())


def _times(segment: TimedText, point: str) -> str:
    def clock(time: float) -> str:
        seconds, milliseconds = divmod(round(time * 1000), 1000)
        minutes, seconds = divmod(seconds, 60)
        return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}{point}{milliseconds:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"


# Each event is OpenAI's, and also has the `choices` that upstream's clients read.


def delta_event(delta: str) -> Json:
    choice = {"delta": {"content": delta}, "finish_reason": None}
    return {"type": "transcript.text.delta", "delta": delta, "choices": [choice]}


def done_event(done: Transcription) -> Json:
    usage = {
        "type": "tokens",
        "input_tokens": done.input_tokens,
        "output_tokens": done.output_tokens,
        "prompt_tokens": done.input_tokens,
        "completion_tokens": done.output_tokens,
        "total_tokens": done.input_tokens + done.output_tokens,
    }
    choice = {"delta": {"content": ""}, "finish_reason": "length" if done.ran_out else "stop"}
    return {"type": "transcript.text.done", "text": done.text, "choices": [choice], "usage": usage}
