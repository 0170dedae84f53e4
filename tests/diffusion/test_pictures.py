"""Photos as people have them mean what they show, as files, as PIL images and in base64."""

import base64
import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile

from rlserve.diffusion import pictures
from rlserve.errors import InvalidRequestError, TooLargeError
from tests.media import saved, turned

NOISE = np.random.default_rng(0).integers(256, size=(3, 24, 40), dtype=np.uint8)


def palette():
    picture = Image.new("P", (8, 8), 1)
    picture.putpalette([0, 0, 0, 10, 20, 30])
    return picture


def red_and_green_swapped():
    """An ICC profile under which a stored red shows as green."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return srgb.replace(b"rXYZ", b"?XYZ").replace(b"gXYZ", b"rXYZ").replace(b"?XYZ", b"gXYZ")


def plain(mode, colour):
    return Image.new(mode, (8, 8), colour)


PHOTOS = {
    "grey": (saved(plain("L", 9)), [9, 9, 9]),
    "black and white": (saved(plain("1", 1)), [255, 255, 255]),
    "16-bit": (saved(Image.fromarray(np.full((8, 8), 0x4040, np.uint16))), [64, 64, 64]),
    "palette": (saved(palette()), [10, 20, 30]),
    "transparent palette": (saved(palette(), transparency=1), [255, 255, 255]),
    "transparent colour": (saved(plain("RGB", (1, 2, 3)), transparency=(1, 2, 3)), [255, 255, 255]),
    "grey with alpha": (saved(plain("LA", (0, 51))), [204, 204, 204]),
    "WebP with alpha": (saved(plain("RGBA", (255, 0, 0, 51)), "WEBP", lossless=True), [255, 204, 204]),
    "CMYK": (saved(plain("CMYK", (255, 0, 0, 0)), "JPEG", quality=100), [0, 255, 255]),
    "profile": (saved(plain("RGB", (255, 0, 0)), icc_profile=red_and_green_swapped()), [0, 255, 0]),
    "profile and alpha": (saved(plain("RGBA", (255, 0, 0, 51)), icc_profile=red_and_green_swapped()), [204, 255, 204]),
    "damaged profile": (saved(plain("RGB", (9, 8, 7)), icc_profile=b"nonsense"), [9, 8, 7]),
}


@pytest.fixture(params=["file", "PIL image", "base64"])
def read(request, tmp_path):
    def read(data):
        if request.param == "base64":
            return pictures.decode(base64.b64encode(data).decode())
        if request.param == "PIL image":
            return pictures.as_array(Image.open(io.BytesIO(data)))
        (tmp_path / "photo").write_bytes(data)
        return pictures.as_array(pictures.open_photo(tmp_path / "photo"))  # nothing is applied twice

    return read


@pytest.mark.parametrize("name", PHOTOS)
def test_a_photo_has_the_colour_that_it_shows(read, name):
    data, colour = PHOTOS[name]
    assert read(data).reshape(3, 64).T.tolist() == [colour] * 64


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_upright(read, kind):
    picture = Image.fromarray(NOISE.transpose(1, 2, 0))
    stored = np.asarray(Image.open(io.BytesIO(saved(picture, kind)))).transpose(2, 0, 1)
    assert np.array_equal(read(saved(picture, kind, exif=turned(6))), np.rot90(stored, -1, axes=(1, 2)))
    assert np.array_equal(read(saved(picture, kind, exif=turned(2))), stored[:, :, ::-1])


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_truncated_photo_is_refused(read, kind):
    with pytest.raises(InvalidRequestError, match="truncated"):
        read(saved(Image.fromarray(NOISE.transpose(1, 2, 0)), kind)[:-200])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_file_is_measured_and_found_truncated_without_decoding(kind, monkeypatch):
    data = saved(Image.fromarray(NOISE.transpose(1, 2, 0)), kind, exif=turned(6))
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    assert pictures.count_pixels(data) == pictures.count_pixels(data + bytes(9)) == 24 * 40
    for length in range(0, len(data) - 12, 37):
        with pytest.raises(InvalidRequestError, match="isn't a whole"):
            pictures.count_pixels(data[:length])


def test_a_file_that_is_no_photo_is_named(tmp_path):
    (tmp_path / "text.png").write_text("hello")
    huge = bytearray(saved(plain("L", 0), "BMP"))
    huge[18:26] = struct.pack("<ii", 50_000, 50_000)
    (tmp_path / "huge.bmp").write_bytes(huge)
    for name, error, message in [
        ("absent.png", InvalidRequestError, "absent.png: No such file"),
        ("text.png", InvalidRequestError, "text.png isn't an image"),
        ("huge.bmp", TooLargeError, "huge.bmp has too many pixels"),
    ]:
        with pytest.raises(error, match=message):
            pictures.open_photo(tmp_path / name)
