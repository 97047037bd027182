"""From what a request gives as an image, to its pixels."""

import io
import threading
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from vllm.config import MediaConfig
from vllm.frontend.media.sources import UnusableError, read_source

# Pillow knows many more, and runs another program for some of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_LOADING = threading.Lock()  # Many prompts may have one image, whose file Pillow has yet to read.


def open_image(source: Any, config: MediaConfig) -> Image.Image:
    """An image whose size is known and allowed. Its pixels may not be decoded yet."""
    is_shared = isinstance(source, Image.Image)
    if (content := read_source(source, "image", config)) is not None:
        try:
            source = Image.open(io.BytesIO(content), formats=_FORMATS)
        except UnidentifiedImageError:
            raise UnusableError(f"it is damaged, or is none of {', '.join(_FORMATS)}") from None
        except Image.DecompressionBombError:
            raise UnusableError("it has more pixels than Pillow will decode. Shrink it") from None
    elif not is_shared:
        source = _from_array(source)
    if not 0 < source.width * source.height <= config.max_image_pixels:
        raise UnusableError(
            f"it is {source.width} x {source.height} pixels, and must have 1 to "
            f"{config.max_image_pixels} (max_image_pixels)"
        )
    if is_shared:
        with _LOADING:
            source.load()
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
        raise UnusableError(
            f"it must be a PIL image, a uint8 array of pixels, a file's bytes or a URL, not {found}"
        )
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4):  # PyTorch has the colours first.
        array = array.transpose(1, 2, 0)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
