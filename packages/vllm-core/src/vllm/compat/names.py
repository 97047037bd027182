"""Small things that upstream's users import, and that nothing here needs."""

import os
import socket
import uuid
from collections.abc import Sequence
from enum import StrEnum, auto
from typing import NoReturn


def random_uuid() -> str:
    return uuid.uuid4().hex


def nothing_to_destroy(*args: object, **kwargs: object) -> None:
    """An engine keeps no global state. `LLM.close()`, or dropping the `LLM`, frees its memory."""


def get_ip() -> str:
    """Where a trainer listens for the engine. Other machines reach it only by VLLM_HOST_IP."""
    return os.environ.get("VLLM_HOST_IP", "").strip() or "127.0.0.1"


def get_open_port() -> int:
    host = get_ip()
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return probe.getsockname()[1]


def print_embeddings(embeds: Sequence[float], prefix: str = "Embeddings") -> None:
    shown = ", ".join([*map(str, embeds[:4]), *["..."] * (len(embeds) > 4)])
    print(f"{prefix}: [{shown}] (size={len(embeds)})")


class UsageContext(StrEnum):
    """Nothing reports usage, so the choice has no effect."""

    API_SERVER = auto()
    ENGINE_CONTEXT = auto()
    LLM_CLASS = auto()
    OPENAI_API_SERVER = auto()
    UNKNOWN_CONTEXT = auto()


def unbuilt(name: str) -> type:
    """For an internal that trainers import, test for or patch, and need only in some modes."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"{name} is an internal of upstream vLLM, and isn't built here.")

    return type(name, (), {"__new__": refuse})
