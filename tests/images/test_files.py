"""Image files as people have them, broken ones, and the base64 that carries them."""

import json
import random
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.images.pictures import data_url, disc, noise, png_claiming, saved, turned_by
from xpu_llm.frontend.images.files import Attachments, read_data_url
from xpu_llm.frontend.images.pixels import BadImageError, cut, measure
from xpu_llm.spec.images.processing import Layout


def decoded(file, size=None):
    size = size or measure(file)
    ((pixels, _),) = cut(file, Layout((size,), size), Image.Resampling.BICUBIC)
    return np.frombuffer(pixels, np.uint8).reshape(size[1], size[0], 3)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_turns_an_image(format, orientation):
    file = saved(noise(30, 20), format, exif=turned_by(orientation))
    assert np.array_equal(decoded(file), ImageOps.exif_transpose(Image.open(BytesIO(file))))


def test_damaged_exif_is_ignored():
    assert measure(saved(noise(30, 20), "JPEG", exif=b"Exif\0\0MM\0*\xff\xff\xff\xff")) == (30, 20)


@pytest.mark.parametrize(
    ("mode", "colour", "format", "options", "expected"),
    [
        ("RGBA", (0, 0, 255, 0), "PNG", {}, (255, 255, 255)),
        ("RGBA", (0, 0, 255, 128), "WEBP", {"lossless": True}, (127, 127, 255)),
        ("LA", (0, 51), "PNG", {}, (204, 204, 204)),
        ("RGB", (1, 2, 3), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("P", (200, 10, 10), "PNG", {}, (200, 10, 10)),
        ("P", (200, 10, 10), "PNG", {"transparency": 0}, (255, 255, 255)),
        ("P", (200, 10, 10), "GIF", {"save_all": True, "append_images": [noise(8, 8)]}, (200, 10, 10)),
        ("L", 90, "JPEG", {}, (90, 90, 90)),
        ("1", 1, "PNG", {}, (255, 255, 255)),
        ("I;16", 100 * 257, "PNG", {}, (100, 100, 100)),
        ("CMYK", (0, 255, 255, 0), "JPEG", {"quality": 100}, (255, 0, 0)),
        ("RGB", (9, 9, 9), "MPO", {"save_all": True, "append_images": [noise(8, 8)]}, (9, 9, 9)),
    ],
)
def test_every_kind_of_colour(mode, colour, format, options, expected):
    assert (decoded(saved(Image.new(mode, (8, 8), colour), format, **options)) == expected).all()


def test_a_callers_own_image_is_left_as_it_is():
    image = Image.open(BytesIO(saved(disc("red", (4400, 4000)), "JPEG")))
    assert decoded(image, (110, 100))[50, 55, 1] < 9
    assert image.size == (4400, 4000)


@pytest.mark.parametrize("format", ["JPEG", pytest.param("PNG", marks=pytest.mark.slow)])
def test_a_large_image_is_close_to_transformers_own_resizing(format):
    image = noise(50, 37).resize((5001, 3703))
    file = saved(image, format, exif=turned_by(6), compress_level=1)
    expected = ImageOps.exif_transpose(Image.open(BytesIO(file))).resize((840, 1148))
    assert measure(file) == (3703, 5001)
    assert np.abs(decoded(file, expected.size) - np.asarray(expected, int)).mean() < 1


def webp_claiming(**options):
    file = bytearray(saved(noise(8, 8), "WEBP", **options))
    start, count = {b"VP8 ": (26, 4), b"VP8L": (21, 3), b"VP8X": (24, 5)}[bytes(file[12:16])]
    file[start : start + count] = b"\xff" * count
    file[24] |= 0x0F
    return bytes(file)


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (b"", "not a JPEG"),
        (b"%PDF-1.7", "not a JPEG"),
        (saved(noise(8, 8), "TIFF"), "not a JPEG"),
        (png_claiming(50_000, 50_000), "more than 120,000,000 pixels"),
        (png_claiming(8000, 8000), "8000 by 8000 pixels"),
        (png_claiming(1, 1_000_000), "edges of up to"),
        (webp_claiming(), "a WEBP file may have"),
        (webp_claiming(lossless=True), "a WEBP file may have"),
        (webp_claiming(exif=turned_by(3)), "a WEBP file may have"),
    ],
    ids=range(9),
)
def test_a_bomb_or_another_format_is_refused_by_its_header(file, words):
    with pytest.raises(BadImageError, match=words):
        measure(file)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF"])
def test_damage_gives_an_image_or_a_named_fault(format):
    file, chance = saved(noise(40, 30), format), random.Random(0)
    with pytest.raises(BadImageError, match="damaged"):
        decoded(file[: len(file) // 2])
    faults = 0
    for _ in range(100):
        changed = bytearray(file)
        changed[chance.randrange(200)] ^= 1 << chance.randrange(8)
        try:
            assert decoded(changed, (16, 16)).size
        except BadImageError:
            faults += 1
    assert faults


def arrived(values, attachments, piece_bytes):
    """As PHP writes JSON, with its slashes escaped."""
    whole, body, seen = json.dumps(values).replace("/", "\\/").encode(), bytearray(), 0
    for start in range(0, len(whole), piece_bytes):
        body += whole[start : start + piece_bytes]
        attachments.take_from(body, seen)
        seen = len(body)
    attachments.finish()
    return json.loads(body)


@pytest.mark.parametrize("piece_bytes", [7, 1000, 1 << 20])
def test_files_are_taken_out_of_a_body_however_it_is_cut(piece_bytes):
    files = [random.Random(size).randbytes(size) for size in (3000, 3001, 302, 20)]
    urls = list(map(data_url, files))
    urls[1] = urls[1][:500] + "\r\n" + urls[1][500:]
    attachments = Attachments(lambda size: True)
    *taken, small = arrived([{"url": url, "text": "Keep/me"} for url in urls], attachments, piece_bytes)
    assert [attachments.file(attachments.place_in(one["url"])) for one in taken] == files[:3]
    assert read_data_url(small["url"]) == files[3]
    assert {one["text"] for one in taken} == {"Keep/me"}


def test_a_file_without_room_is_lost_and_leaves_room_for_the_next():
    attachments = Attachments(lambda size: size <= 2000)
    values = arrived([{"url": data_url(bytes(size))} for size in (900, 5000, 1000)], attachments, 100)
    files = [attachments.file(attachments.place_in(one["url"])) for one in values]
    assert files == [bytes(900), None, bytes(1000)]
