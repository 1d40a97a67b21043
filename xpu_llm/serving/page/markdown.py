"""A reply's Markdown as safe HTML, piece by piece, so that a stream is not rendered again from its start."""

import re
from functools import cache
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from xpu_llm.frontend.protocol.body import ModelRequest
from xpu_llm.serving.renderer import Json

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

# A character can become two tokens of 500 bytes, and all must fit in what preparing a request may take.
_MOST_CHARACTERS = 16_000
_MOST_CELLS = 5_000  # short rows are filled up, so a small text can make a huge table
_TAGS = {
    *("p", "br", "hr", "blockquote", "pre", "code", "em", "strong", "s", "a", "ul", "ol", "li"),
    *("h1", "h2", "h3", "h4", "h5", "h6", "table", "thead", "tbody", "tr", "th", "td"),
}


class MarkdownRequest(ModelRequest):
    text: Annotated[str, Field(max_length=_MOST_CHARACTERS)]
    is_full: bool = False  # more is waiting, so some of this must be settled


def rendered(request: MarkdownRequest) -> Json:
    """No later text can change `settled`. `tail` shows `rest`, with which the next request begins."""
    text = re.sub(r"\r\n?", "\n", request.text)
    lines = text.split("\n")
    parser = _parser(has_tables=len(lines) * max(line.count("|") for line in lines) <= _MOST_CELLS)
    tokens = parser.parse(text)
    starts = [(at, token.map[0]) for at, token in enumerate(tokens) if token.level == 0 and token.map]
    if request.is_full and len(starts) < 2:
        is_code = bool(tokens) and tokens[0].type == "fence" and not text.rstrip().endswith(tokens[0].markup)
        at, rest = len(tokens), f"{tokens[0].markup[:100]}\n" if is_code else ""
    else:
        # The last block may yet join the one before it, as "2" becomes a list's next item.
        at, line = starts[-1] if request.is_full else starts[-2] if len(starts) > 2 else (0, 0)
        rest = "\n".join(lines[line:])
    settled, tail = (parser.renderer.render(part, parser.options, {}) for part in (tokens[:at], tokens[at:]))
    return {"settled": _cleaned(settled), "tail": _cleaned(tail), "rest": rest}


@cache
def _parser(has_tables: bool) -> "MarkdownIt":
    from markdown_it import MarkdownIt  # only if someone opens the page

    parser = MarkdownIt("commonmark", {"html": False, "breaks": True})
    # An image becomes a link. A reference could change what is settled, and repeat a long address.
    return parser.enable(["strikethrough", *["table"] * has_tables]).disable(["image", "reference"])


def _cleaned(html: str) -> str:
    import nh3

    return nh3.clean(
        html,
        tags=_TAGS,
        attributes={"*": set(), "a": {"href"}, "ol": {"start"}, "code": {"class"}},
        attribute_filter=_kept,
        set_tag_attribute_values={"a": {"target": "_blank"}},
        link_rel="noopener noreferrer",
    )


def _kept(tag: str, attribute: str, value: str) -> str | None:
    is_unsafe = attribute == "href" and not value.lower().startswith(("http://", "https://", "mailto:"))
    return None if is_unsafe else value
