"""Mistral's own files: params.json, tekken.json and consolidated.safetensors."""

from typing import Any, ClassVar

from vllm.api import CheckpointError, ModelFormat
from vllm_models.mistral_format.params import transformers_config
from vllm_models.mistral_format.tekken import find_chat_template, tekken_tokenizer


class MistralFormat(ModelFormat):
    config_file = "params.json"
    tokenizer_file = "tekken.json"
    weight_files = "consolidated*.safetensors"
    # With mistral-common installed, it would wrap that library, which runs no chat template.
    auto_tokenizer_options: ClassVar = {"mistral_format": False}

    def read_config(self) -> dict[str, Any]:
        return transformers_config(self._read(self.config_file, "config_format"))

    def load_tokenizer(self) -> Any:
        tekken = self._read(self.tokenizer_file, "tokenizer_mode")
        return tekken_tokenizer(tekken, find_chat_template(self.files))

    def _read(self, filename: str, argument: str) -> dict[str, Any]:
        if (content := self.files.read_json(filename)) is None:
            raise CheckpointError(
                f"{self.files.name!r} has no {filename}. Leave {argument} unset, to read "
                "Transformers' files."
            )
        return content
