import re

import pytest

from xpu_llm.serving.page.markdown import MarkdownRequest, rendered

TEXT = (
    "# Title\n\nA *word*\n#tag\n\n1. a\n\n2. b\n   - c\n\nLine\n| a | b |\n|---|---|\n| 1 | 2 |\n\n"
    "```py\nx = 1\n\ny = 2\n```\n\n> quote\n\nHeading\n---\n\n    code\n\n    more\n\nend"
)


def whole(text):
    result = rendered(MarkdownRequest(text=text))
    return result["settled"] + result["tail"]


@pytest.mark.parametrize("step", [1, 7, 50])
def test_pieces_give_the_same_as_the_whole(step):
    html = rest = ""
    for start in range(0, len(TEXT), step):
        result = rendered(MarkdownRequest(text=rest + TEXT[start : start + step]))
        html, rest = html + result["settled"], result["rest"]
    assert html + result["tail"] == whole(TEXT)
    assert len(rest) < 30


def test_code_that_fills_a_request_goes_on_as_code():
    result = rendered(MarkdownRequest(text="````py\n" + "x\n" * 7000, is_full=True))
    assert (result["settled"].count("x"), result["rest"]) == (7000, "````\n")


@pytest.mark.parametrize(
    "text",
    [
        "<script>a()</script><img src=x onerror=a()>",
        "[a](javascript:a()) [b](data:image/png;base64,AA) [c](/health) [d](//other.example) <file:///a>",
        '```"><img src=x>\n<b>\n```',
    ],
)
def test_hostile_text_stays_text(text):
    tags = re.findall(r"<(\w+)((?: \w+=\"[^\"]*\")*)>", whole(text))
    assert {name for name, _ in tags} <= {"p", "a", "pre", "code"}
    assert not any("href" in attributes for _, attributes in tags)


def test_an_image_is_only_a_link():
    html = whole("![a](https://other.example/a.png)")
    assert "<img" not in html
    assert 'rel="noopener noreferrer"' in html
