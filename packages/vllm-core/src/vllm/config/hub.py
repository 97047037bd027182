"""A model's small files, from a folder or from the hub."""

import json
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm.exceptions import CheckpointError

if TYPE_CHECKING:
    from vllm.config.hub_client import HubModel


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
        return self._on_hub().download(filename)

    def names(self, folder: str = "") -> list[str]:
        """Of the files in one of its folders, as `find` takes them."""
        if Path(self.name).is_dir():
            files = filter(Path.is_file, Path(self.name, folder).glob("*"))
            return sorted(posixpath.join(folder, file.name) for file in files)
        return sorted(name for name in self._on_hub().names() if posixpath.dirname(name) == folder)

    def all_names(self) -> list[str]:
        """Of the files in all of its folders."""
        if (folder := Path(self.name)).is_dir():
            files = filter(Path.is_file, folder.rglob("*"))
            return sorted(file.relative_to(folder).as_posix() for file in files)
        return sorted(self._on_hub().names())

    def fetch_missed(self, filenames: Iterable[str]) -> bool:
        """After another library has read the model: get those of its files that it may have taken
        for absent because the hub failed. Returns whether there were any."""
        if Path(self.name).is_dir():
            return False
        hub = self._on_hub()
        fetched = [hub.download(name) for name in filenames if not hub.is_settled(name)]
        return any(fetched)

    def read_json(self, filename: str) -> dict[str, Any] | None:
        if (path := self.find(filename)) is None:
            return None
        if not isinstance(content := parse_json(path), dict):
            raise CheckpointError(f"{path} must hold a JSON object. Repair it.")
        return content

    def _on_hub(self) -> "HubModel":
        from vllm.config.hub_client import HubModel

        return HubModel(self.name, self.revision, self.download_dir, self.token)
