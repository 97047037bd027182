"""A batch's output file, which alone says what is left to do."""

import fcntl
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import msgspec

from vllm.api import VLLMValidationError
from vllm_serve.batch.settings import BatchSettings

logger = logging.getLogger("vllm.serve")

_START = b'{"id":"batch_req_'


class BatchJob(NamedTuple):
    """What a run is asked."""

    ids: list[str]  # Of its lines, in order.
    custom_ids: Callable[[], Collection[str | int]]
    model: str
    settings: BatchSettings


class _Earlier(NamedTuple):
    id: str
    custom_id: Any
    checked: bool  # It notes its settings, and they are this run's.
    same_model: bool


class Results:
    """Each result is appended when it is ready. `finish` puts them in the input's order.

    Those that overwrite others gather in a file beside the output, which is left whole until then.
    """

    def __init__(self, path: Path, batch: BatchJob, overwrite: bool) -> None:
        self._path, self._batch = path.resolve(), batch
        self._beside = self._path.with_name(f"{self._path.name}.partial")
        self._offsets: dict[str, int] = {}
        self._first_error: str | None = None
        self.failed = 0
        path.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as files:
            self._file = files.enter_context(path.open("a+b"))
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise VLLMValidationError(f"Another run is writing {path}.") from None
            self._replacing = bool(self._file.seek(0, os.SEEK_END)) and (
                overwrite or self._beside.exists()
            )
            if self._replacing:
                self._file = files.enter_context(self._beside.open("a+b"))
            self._end = 0 if overwrite else self._read_earlier()
            self._files = files.pop_all()

    def __contains__(self, id: str) -> bool:
        return id in self._offsets

    def __len__(self) -> int:
        return len(self._offsets)

    def add(self, result: dict[str, Any]) -> None:
        if self._file.seek(0, os.SEEK_END) > self._end:
            self._file.truncate(self._end)
        noted = self._batch.settings.behind(result["response"]["body"])
        self._offsets[result["id"]] = self._end
        self._end += self._file.write(msgspec.json.encode(result | {"settings": noted}) + b"\n")
        self._file.flush()
        if result["error"] is not None:
            self.failed += 1
            self._first_error = self._first_error or result["error"]["message"]

    def finish(self) -> None:
        if self._replacing and 0 < self.failed == len(self):
            raise VLLMValidationError(
                f"Every request failed, so {self._path} is left as it was. The first error: "
                f"{self._first_error}"
            )
        folder, name = self._path.parent, self._path.name
        with tempfile.NamedTemporaryFile(dir=folder, prefix=f".{name}.", delete=False) as ordered:
            try:
                for id in self._batch.ids:
                    self._file.seek(self._offsets[id])
                    ordered.write(self._file.readline())
                ordered.flush()
                os.fsync(ordered.fileno())
                shutil.copymode(self._path, ordered.name)
                os.replace(ordered.name, self._path)
            finally:
                Path(ordered.name).unlink(missing_ok=True)
        self._beside.unlink(missing_ok=True)

    def close(self) -> None:
        with self._files:
            only_errors = 0 < self.failed == len(self)
            if self._replacing and (only_errors or not self._file.seek(0, os.SEEK_END)):
                self._beside.unlink(missing_ok=True)  # Or the next run would go on from it.

    def _read_earlier(self) -> int:
        """Note the results of an earlier run, and return where the last whole one ends."""
        wanted, offset = set(self._batch.ids), self._file.seek(0)
        unmatched: dict[int, _Earlier] = {}
        unchecked = 0
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n") and _START.startswith(line[: len(_START)]):
                break  # A kill cut it short.
            result = self._parse(number, line, wanted) if line.strip() else None
            if result is not None:
                unchecked += not result.checked
                if result.id in wanted:
                    self._offsets[result.id] = offset
                else:
                    unmatched[number] = result
            offset += len(line)
        if unmatched:
            self._check_edited(unmatched)
        if unchecked:
            logger.warning("%d results don't note their flags, so those are unchecked.", unchecked)
        return offset

    def _parse(self, number: int, line: bytes, wanted: Collection[str]) -> _Earlier | None:
        """None for an error, which is tried again: its line or a flag may have changed."""
        try:
            result = json.loads(line)
            id, ours = str(result["id"]), line.startswith(_START)
            if ours and result["error"] is not None:
                return None
            body, noted = result["response"]["body"], result.get("settings")
            differing = [] if noted is None else self._batch.settings.differing(noted, body)
            same_model = noted is not None or body.get("model") == self._batch.model
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            self._refuse(number, "is not a result of run-batch.")
        if not (ours or id in wanted) or not line.endswith(b"\n"):
            self._refuse(number, "is not a result of run-batch.")
        if differing:
            flags = ", ".join(differing)
            self._refuse(number, f"was made with other settings: {flags}. Pass the same ones.")
        return _Earlier(id, result.get("custom_id"), noted is not None, same_model)

    def _check_edited(self, unmatched: dict[int, _Earlier]) -> None:
        """A result may give way only to that of its own line, in what is still the same batch."""
        custom_ids = self._batch.custom_ids()
        for number, result in unmatched.items():
            if not self._offsets and (len(unmatched) > 1 or not result.same_model):
                self._refuse(number, "is not a result for this input and model.")
            if not isinstance(result.custom_id, str | int) or result.custom_id not in custom_ids:
                self._refuse(
                    number,
                    f"answers the custom_id {result.custom_id!r:.100}, which the input no longer "
                    "has. Delete that line to go on.",
                )
        logger.info("%d results are of lines that have changed, and are replaced.", len(unmatched))

    def _refuse(self, number: int, problem: str) -> NoReturn:
        raise VLLMValidationError(
            f"Line {number} of {self._file.name} {problem} To start again, choose another output "
            "file or pass --overwrite."
        )
