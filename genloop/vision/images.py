"""Reads an image, however it was saved, as the upright RGB picture that a viewer shows."""

import contextlib
import hashlib
import io
import os
import reprlib
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from genloop import arguments
from genloop.errors import GenloopError, InputError
from genloop.executor.conditioning import array_digest
from genloop.vision.arrays import as_array, channels_last, eight_bits
from genloop.vision.messages import is_url

MAX_PIXELS = 120_000_000
MAX_BYTES = 512 << 20
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # some of Pillow's others start programs
_FILTERS = threading.Lock()  # warning filters belong to the whole process


@dataclass(frozen=True)
class Snapshot:
    """An image as it was when it was read. A file stays undecoded, so that one seen before costs only its digest."""

    name: str
    key: str = field(repr=False)
    content: bytes | Image.Image = field(repr=False)

    def rgb(self) -> Image.Image:
        if not isinstance(self.content, bytes):
            return self.content
        with _decoding(self.name):
            return _as_shown(self.name, _open(self.content))


def snapshot(source: Any, name: str = "The image") -> Snapshot:
    """Takes a path, a file's bytes, a binary file, a PIL image or an array."""
    if isinstance(source, Snapshot):
        return source
    if isinstance(source, Image.Image):
        with _decoding(name):
            return _of_pixels(name, _as_shown(name, source))
    if isinstance(source, str | os.PathLike):
        name, data = _read_path(source)
    elif isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
    elif hasattr(source, "read"):
        data = _read_file(name, source)
    elif hasattr(source, "__array__"):
        return _of_pixels(name, _over_white(_of_array(name, as_array(name, source))))
    else:
        raise InputError(f"{name} must be a path, bytes, a file, a PIL image or an array, not {reprlib.repr(source)}.")
    if len(data) > MAX_BYTES:
        raise _too_large(name)
    if not data:
        raise InputError(f"{name} is empty. Save or download it again.")
    return Snapshot(name, hashlib.sha256(data).hexdigest(), data)


def _of_pixels(name: str, image: Image.Image) -> Snapshot:
    return Snapshot(name, array_digest({"rgb": np.asarray(image)}), image)


def _read_path(source: str | os.PathLike[str]) -> tuple[str, bytes]:
    if isinstance(source, str) and is_url(source):
        raise InputError(f"The image {source[:60]!r} is a URL, and none is fetched. Pass a path or the file's bytes.")
    try:
        path = arguments.path("An image's path", source)
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_BYTES:
                raise _too_large(str(path))
            return str(path), file.read(MAX_BYTES + 1)
    except GenloopError:
        raise
    except (OSError, ValueError, RuntimeError) as error:  # also a NUL in the path, or an unknown user's home
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"The image {str(source)[:300]} cannot be read: {cause}. Check the path.") from error


def _read_file(name: str, file: Any) -> bytes:
    """From the start where that is possible, as the file may just have been written or read."""
    if isinstance(file, io.TextIOBase):
        raise InputError(f"{name} is a file in text mode. Open it with 'rb'.")
    try:
        with contextlib.suppress(AttributeError, OSError):
            file.seek(0)
        data = bytearray()
        while len(data) <= MAX_BYTES and (chunk := file.read(1 << 20)):  # a pipe gives what it has
            data += chunk
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{name} cannot be read: {str(error).rstrip('.')}. Pass an open binary file.") from error
    return bytes(data)


def _too_large(name: str) -> InputError:
    return InputError(f"{name} is larger than the limit of {MAX_BYTES >> 20} MiB. Scale it down.")


def _check_size(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"{name} has {width} x {height} pixels, past the limit of {MAX_PIXELS:,}. Scale it down.")
    if not width * height:
        raise InputError(f"{name} is empty: it has {width} x {height} pixels.")


@contextlib.contextmanager
def _decoding(name: str) -> Iterator[None]:
    try:
        yield
    except (GenloopError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{name} is past the limit of {MAX_PIXELS:,} pixels. Scale it down.") from error
    except UnidentifiedImageError as error:
        raise InputError(
            f"{name} is damaged, or is not an image in one of the formats {', '.join(FORMATS)}. Save it as PNG or JPEG."
        ) from error
    except Exception as error:  # Pillow's decoders raise errors of many kinds
        raise InputError(f"{name} is damaged: {str(error).rstrip('.')}. Save or download it again.") from error


def _open(data: bytes) -> Image.Image:
    """Reads only the header."""
    Image.init()
    with _FILTERS, warnings.catch_warnings(action="ignore"):  # about Pillow's own pixel limit, and odd metadata
        return Image.open(io.BytesIO(data), formats=[name for name in FORMATS if name in Image.OPEN])


def _as_shown(name: str, image: Image.Image) -> Image.Image:
    """Always a new image. Of an animation, it is the current frame."""
    _check_size(name, *image.size)
    image.load()  # first, since this already turns a TIFF
    if image.mode.startswith(("I", "F")):
        shown = _of_deep_grey(name, image)
    elif image.mode == "CMYK":
        shown = _of_inks(image)
    else:
        shown = image
    shown = _over_white(shown)
    # Only the orientation is handed on: Pillow writes the other tags back, and fails on some that cameras store.
    shown.info = {}
    with contextlib.suppress(Exception), _FILTERS, warnings.catch_warnings(action="ignore"):  # broken EXIF says nothing
        shown.getexif()[ExifTags.Base.Orientation] = image.getexif()[ExifTags.Base.Orientation]
    ImageOps.exif_transpose(shown, in_place=True)
    return shown


def _of_deep_grey(name: str, image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips these at 255."""
    stored = levels = np.asarray(image)
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample) == (12,):
        levels = stored / np.float32(4095)
    elif image.mode == "I" and stored.min() >= 0 and stored.max() < 65536:  # how Pillow holds some 16-bit files
        levels = stored.astype(np.uint16) if image.format in ("PPM", "PNG") or stored.max() > 255 else stored
    grey = eight_bits(name, levels)
    if "transparency" in image.info:
        grey[stored == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _of_inks(image: Image.Image) -> Image.Image:
    """Through the file's colour profile, if it has a usable one: inks mean little without it."""
    if profile := image.info.get("icc_profile"):
        with contextlib.suppress(Exception):
            from PIL import ImageCms

            inks, screen = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, inks, screen, outputMode="RGB") or image
    return image


def _of_array(name: str, array: Any) -> Image.Image:
    array = channels_last(name, array)
    _check_size(name, array.shape[1], array.shape[0])
    pixels = np.ascontiguousarray(eight_bits(name, array))
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def _over_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image.convert("RGB")
    layer = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), layer).convert("RGB")
