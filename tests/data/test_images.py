"""Tests image decoding across formats, bit depths and EXIF metadata."""

import io
import struct
import sys
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from support import REPO, skip_unless

from reid_dist.data.images import convert_to_rgb, open_image
from reid_dist.data.jpeg import strip_jpeg_metadata
from reid_dist.errors import UserError, is_installed

PIXELS = np.random.default_rng(0).integers(256, size=(12, 8, 3), dtype=np.uint8)


def encode_image(pixels, image_format, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def decode_image(content):
    return np.asarray(convert_to_rgb(open_image(content)))


def encode_16_bit_png(values):
    """Encode `values` as a 16-bit PNG, which Pillow cannot write in color."""
    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = b"IHDR" + header, b"IDAT" + rows, b"IEND"
    signature = b"\x89PNG\r\n\x1a\n"
    return signature + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )


CHANNEL_LAYOUTS = pytest.mark.parametrize(("color_count", "alpha_count"), [(1, 0), (1, 1), (3, 0), (3, 1)])


@CHANNEL_LAYOUTS
@given(bit_depth=st.integers(13, 16))
def test_16_bit_gain_does_not_depend_on_the_maximum(bit_depth, color_count, alpha_count):
    values = PIXELS[..., :color_count].astype(int) << bit_depth - 8
    content = encode_16_bit_png(np.dstack([values, np.full((12, 8, alpha_count), 65535)]))
    np.testing.assert_array_equal(decode_image(content), np.broadcast_to(values >> 8, PIXELS.shape))


@CHANNEL_LAYOUTS
@pytest.mark.parametrize("bit_depth", [8, 10, 12])
def test_16_bit_png_with_only_low_bits_is_rejected(bit_depth, color_count, alpha_count):
    values = np.dstack([PIXELS[..., :color_count].astype(int) << bit_depth - 8, np.full((12, 8, alpha_count), 65535)])
    with pytest.raises(UserError, match="bit depth is ambiguous"):
        open_image(encode_16_bit_png(values))


@pytest.mark.parametrize(("dtype", "scale"), [("u2", 257), ("i4", 256), ("f4", 1 / 255)])
def test_high_bit_depth_tiff_is_scaled_to_8_bits(dtype, scale):
    grayscale = PIXELS[..., 0]
    np.testing.assert_array_equal(
        decode_image(encode_image((grayscale * float(scale)).astype(dtype), "TIFF"))[..., 1], grayscale
    )


@pytest.mark.parametrize(("dtype", "scale", "white_level"), [("i4", 1024, 65535), ("f4", 1, 1)])
def test_values_above_the_white_level_are_rejected(dtype, scale, white_level):
    with pytest.raises(UserError, match=rf"Scale the image to \[0, {white_level}\]"):
        open_image(encode_image((PIXELS[..., 0] * float(scale)).astype(dtype), "TIFF"))


@pytest.mark.parametrize("image_format", ["TIFF", "AVIF", "GIF", "PPM"])
def test_tiff_avif_gif_and_ppm_are_decoded(image_format):
    options = {"quality": 100, "subsampling": "4:4:4"} if image_format == "AVIF" else {}
    assert np.abs(decode_image(encode_image(PIXELS, image_format, **options)) - PIXELS.astype(int)).max() <= 3


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "JPEG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(image_format, orientation):
    (exif := Image.Exif())[274] = orientation
    content = encode_image(PIXELS, image_format, exif=exif)
    np.testing.assert_array_equal(decode_image(content), ImageOps.exif_transpose(Image.open(io.BytesIO(content))))


def test_orientation_is_applied_despite_an_exif_tag_of_the_wrong_type():
    tags = (274, 3, 1, b"\6\0\0\0"), (282, 2, 3, b"72\0\0")  # Orientation 6, and XResolution with type ASCII
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + b"".join(struct.pack("<HHI4s", *tag) for tag in tags) + bytes(4)
    np.testing.assert_array_equal(
        decode_image(encode_image(PIXELS, "JPEG", exif=exif)), np.rot90(decode_image(encode_image(PIXELS, "JPEG")), -1)
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"progressive": True},
        {"subsampling": 0},
        {"comment": b"x", "exif": b"Exif\0\0?"},
        {"restart_marker_blocks": 1},
    ],
    ids=str,
)
def test_strip_jpeg_metadata_preserves_the_pixels(options):
    stripped = strip_jpeg_metadata(content := encode_image(PIXELS, "JPEG", **options))
    assert b"Exif" not in stripped
    np.testing.assert_array_equal(decode_image(stripped), decode_image(content))


def test_strip_jpeg_metadata_returns_none_for_nonstandard_jpeg():
    valid = encode_image(PIXELS, "JPEG")
    for nonstandard in valid[:20] + bytes(3) + valid[20:], valid[:-2], encode_image(PIXELS, "JPEG", keep_rgb=True):
        assert strip_jpeg_metadata(nonstandard) is None


@pytest.mark.slow
def test_dali_loader_decodes_every_fuzzed_jpeg_that_the_scan_accepts(processes, tmp_path):
    """Run the fuzzer in a subprocess, because DALI may crash on a corrupt JPEG."""
    skip_unless(is_installed("nvidia.dali"), "DALI")
    job = processes.run(sys.executable, REPO / "tests/jpeg_fuzzer.py", tmp_path, 1500)
    dali_count, pillow_count = map(int, job.read_stdout().split())
    assert min(dali_count, pillow_count) > 50
