"""From an exception to a status and a body. No body holds a traceback."""

import logging
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from vllm.api import EngineAsleepError, EngineDeadError, VLLMValidationError

logger = logging.getLogger("vllm.serve")

_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}


class APIError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, type: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.message = status, _encodable(message)
        self.param = param and _encodable(param)
        self.type = type or _TYPES.get(status) or HTTPStatus(status).phrase

    def body(self) -> dict[str, Any]:
        """Newer clients read the nested fields, and older ones the flat."""
        fields: dict[str, Any] = {"message": self.message, "type": self.type}
        fields |= {"param": self.param, "code": self.status}
        return {"error": fields, "object": "error", **fields}


class Unauthorized(APIError):
    def __init__(self) -> None:
        super().__init__(401, "The API key is missing or wrong.")

    def body(self) -> dict[str, Any]:
        return {"error": "Unauthorized"}


def as_api_error(error: Exception) -> APIError:
    if isinstance(error, APIError):
        return error
    if isinstance(error, VLLMValidationError):
        return APIError(400, str(error), error.parameter)
    if isinstance(error, EngineAsleepError):
        return APIError(503, str(error))
    if isinstance(error, EngineDeadError):
        return APIError(500, str(error))
    logger.error("A request failed.", exc_info=error)
    return APIError(500, "The server failed on this request. Its log has the cause.")


def schema_error(errors: Sequence[Mapping[str, Any]]) -> APIError:
    """From pydantic's errors, whose `loc` starts at the body's fields."""
    if not errors[0]["loc"]:
        message = "The body must be a JSON object, sent with Content-Type: application/json."
        return APIError(400, message, type="Bad Request")
    # A field with several types has an error for each. The one that got furthest says the most.
    name = errors[0]["loc"][0]
    own = [error for error in errors if error["loc"][0] == name]
    depth = max(len(error["loc"]) for error in own)
    own = [error for error in own if len(error["loc"]) == depth]
    if len(own) > 1 and isinstance(own[0]["loc"][-1], int):
        own = [max(own, key=lambda error: error["loc"][-1])]
    place = "".join(f"[{step}]" for step in own[0]["loc"] if isinstance(step, int))
    if name == "stream_options" and depth > 1:
        place = f".{own[0]['loc'][1]}"
    problems = dict.fromkeys(error["msg"] for error in own)
    return APIError(400, f"{name}{place}: {', or '.join(problems)}.", str(name), "Bad Request")


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
