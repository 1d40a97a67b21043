import json
import math
import random

import pytest

from tests.images.pictures import in_base64
from tests.images.test_files import arrived
from xpu_llm.frontend.images.files import Attachments
from xpu_llm.serving.ollama.durations import idle_seconds
from xpu_llm.serving.renderer import json_line


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        *[(0, 0), ("0", 0), ("-0s", 0), (1.5, 1.5), ("300", 300), ("1h30m", 5400), ("+.5m250ms", 30.25)],
        *[(never, math.inf) for never in (-1, "-1", "-1s", "-1h5m", 10**400, "9999999999h")],
    ],
)
def test_keep_alive_is_seconds_or_a_duration(given, seconds):
    assert idle_seconds(given) == seconds


@pytest.mark.parametrize("given", ["", "5 m", "1d", "m", "1m30", "1m-1s", "inf", True, [1], "1" * 30])
def test_other_values_of_keep_alive_are_refused(given):
    with pytest.raises(ValueError, match="duration"):
        idle_seconds(given)


def test_no_text_ends_a_line():
    chunk = {"response": "a\n\r\x0b\x0c\x1c\x85\u2028\u2029b"}
    assert list(map(json.loads, json_line(chunk).decode().splitlines())) == [chunk]


@pytest.mark.parametrize("piece_bytes", [7, 1000, 1 << 20])
def test_every_image_of_a_list_is_taken_out_of_a_large_body(piece_bytes):
    files = [random.Random(size).randbytes(size) for size in (3000, 3001, 302, 5002)]
    images, texts, attachments = (
        list(map(in_base64, files)),
        ["ACGT" * 100] * 2,
        Attachments(lambda size: True),
    )
    body = arrived([{"images": images[:3], "input": texts}, {"images": images[3:]}], attachments, piece_bytes)
    assert [attachments.file(attachments.place_in(one)) for part in body for one in part["images"]] == files
    assert body[0]["input"] == texts
