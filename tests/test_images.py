import io

import numpy as np
import PIL.Image
import pytest

from kvchat.core.errors import InputError
from kvchat.core.images import Image

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def halves():
    picture = PIL.Image.new("RGB", (64, 32), RED)
    picture.paste(BLUE, (32, 0, 64, 32))
    return picture


def saved(picture, kind, **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def colour_at(source, point=(4, 4)):
    return pytest.approx(Image.open(source).pixels().getpixel(point), abs=6)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
def test_a_format_is_known_by_its_content_whatever_the_files_name(kind, tmp_path):
    (file := tmp_path / "new pic.png").write_bytes(saved(halves(), kind))
    assert (colour_at(file), colour_at(file, (60, 4))) == (RED, BLUE)
    assert Image.open(file).png.startswith(b"\x89PNG")


def test_the_same_pixels_are_the_same_image_and_one_other_pixel_is_not():
    (changed := halves()).putpixel((0, 0), (254, 0, 0))
    image = Image.open(saved(halves(), "PNG"), name="a")
    assert image == Image.open(saved(halves(), "BMP"), name="b") == Image.open(image.png)
    assert image != Image.open(changed)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_rotation_is_applied_once(kind):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    image = Image.open(saved(halves(), kind, exif=exif))
    assert image.pixels().size == (image.width, image.height) == (32, 64)
    assert (colour_at(image), colour_at(image, (4, 60))) == (RED, BLUE)


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        ("RGBA", "PNG", {}),
        ("LA", "PNG", {}),
        ("P", "GIF", {"transparency": 0}),
        ("RGB", "PNG", {"transparency": (0, 0, 0)}),
    ],
)
def test_what_is_transparent_lies_on_white(mode, kind, options):
    assert colour_at(saved(PIL.Image.new(mode, (8, 8)), kind, **options)) == WHITE


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk_keeps_its_colours(kind):
    assert colour_at(saved(halves().convert("CMYK"), kind)) == RED


@pytest.mark.parametrize(
    ("kind", "dtype", "level"),
    [
        ("PNG", "<u2", 32896),
        ("TIFF", "<u2", 32896),
        ("TIFF", ">u2", 32896),
        ("TIFF", "<f4", 0.5),
        ("TIFF", "<f4", 128),
        ("TIFF", "<i4", 2**30),
    ],
)
def test_deep_grey_is_scaled_and_not_clipped(kind, dtype, level):
    grey = PIL.Image.fromarray(np.full((8, 8), level, dtype))
    assert colour_at(saved(grey, kind)) == (128, 128, 128)


def test_the_callers_picture_is_left_as_it_was():
    (picture := halves()).info["note"] = "kept"
    assert Image.open(picture, size=(8, 4)).width == 8
    assert (picture.size, picture.info) == ((64, 32), {"note": "kept"})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is not an image"),
        (b"<svg/>", "is not an image"),
        (saved(PIL.Image.effect_mandelbrot((99, 99), (-2, -2, 2, 2), 99), "JPEG")[:600], "Can't"),
        (saved(PIL.Image.new("1", (12_000, 12_000)), "PNG"), "more than the limit"),
        (None, "Can't read"),
    ],
    ids=["empty", "svg", "truncated", "huge", "missing"],
)
def test_a_bad_file_is_refused_by_name(content, cause, tmp_path):
    if content is not None:
        (tmp_path / "photo.jpg").write_bytes(content)
    with pytest.raises(InputError, match=cause) as refusal:
        Image.open(tmp_path / "photo.jpg")
    assert "photo.jpg" in str(refusal.value)


@pytest.mark.parametrize("source", [PIL.Image.new("RGB", (0, 5)), 7], ids=["no pixels", "number"])
def test_what_is_no_picture_is_refused(source):
    with pytest.raises(InputError):
        Image.open(source)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
def test_damage_anywhere_gives_an_image_or_a_clear_error(kind):
    whole, random, refused = saved(halves(), kind), np.random.default_rng(0), 0
    for _ in range(40):
        damaged = bytearray(whole[: random.integers(len(whole) // 2, len(whole) * 2)])
        damaged[random.integers(min(len(damaged), 150))] ^= 1 << random.integers(8)
        try:
            assert Image.open(bytes(damaged)).width
        except InputError:
            refused += 1
    assert refused
