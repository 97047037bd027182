"""From what a request gives as media, to a file's bytes. It reads nothing that no flag allows."""

import base64
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import unquote_to_bytes, urlsplit

from vllm import checks
from vllm.config import MediaConfig
from vllm.exceptions import VLLMValidationError

_FETCH_CHUNK = 2**16


class UnusableError(Exception):
    """Its message says why, as a clause."""


def refuse_item(
    modality: str,
    number: int | None,
    reason: object,
    error: type[VLLMValidationError] = VLLMValidationError,
) -> NoReturn:
    """With no `number`, it came alone, as a file."""
    if number is None:
        raise error(f"The {modality} can't be used: {reason}.", parameter="file") from None
    message = f"{modality.capitalize()} {number} (counting from 0) can't be used: {reason}."
    raise error(message, parameter="multi_modal_data") from None


@contextmanager
def reading(modality: str, number: int | None) -> Iterator[None]:
    """Makes any failure to read an item an error of its request."""
    try:
        yield
    except VLLMValidationError:
        raise
    except UnusableError as error:
        refuse_item(modality, number, error)
    except Exception as error:  # Each decoder has errors of its own.
        refuse_item(modality, number, f"it is damaged or cut short ({error!s:.200})")


def read_source(source: Any, modality: str, config: MediaConfig) -> bytes | None:
    """The file, if `source` is a URL or a file's bytes."""
    setting = f"max_{modality}_bytes"
    max_bytes = getattr(config, setting)
    if isinstance(source, str):
        source = _read_url(source, max_bytes, config)
    if not isinstance(source, bytes | bytearray):
        return None
    if len(source) > max_bytes:
        raise UnusableError(f"it is over {max_bytes} bytes ({setting})")
    return bytes(source)


def _read_url(url: str, max_bytes: int, config: MediaConfig) -> bytes:
    scheme, _, rest = url.strip().partition(":")
    match scheme.lower():
        case "data":
            header, _, content = rest.partition(",")
            if not header.lower().endswith(";base64"):
                raise UnusableError("a data URL must look like data:image/png;base64,...")
            return base64.b64decode(unquote_to_bytes(content) + b"==")
        case "file":
            return _read_file(url.strip(), max_bytes, config)
        case "http" | "https":
            return _fetch(url.strip(), max_bytes, config)
    raise UnusableError("its URL must start with data:, http:, https: or file:")


def _read_file(url: str, max_bytes: int, config: MediaConfig) -> bytes:
    if not config.allowed_local_media_path:
        raise UnusableError("no file is read unless allowed_local_media_path names its folder")
    parts = urlsplit(url)
    path = Path(urllib.request.url2pathname(parts.path))
    # One answer for all, so that nothing is learned of files outside the folder.
    refusal = UnusableError("it is not a readable file within allowed_local_media_path")
    try:
        path, folder = path.resolve(strict=True), Path(config.allowed_local_media_path)
        if (
            parts.netloc not in ("", "localhost")
            or folder not in path.parents
            or not path.is_file()
        ):
            raise refusal
        with path.open("rb") as file:
            return file.read(max_bytes + 1)
    except (OSError, ValueError, RuntimeError):
        raise refusal from None


def _check_host(url: str, config: MediaConfig) -> None:
    parts = urlsplit(url)
    plain = parts.scheme in ("http", "https") and not {"@", "\\"} & set(parts.netloc)
    if not plain or parts.hostname not in config.allowed_media_domains:
        raise UnusableError(
            f"its host {parts.netloc!r:.200} is not in allowed_media_domains. Send it as a data URL"
        )


def _fetch(url: str, max_bytes: int, config: MediaConfig) -> bytes:
    seconds = config.max_image_fetch_seconds
    deadline = time.monotonic() + seconds

    def check_time() -> None:
        if time.monotonic() > deadline:
            raise TimeoutError

    class CheckedRedirects(urllib.request.HTTPRedirectHandler):
        def redirect_request(self, request: Any, body: Any, *details: Any) -> Any:
            body.close()  # Or it would be read to its end, however long.
            check_time()
            if not checks.env_flag("VLLM_MEDIA_URL_ALLOW_REDIRECTS", default=True):
                raise UnusableError("its URL redirects, and VLLM_MEDIA_URL_ALLOW_REDIRECTS is off")
            _check_host(details[-1], config)
            return super().redirect_request(request, body, *details)

    _check_host(url, config)
    content = bytearray()
    request = urllib.request.Request(url, headers={"User-Agent": "vllm"})
    try:
        with urllib.request.build_opener(CheckedRedirects).open(request, timeout=seconds) as reply:
            while len(content) <= max_bytes and (chunk := reply.read1(_FETCH_CHUNK)):
                check_time()
                content += chunk
    except TimeoutError:
        raise UnusableError(
            f"it took over {seconds} s to fetch (max_image_fetch_seconds)"
        ) from None
    except OSError as error:
        raise UnusableError(f"fetching it failed ({error!s:.200})") from None
    return bytes(content)
