"""A model's small files, from a folder or from the hub."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm.exceptions import CheckpointError


def parse_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(
            f"{path} can't be read as JSON: {error}. Repair it or download it again."
        ) from error


@dataclass(frozen=True)
class ModelFiles:
    name: str  # A hub name or a folder.
    revision: str | None = None
    download_dir: str | None = None
    token: str | bool | None = field(default=None, repr=False)  # As the hub's client takes it.

    def find(self, filename: str) -> Path | None:
        """The file on this machine, or None if the model has no such file."""
        folder = Path(self.name)
        if folder.is_dir():
            return folder / filename if (folder / filename).is_file() else None
        if folder.is_file():
            raise CheckpointError(f"{self.name!r} is a file. Pass the folder that holds the model.")
        if folder.is_absolute() or self.name.startswith("."):
            raise CheckpointError(f"There is no folder {self.name!r}. Check the path.")
        return self._download(filename)

    def read_json(self, filename: str) -> dict[str, Any] | None:
        if (path := self.find(filename)) is None:
            return None
        if not isinstance(content := parse_json(path), dict):
            raise CheckpointError(f"{path} must hold a JSON object. Repair it.")
        return content

    def _download(self, filename: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        where: dict[str, Any] = {"revision": self.revision, "cache_dir": self.download_dir}
        try:
            return Path(hf_hub_download(self.name, filename, token=self.token, **where))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError as error:
            raise CheckpointError(
                f"The model {self.name!r} is gated. Accept its terms on the hub, and set HF_TOKEN."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise CheckpointError(
                f"The model {self.name!r} has no revision {self.revision!r}. Pass one of its "
                "branches, tags or commits."
            ) from error
        except (errors.HFValidationError, OSError) as error:
            unreachable = isinstance(error, errors.LocalEntryNotFoundError)
            if unreachable and try_to_load_from_cache(self.name, "config.json", **where):
                return None  # Offline, the model is whatever was downloaded.
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise CheckpointError(
                f"{self.name!r} is not a folder here, nor a model that the hub will serve. Check "
                "the spelling (hub names look like 'owner/name') and the network; a private model "
                f"needs HF_TOKEN. The cause: {cause}"
            ) from error
