"""The text of the blocks that are more than plain text: documents, search results, and the vendor's own."""

from typing import Any

from xpu_llm.frontend.chat.history import joined
from xpu_llm.frontend.protocol.media import LEFT_OUT
from xpu_llm.serving.transcript import as_text, readable

_MEDIA = ("image", "container_upload")
_WITHOUT_TEXT = ("redacted_thinking", "fallback")


def text_of(block: dict[str, Any]) -> str | None:
    """None for an image or a file."""
    kind, source = block.get("type"), block.get("source")
    if isinstance(block.get("text"), str):
        return str(block["text"])
    if kind == "document":
        source = source if isinstance(source, dict) else {}
        if source.get("type") not in ("text", "content"):
            return None
        body = _texts(source.get("data", source.get("content")))
        return joined(_labelled(block, "title", "context"), body, between="\n")
    if kind == "search_result":
        return joined(_labelled(block, "title", "source"), _texts(block.get("content")), between="\n")
    if kind == "tool_reference":  # which a search for tools has found
        return f"The tool {block.get('tool_name')} is available."
    if kind in _MEDIA or (kind and "image" in str(kind)):
        return None
    return "" if kind in _WITHOUT_TEXT or not (rest := readable(block)) else f"[{kind}] {as_text(rest)}"


def text_or_note(block: Any) -> str:
    text = text_of(block) if isinstance(block, dict) else as_text(block)
    return LEFT_OUT if text is None else text


def _texts(content: Any) -> str:
    return "\n".join(map(text_or_note, content if isinstance(content, list) else filter(None, [content])))


def _labelled(block: dict[str, Any], *keys: str) -> str:
    return "\n".join(f"{key.capitalize()}: {as_text(block[key])}" for key in keys if block.get(key))
