"""Models that are one file, whose suffix names the load format that reads it."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from vllm.config.hub import ModelFiles
from vllm.exceptions import CheckpointError
from vllm.plugins.kinds import WEIGHT_LOADERS


class SingleFile(NamedTuple):
    path: Path
    load_format: str

    @classmethod
    def find(cls, model: ModelFiles) -> "SingleFile | None":
        """`model` may name a file here, or one on the hub as `owner/name/file`."""
        path = Path(model.name)
        load_format = path.suffix[1:].lower()
        if path.is_dir() or load_format not in WEIGHT_LOADERS:
            return None
        if path.is_file():
            return cls(path, load_format)
        if len(path.parts) > 2 and not model.name.startswith(("/", ".")):
            repository = replace(model, name="/".join(path.parts[:2]))
            if found := repository.find("/".join(path.parts[2:])):
                return cls(found, load_format)
        raise CheckpointError(
            f"There is no file {model.name!r}. Check the path; one on the hub looks like "
            f"'owner/name/file{path.suffix}'."
        )

    def unpack(self, tokenizer: bool) -> str:
        return str(WEIGHT_LOADERS.load(self.load_format).unpack(self.path, tokenizer))
