"""Layouts of a model's folder other than Transformers', which plugins read."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import filter as matching
from typing import Any, ClassVar, Literal

from vllm import checks
from vllm.config.hub import ModelFiles
from vllm.exceptions import PluginError
from vllm.plugins.kinds import MODEL_FORMATS


class ModelFormat(ABC):
    """A `config_format` and a `tokenizer_mode`. The `load_format` of its name reads its weights.

    With `auto`, each of its files is read if the model lacks Transformers' counterpart.
    """

    config_file: ClassVar[str]
    tokenizer_file: ClassVar[str]
    weight_files: ClassVar[str]  # Safetensors, with wildcards.
    # For `AutoTokenizer`, where it would otherwise prefer this format's files to its own.
    auto_tokenizer_options: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, files: ModelFiles) -> None:
        self.files = files

    @abstractmethod
    def read_config(self) -> dict[str, Any]:
        """The values that the model's config.json would have."""

    @abstractmethod
    def load_tokenizer(self) -> Any:
        """A Transformers tokenizer."""


def named_format(argument: str, value: str) -> type[ModelFormat] | None:
    """The format that `config_format` or `tokenizer_mode` names. None for auto or Transformers'."""
    own = ("auto", "hf", "slow") if argument == "tokenizer_mode" else ("auto", "hf")
    checks.choice(argument, value, (*own, *MODEL_FORMATS.names()))
    return None if value in own else MODEL_FORMATS.load(value)


def installed_formats() -> dict[str, type[ModelFormat]]:
    formats = {}
    for name in MODEL_FORMATS.names():
        with suppress(PluginError):  # A broken plugin fails only when it is named.
            formats[name] = MODEL_FORMATS.load(name)
    return formats


def detect_format(
    filenames: Iterable[str], part: Literal["config_file", "tokenizer_file", "weight_files"]
) -> str | None:
    """The name of the first format whose `part` is among `filenames`."""
    listed, formats = list(filenames), installed_formats().items()
    return next((name for name, kind in formats if matching(listed, getattr(kind, part))), None)
