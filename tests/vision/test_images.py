"""An image gives the same pixels however it was saved, and a bad one gets a clear error."""

import io
import struct
import zlib

import ml_dtypes
import numpy as np
import pytest
from PIL import Image

from genloop import InputError
from genloop.vision import images
from genloop.vision.images import snapshot

RGB = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
GREY = RGB[:, :, 0].copy()
GREY_RGB = np.repeat(GREY[:, :, None], 3, 2)


def read(source):
    image = snapshot(source).rgb()
    assert image.mode == "RGB"
    return np.asarray(image)


def saved(image, form="PNG", **options):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def png(width, height, depth=8, colour=2, rows=b""):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


class Pipe(io.RawIOBase):
    """Cannot seek, and gives a few bytes at a time."""

    def __init__(self, data):
        self._file = io.BytesIO(data)

    def read(self, size=-1):
        return self._file.read(7)


def test_every_kind_of_source(tmp_path):
    data, path = saved(RGB), tmp_path / "café au lait.jpg"  # the extension says nothing
    path.write_bytes(data)
    Image.fromarray(RGB).save(just_written := io.BytesIO(), "PNG")
    with path.open("rb") as file, Image.open(path) as lazy:
        for source in (path, str(path), data, bytearray(data), memoryview(data), file, file, just_written, Pipe(data)):
            np.testing.assert_array_equal(read(source), RGB)
        np.testing.assert_array_equal(read(lazy), RGB)


@pytest.mark.parametrize("form", ["BMP", "TIFF", "WEBP", "PPM", "GIF"])
def test_lossless_formats(form):
    np.testing.assert_array_equal(read(saved(RGB, form, lossless=True)), RGB)


ARRAYS = {
    "flipped": RGB[::-1, ::-1].copy()[::-1, ::-1],
    "fortran": np.asfortranarray(RGB),
    "every other": np.repeat(RGB, 2, 1)[:, ::2],
    "channels first": RGB.transpose(2, 0, 1).copy(),
    "uint16": RGB.astype(np.uint16) * 257,
    "big-endian": (RGB.astype(np.uint16) * 257).astype(">u2"),
    "int64": RGB.astype(np.int64),
    "float64": RGB / 255,
    "float16": (RGB / 255).astype(np.float16),
    "whole floats": RGB.astype(np.float32),
    "bfloat16": RGB.astype(ml_dtypes.bfloat16),
    "opaque": np.dstack([RGB, np.full_like(GREY, 255)]),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_arrays(name):
    np.testing.assert_array_equal(read(ARRAYS[name]), RGB)
    assert snapshot(ARRAYS[name]).key == snapshot(RGB).key != snapshot(RGB[::-1]).key


def test_a_snapshot_does_not_follow_its_source():
    array, image = RGB.copy(), Image.fromarray(RGB)
    held = [snapshot(array), snapshot(image), snapshot(array[:, :, 0])]
    array[:] = 0
    image.paste("red", (0, 0, 9, 6))
    for each, want in zip(held, (RGB, RGB, GREY_RGB), strict=True):
        np.testing.assert_array_equal(read(each), want)


def test_greyscale_of_any_depth():
    deep = GREY.astype(np.uint16) * 257
    pgm = b"P5 9 6 65535\n" + deep.astype(">u2").tobytes()
    files = [saved(GREY), saved(deep), saved(deep, "TIFF"), pgm, saved(GREY / np.float32(255), "TIFF")]
    for source in (*files, GREY, GREY[:, :, None], GREY[None], deep, Image.fromarray(deep)):
        np.testing.assert_array_equal(read(source), GREY_RGB)
    np.testing.assert_array_equal(read(saved(GREY > 127)), (GREY_RGB > 127) * 255)
    assert read(b"P5 1 1 65535\n\x00\xff").tolist() == [[[1, 1, 1]]]  # dark, though it would fit in 8 bits


def test_colour_of_16_bits():
    rows = b"".join(b"\0" + row.tobytes() for row in (RGB.astype(np.uint16) * 257).astype(">u2"))
    np.testing.assert_array_equal(read(png(9, 6, 16, rows=rows)), RGB)


# Where the stored rows and columns start, by the EXIF standard.
STORED = {1: RGB, 2: RGB[:, ::-1], 3: RGB[::-1, ::-1], 4: RGB[::-1]}
STORED |= {5: RGB.swapaxes(0, 1), 6: np.rot90(RGB), 7: RGB[::-1, ::-1].swapaxes(0, 1), 8: np.rot90(RGB, -1)}


@pytest.mark.parametrize("form", ["PNG", "TIFF", "WEBP"])
def test_exif_orientation(form):
    for orientation, stored in STORED.items():
        (exif := Image.Exif())[0x0112] = orientation
        data = saved(stored.copy(), form, exif=exif, lossless=True)
        np.testing.assert_array_equal(read(data), RGB)
        np.testing.assert_array_equal(read(Image.open(io.BytesIO(data))), RGB)


def test_a_photo_on_its_side_and_one_with_broken_exif():
    (exif := Image.Exif())[0x0112] = 6
    upright = read(saved(RGB, "JPEG"))
    np.testing.assert_array_equal(read(saved(RGB, "JPEG", exif=exif)), np.rot90(upright, -1))
    np.testing.assert_array_equal(read(saved(RGB, "JPEG", exif=b"Exif\0\0II*\0\xff\xff\0\0broken")), upright)


def test_a_photo_is_turned_although_another_tag_has_the_wrong_type():
    """Its XResolution is text, which Pillow can read but not write."""
    entries = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x011A, 2, 4, b"abc")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    np.testing.assert_array_equal(read(saved(STORED[6].copy(), exif=exif)), RGB)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "I;16"])
def test_a_photo_is_turned_once_and_its_source_is_left_alone(mode):
    (exif := Image.Exif())[0x0112] = 6
    stored = np.rot90(GREY).copy()
    image = Image.fromarray(stored.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(stored).convert(mode)
    source = Image.open(io.BytesIO(saved(image, exif=exif)))
    np.testing.assert_array_equal(read(snapshot(source).rgb()), GREY_RGB)
    assert (source.size, source.getexif()[0x0112]) == ((6, 9), 6)


def test_transparency_is_over_white():
    alpha = np.resize(np.array([0, 64, 255], np.uint8), GREY.shape)
    share = alpha[:, :, None] / 255
    for colour, shown in ((RGB, RGB), (GREY, GREY_RGB)):
        for source in (layered := np.dstack([colour, alpha]), saved(layered)):
            np.testing.assert_allclose(read(source), shown * share + 255 * (1 - share), atol=1)
    indexed = Image.fromarray(np.array([[0, 1]], np.uint8))
    indexed.putpalette([10, 20, 30, 200, 0, 0])
    assert read(saved(indexed)).tolist() == [[[10, 20, 30], [200, 0, 0]]]
    for form in ("PNG", "GIF"):
        assert read(saved(indexed, form, transparency=0)).tolist() == [[[255, 255, 255], [200, 0, 0]]]
    assert read(saved(indexed, transparency=bytes([255, 0]))).tolist() == [[[10, 20, 30], [255, 255, 255]]]
    assert read(saved(np.array([[0, 2570]], np.uint16), transparency=0)).tolist() == [[[255] * 3, [10] * 3]]
    assert read(saved(np.array([[[1, 2, 3]]], np.uint8), transparency=(1, 2, 3))).tolist() == [[[255] * 3]]


def grey_press_profile():
    """An ICC profile for a press that prints middle grey (L* = 53.7) wherever there is no black ink."""
    ramp, identity = bytes(range(256)), struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    colours = bytes([137, 128, 128, 0, 128, 128]) * 8
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + ramp * 4 + colours + ramp * 3
    header = struct.pack(">I4xI", 144 + len(table), 0x02100000) + b"prtrCMYKLab " + bytes(12) + b"acsp"
    return header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("form", ["JPEG", "TIFF"])
def test_cmyk(form):
    red = Image.new("CMYK", (8, 8), (0, 255, 255, 0))
    np.testing.assert_allclose(read(saved(red, form))[0, 0], [255, 0, 0], atol=2)
    np.testing.assert_allclose(read(saved(red, form, icc_profile=b"broken"))[0, 0], [255, 0, 0], atol=2)
    np.testing.assert_allclose(read(saved(red, form, icc_profile=grey_press_profile()))[0, 0], [128] * 3, atol=2)


NOISE = np.random.default_rng(1).integers(0, 256, (64, 64, 3), np.uint8)
BAD = {
    "is empty": [b"", np.zeros((0, 5, 3), np.uint8), Image.new("RGB", (0, 3))],
    "is damaged: ": [saved(NOISE, form)[:1500] for form in ("PNG", "JPEG", "GIF", "BMP")],
    "not an image in one of the formats": [b"<html>", b"%!PS-Adobe-3.0 EPSF-3.0\n", saved(RGB, "PCX"), b"\xff\xd8\xff"],
    "past the limit of 120,000,000": [png(11_000, 11_000), png(10**6, 10**6), np.broadcast_to(0.5, (20_000, 20_000))],
    "is a URL, and none is fetched": ["https://example.invalid/cat.png", "data:image/png;base64,AAAA"],
    "cannot be read": ["no such file.png", ".", "nul\0.png", "x" * 5000],
    "text mode": [io.StringIO("text")],
    "must be a path, bytes": [None, 3, [[1, 2]]],
    "1 to 4 channels": [np.zeros(5), np.zeros((5, 5, 5))],
    "floats from 0 to 1": [RGB / 128 - 1, RGB / 200, np.full((2, 2), np.nan), np.full((2, 2), 256)],
    "array of numbers": [np.array([["a"]])],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("message", BAD)
def test_bad_images(message):
    for source in BAD[message]:
        with pytest.raises(InputError, match=message):
            read(source)


def test_errors_name_the_file(tmp_path, monkeypatch):
    (path := tmp_path / "cut.png").write_bytes(saved(NOISE)[:1500])
    with pytest.raises(InputError, match="cut.png is damaged"):
        read(path)
    with Image.open(path) as lazy, pytest.raises(InputError, match="is damaged"):
        read(lazy)
    with path.open("rb") as closed:
        pass
    with pytest.raises(InputError, match="Pass an open binary file"):
        read(closed)
    monkeypatch.setattr(images, "MAX_BYTES", 1000)
    for source in (path, path.read_bytes(), Pipe(path.read_bytes())):
        with pytest.raises(InputError, match="larger than the limit"):
            read(source)
