"""Reads an image from a file or an array, however it was saved, as the upright RGB picture that a viewer shows."""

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
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from genloop import arguments
from genloop.errors import GenloopError, InputError
from genloop.executor.conditioning import array_digest
from genloop.vision.messages import is_url

MAX_PIXELS = 120_000_000
MAX_BYTES = 512 << 20
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # some of Pillow's others start programs
_WARNINGS_LOCK = threading.Lock()  # warning filters belong to the whole process
_FLOAT_SLACK = 0.01  # by which float pixels may pass 0 or 1


@dataclass(frozen=True)
class Snapshot:
    """An image as it was when it was read. A file stays undecoded, so that one seen before costs only its digest."""

    name: str  # for errors
    key: str = field(repr=False)  # a digest of the content
    content: bytes | Image.Image = field(repr=False)

    def rgb(self) -> Image.Image:
        if not isinstance(self.content, bytes):
            return self.content
        with _decoding(self.name):
            return _upright_rgb(self.name, _open(self.content))

    def as_file(self) -> bytes:
        """The bytes of an image file with the same pixels. A file that cannot be decoded is refused now, by name."""
        pixels = self.rgb()
        if isinstance(self.content, bytes):
            return self.content
        file = io.BytesIO()
        pixels.save(file, "PNG", compress_level=1)
        return file.getvalue()


def snapshot(source: Any, name: str = "The image") -> Snapshot:
    """Takes a path, a file's bytes, a binary file, a PIL image or an array."""
    if isinstance(source, Snapshot):
        return source
    if isinstance(source, Image.Image):
        with _decoding(name):
            return _snapshot_of_pixels(name, _upright_rgb(name, source))
    if isinstance(source, str | os.PathLike):
        name, data = _read_path(source)
    elif isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
    elif hasattr(source, "read"):
        data = _read_file(name, source)
    elif hasattr(source, "__array__"):
        return _snapshot_of_pixels(name, _over_white(_from_array(name, as_array(name, source))))
    else:
        raise InputError(f"{name} must be a path, bytes, a file, a PIL image or an array, not {reprlib.repr(source)}.")
    if len(data) > MAX_BYTES:
        raise _too_large(name)
    if not data:
        raise InputError(f"{name} is empty. Save or download it again.")
    return Snapshot(name, hashlib.sha256(data).hexdigest(), data)


def _snapshot_of_pixels(name: str, image: Image.Image) -> Snapshot:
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
    """Reads from the start if the file can seek, since the file may just have been written or read."""
    if isinstance(file, io.TextIOBase):
        raise InputError(f"{name} is a file in text mode. Open it with 'rb'.")
    try:
        with contextlib.suppress(AttributeError, OSError):
            file.seek(0)
        data = bytearray()
        while len(data) <= MAX_BYTES:
            chunk = file.read(1 << 20)  # a pipe may give less before its end
            if not chunk:
                break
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
    with _WARNINGS_LOCK, warnings.catch_warnings(action="ignore"):  # about Pillow's own pixel limit, and odd metadata
        return Image.open(io.BytesIO(data), formats=[name for name in FORMATS if name in Image.OPEN])


def _upright_rgb(name: str, image: Image.Image) -> Image.Image:
    """Always returns a new image. Of an animation, it takes the current frame."""
    _check_size(name, *image.size)
    image.load()  # before the orientation is read, since loading a TIFF applies it
    if image.mode.startswith(("I", "F")):
        shown = _grey_to_8_bits(name, image)
    elif image.mode == "CMYK":
        shown = _apply_cmyk_profile(image)
    else:
        shown = image
    shown = _over_white(shown)
    # Only the orientation is handed on: Pillow writes the other tags back, and fails on some that cameras store.
    # Broken EXIF data is ignored.
    shown.info = {}
    with contextlib.suppress(Exception), _WARNINGS_LOCK, warnings.catch_warnings(action="ignore"):
        shown.getexif()[ExifTags.Base.Orientation] = image.getexif()[ExifTags.Base.Orientation]
    ImageOps.exif_transpose(shown, in_place=True)
    return shown


def _grey_to_8_bits(name: str, image: Image.Image) -> Image.Image:
    """For grey images of 12 to 32 bits, which Pillow's own conversion would clip at 255."""
    stored = np.asarray(image)
    levels = stored
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample) == (12,):
        levels = stored / np.float32(4095)
    elif image.mode == "I" and stored.min() >= 0 and stored.max() < 65536:  # how Pillow holds some 16-bit files
        is_16_bit = image.format in ("PPM", "PNG") or stored.max() > 255
        levels = stored.astype(np.uint16) if is_16_bit else stored
    grey = _to_uint8(name, levels)
    if "transparency" in image.info:
        grey[stored == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _apply_cmyk_profile(image: Image.Image) -> Image.Image:
    """Converts to sRGB if the file has a usable colour profile. CMYK values mean little without one."""
    if profile := image.info.get("icc_profile"):
        with contextlib.suppress(Exception):
            from PIL import ImageCms

            cmyk = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, cmyk, srgb, outputMode="RGB") or image
    return image


def _from_array(name: str, array: Any) -> Image.Image:
    array = _channels_last(name, array)
    _check_size(name, array.shape[1], array.shape[0])
    pixels = np.ascontiguousarray(_to_uint8(name, array))
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def _over_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image.convert("RGB")
    if image.mode == "La":  # premultiplied alpha, which Pillow converts only to LA
        image = image.convert("LA")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def as_array(name: str, value: Any) -> NDArray[Any]:
    """Takes a NumPy array, nested lists, or a torch tensor of any type and device."""
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            value = value.float() if value.is_floating_point() else value  # NumPy cannot take its bfloat16
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} must be one rectangular array: {error}") from error
    if array.dtype.name == "bfloat16":
        return array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must be an array of numbers, not of {array.dtype}.")
    return array


def _channels_last(name: str, array: NDArray[Any]) -> NDArray[Any]:
    """A view as `[height, width, channels]`."""
    if array.ndim == 2:
        return array[:, :, None]
    if array.ndim == 3 and 1 <= array.shape[2] <= 4:
        return array
    if array.ndim == 3 and 1 <= array.shape[0] <= 4:
        return array.transpose(1, 2, 0)
    raise InputError(
        f"{name} has the shape {list(array.shape)}. An image is [height, width], or has 1 to 4 channels first or last."
    )


def _to_uint8(name: str, array: NDArray[Any]) -> NDArray[np.uint8]:
    """Full scale is 65535 for uint16, 1 for floats and bools, and 255 for other whole numbers."""
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind == "u" and array.dtype.itemsize == 2:
        return ((array.astype(np.uint32) + 128) // 257).astype(np.uint8)
    low, high = float(array.min()), float(array.max())
    if array.dtype.kind in "fb" and low >= -_FLOAT_SLACK and high <= 1 + _FLOAT_SLACK:
        array = np.rint(array.astype(np.float32).clip(0, 1) * 255)
    elif not (low >= 0 and high <= 255) or (array.dtype.kind == "f" and (array != np.rint(array)).any()):
        raise InputError(
            f"{name} holds {array.dtype} values from {low:g} to {high:g}. "
            "Pass uint8, uint16, or floats from 0 to 1, without normalizing them."
        )
    return array.astype(np.uint8)
