"""The text of the blocks that are more than plain text: documents, search results, and the vendor's own."""

from typing import Any

from xpu_llm.frontend.chat.history import joined
from xpu_llm.frontend.protocol.media import LEFT_OUT, Media, image_url_in, marked
from xpu_llm.serving.transcript import as_text, readable

_MEDIA = ("image", "container_upload")
_WITHOUT_TEXT = ("redacted_thinking", "fallback")


def text_of(block: dict[str, Any], media: Media) -> str | None:
    """An image's is its mark. None for what the model cannot read."""
    kind, source = block.get("type"), block.get("source")
    if isinstance(block.get("text"), str):
        return str(block["text"])
    if kind == "image" and media.sees_images and (url := image_url_in(block)):
        return marked(url)
    if kind == "document":
        source = source if isinstance(source, dict) else {}
        if source.get("type") not in ("text", "content"):
            return None
        body = _texts(source.get("data", source.get("content")), media)
        return joined(_labelled(block, "title", "context"), body, between="\n")
    if kind == "search_result":
        return joined(_labelled(block, "title", "source"), _texts(block.get("content"), media), between="\n")
    if kind == "tool_reference":  # which a search for tools has found
        return f"The tool {block.get('tool_name')} is available."
    if kind in _MEDIA or (kind and "image" in str(kind)):
        return None
    return "" if kind in _WITHOUT_TEXT or not (rest := readable(block)) else f"[{kind}] {as_text(rest)}"


def text_or_note(block: Any, media: Media) -> str:
    text = text_of(block, media) if isinstance(block, dict) else as_text(block)
    return LEFT_OUT if text is None else text


def _texts(content: Any, media: Media) -> str:
    blocks = content if isinstance(content, list) else filter(None, [content])
    return "\n".join(text_or_note(block, media) for block in blocks)


def _labelled(block: dict[str, Any], *keys: str) -> str:
    return "\n".join(f"{key.capitalize()}: {as_text(block[key])}" for key in keys if block.get(key))
