"""Downloads from the hub, and what can still be known of a model when the hub won't answer."""

import io
import logging
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from tqdm import tqdm

from vllm.config.formats import installed_formats
from vllm.exceptions import CheckpointError

logger = logging.getLogger(__name__)

_CONFIGS = "config.json", "adapter_config.json", "tokenizer_config.json"
_WEIGHTS = ".safetensors", ".bin", ".tensors"
_LOG_SECONDS = 10


class _LoggedProgress(tqdm):
    """Lines in the log. The hub's own bars show only in a terminal."""

    def __init__(self, **options: Any) -> None:
        line = "{desc}: {n_fmt}B of {total_fmt}B, at {rate_noinv_fmt}"
        pace = {"delay": _LOG_SECONDS, "mininterval": _LOG_SECONDS, "miniters": 1}
        super().__init__(**options | pace | {"bar_format": line, "file": io.StringIO()})

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:
            logger.info("Downloading %s", self)


class HubModel:
    def __init__(
        self, name: str, revision: str | None, cache_dir: str | None, token: str | bool | None
    ) -> None:
        self._name, self._revision, self._token = name, revision, token
        self._where: dict[str, Any] = {"revision": revision, "cache_dir": cache_dir}

    def download(self, filename: str) -> Path | None:
        """None if the model has no such file. When the hub fails, a cached copy is used."""
        progress = None if sys.stderr.isatty() else _LoggedProgress
        try:
            return Path(
                huggingface_hub.hf_hub_download(
                    self._name, filename, token=self._token, tqdm_class=progress, **self._where
                )
            )
        except errors.RemoteEntryNotFoundError:
            return None
        except (errors.HFValidationError, errors.RevisionNotFoundError) as error:
            raise self._explained(filename, error) from error
        except Exception as error:  # Those of its HTTP library have no base in common with its own.
            if self._is_absent(filename, error):
                return None
            raise self._explained(filename, error) from error

    def is_settled(self, filename: str) -> bool:
        """Whether the cache has the file, or the hub's word that there is none."""
        return self._cached(filename) is not None

    def names(self) -> list[str]:
        """Of all its files, or else of those that are cached."""
        if (listed := self._listing()) is not None:
            return listed
        if (folder := self._snapshot() or self._snapshot_with_no_config()) is None:
            return []
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]

    def _is_absent(self, filename: str, error: Exception) -> bool:
        """A failure says nothing of a file, so there has to be other evidence."""
        if (folder := self._snapshot()) is None:
            return False
        if self.is_settled(filename) or constants.HF_HUB_OFFLINE:
            return True
        if (listed := self._listing()) is not None:
            return filename not in listed
        # With no access or no network at all, a model is what was downloaded with its weights.
        shut_out = isinstance(error, errors.RepositoryNotFoundError)
        unreachable = type(error.__cause__).__name__ in ("ConnectError", "ConnectTimeout")
        if (shut_out or unreachable) and any(path.suffix in _WEIGHTS for path in folder.iterdir()):
            logger.warning(
                "The hub can't say if %r has %s, which isn't cached.", self._name, filename
            )
            return True
        return False

    def _listing(self) -> list[str] | None:
        """The hub lists a gated model's files for anyone, and its later clients keep the list."""
        with suppress(Exception):
            tree = huggingface_hub.get_cached_repo_tree(self._name, **self._where)
            return [file.path for file in tree]
        folder = self._snapshot()
        with suppress(Exception):
            commit = folder.name if folder else self._revision
            return huggingface_hub.list_repo_files(self._name, revision=commit, token=self._token)
        return None

    def _snapshot(self) -> Path | None:
        others = (kind.config_file for kind in installed_formats().values())
        found = map(self._cached, (*_CONFIGS, *others))
        return next((Path(path).parent for path in found if isinstance(path, str)), None)

    def _snapshot_with_no_config(self) -> Path | None:
        with suppress(Exception):
            options = {"local_files_only": True, **self._where}
            return Path(huggingface_hub.snapshot_download(self._name, **options))
        return None

    def _cached(self, filename: str) -> Any:
        return huggingface_hub.try_to_load_from_cache(self._name, filename, **self._where)

    def _explained(self, filename: str, error: Exception) -> CheckpointError:
        name = self._name
        if isinstance(error, errors.GatedRepoError):
            return CheckpointError(
                f"The model {name!r} is gated, and its {filename} isn't cached. Accept its terms "
                "on the hub, and set HF_TOKEN."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return CheckpointError(
                f"The model {name!r} has no revision {self._revision!r}. Pass one of its "
                "branches, tags or commits."
            )
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        if not isinstance(error, errors.HFValidationError) and self._snapshot():
            return CheckpointError(
                f"The hub failed to give the {filename} of {name!r}, which isn't cached. Try "
                "again, or set HF_HUB_OFFLINE=1 if the cache has all of the model. The cause: "
                f"{cause}"
            )
        return CheckpointError(
            f"{name!r} is not a folder here, nor a model that the hub will serve. Check the "
            "spelling (hub names look like 'owner/name') and the network; a private model needs "
            f"HF_TOKEN. The cause: {cause}"
        )
