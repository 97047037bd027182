"""From what a request gives as an image, to its pixels. It reads nothing that no flag allows."""

import base64
import io
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import unquote_to_bytes, urlsplit

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from vllm import checks
from vllm.config import ImageConfig
from vllm.exceptions import VLLMValidationError

# Pillow knows many more, and runs another program for some of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_FETCH_CHUNK = 2**16


class _RefusedError(Exception):
    pass


def refuse_image(
    number: int, reason: object, error: type[VLLMValidationError] = VLLMValidationError
) -> NoReturn:
    message = f"Image {number} (counting from 0) can't be used: {reason}."
    raise error(message, parameter="multi_modal_data") from None


@contextmanager
def reading(number: int) -> Iterator[None]:
    """Makes any failure to read an image an error of its request."""
    try:
        yield
    except VLLMValidationError:
        raise
    except _RefusedError as error:
        refuse_image(number, error)
    except UnidentifiedImageError:
        refuse_image(number, f"it is damaged, or is none of {', '.join(_FORMATS)}")
    except Image.DecompressionBombError:
        refuse_image(number, "it has more pixels than Pillow will decode. Shrink it")
    except Exception as error:  # Each decoder has errors of its own.
        refuse_image(number, f"it is damaged or cut short ({error!s:.200})")


def open_image(source: Any, config: ImageConfig) -> Image.Image:
    """An image whose size is known and allowed. Its pixels may not be decoded yet."""
    if isinstance(source, str):
        source = _read_url(source, config)
    if isinstance(source, bytes | bytearray):
        if len(source) > config.max_image_bytes:
            raise _RefusedError(f"it is over {config.max_image_bytes} bytes (max_image_bytes)")
        source = Image.open(io.BytesIO(source), formats=_FORMATS)
    elif not isinstance(source, Image.Image):
        source = _from_array(source)
    if not 0 < source.width * source.height <= config.max_image_pixels:
        raise _RefusedError(
            f"it is {source.width} x {source.height} pixels, and must have 1 to "
            f"{config.max_image_pixels} (max_image_pixels)"
        )
    return source


def to_rgb(image: Image.Image) -> Image.Image:
    """As a viewer shows it: upright, and on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _from_array(source: Any) -> Image.Image:
    array = np.asarray(source) if hasattr(source, "__array__") else None
    if array is None or array.dtype != np.uint8 or array.ndim not in (2, 3):
        found = type(source).__name__ if array is None else f"{array.dtype} {array.shape}"
        raise _RefusedError(
            f"it must be a PIL image, a uint8 array of pixels, a file's bytes or a URL, not {found}"
        )
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4):  # PyTorch has the colours first.
        array = array.transpose(1, 2, 0)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _read_url(url: str, config: ImageConfig) -> bytes:
    scheme, _, rest = url.strip().partition(":")
    match scheme.lower():
        case "data":
            header, _, content = rest.partition(",")
            if not header.lower().endswith(";base64"):
                raise _RefusedError("a data URL must look like data:image/png;base64,...")
            return base64.b64decode(unquote_to_bytes(content) + b"==")
        case "file":
            return _read_file(url.strip(), config)
        case "http" | "https":
            return _fetch(url.strip(), config)
    raise _RefusedError("its URL must start with data:, http:, https: or file:")


def _read_file(url: str, config: ImageConfig) -> bytes:
    if not config.allowed_local_media_path:
        raise _RefusedError("no file is read unless allowed_local_media_path names its folder")
    parts = urlsplit(url)
    path = Path(urllib.request.url2pathname(parts.path))
    # One answer for all, so that nothing is learned of files outside the folder.
    refusal = _RefusedError("it is not a readable file within allowed_local_media_path")
    try:
        path, folder = path.resolve(strict=True), Path(config.allowed_local_media_path)
        if (
            parts.netloc not in ("", "localhost")
            or folder not in path.parents
            or not path.is_file()
        ):
            raise refusal
        with path.open("rb") as file:
            return file.read(config.max_image_bytes + 1)
    except (OSError, ValueError, RuntimeError):
        raise refusal from None


def _check_host(url: str, config: ImageConfig) -> None:
    parts = urlsplit(url)
    plain = parts.scheme in ("http", "https") and not {"@", "\\"} & set(parts.netloc)
    if not plain or parts.hostname not in config.allowed_media_domains:
        raise _RefusedError(
            f"its host {parts.netloc!r:.200} is not in allowed_media_domains. Send it as a data URL"
        )


def _fetch(url: str, config: ImageConfig) -> bytes:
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
                raise _RefusedError("its URL redirects, and VLLM_MEDIA_URL_ALLOW_REDIRECTS is off")
            _check_host(details[-1], config)
            return super().redirect_request(request, body, *details)

    _check_host(url, config)
    content = bytearray()
    request = urllib.request.Request(url, headers={"User-Agent": "vllm"})
    try:
        with urllib.request.build_opener(CheckedRedirects).open(request, timeout=seconds) as reply:
            while len(content) <= config.max_image_bytes and (chunk := reply.read1(_FETCH_CHUNK)):
                check_time()
                content += chunk
    except TimeoutError:
        raise _RefusedError(
            f"it took over {seconds} s to fetch (max_image_fetch_seconds)"
        ) from None
    except OSError as error:
        raise _RefusedError(f"fetching it failed ({error!s:.200})") from None
    return bytes(content)
