"""Takes the images out of a chat's messages, and leaves a number or a note in the place of each."""

import re
from collections.abc import Iterator
from functools import partial

from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.images.pictures import Given
from xpu_llm.frontend.protocol.conversation import Conversation
from xpu_llm.frontend.protocol.media import HELD, LEFT_OUT, MARKED, Media, has_marks, numbered


def with_numbers(conversation: Conversation, media: Media) -> tuple[Conversation, list[Given]]:
    images: list[Given] = []

    def replacement(mark: re.Match[str], at: int, is_result: bool, held: Iterator[Given]) -> str:
        if media.sees_images and mark["url"]:
            images.append(next(held, HELD) if mark["url"] == HELD else mark["url"])
            return numbered(len(images) - 1)  # nothing stands between an image and the text beside it
        if is_result:
            return f"{mark['before']}{LEFT_OUT}{mark['after']}"
        kinds = '{"type": "text", "text": "..."}'
        kinds += ' or {"type": "image_url", "image_url": {"url": "..."}}' if media.sees_images else ""
        param = f"messages.{at}.content"
        raise ApiError(f"{param}: {media.refusal}: each part must be {kinds}.", param=param)

    messages = list(conversation.messages)
    for at, message in enumerate(messages):
        if has_marks(message.content):
            replace = partial(replacement, at=at, is_result=message.is_result, held=iter(message.held_images))
            messages[at] = message.model_copy(update={"content": MARKED.sub(replace, message.content)})
    return conversation.model_copy(update={"messages": messages}), images
