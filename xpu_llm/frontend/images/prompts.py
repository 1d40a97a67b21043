"""Writes a chat's images into its prompt, as the family's processor in transformers does."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from xpu_llm.base.run import ImageLimits
from xpu_llm.frontend.control_tokens import ChatText
from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.images.pictures import GATHER, Given, Picture, PlacedPicture, gather_here
from xpu_llm.frontend.images.urls import Fetcher
from xpu_llm.frontend.protocol.media import NUMBERED
from xpu_llm.frontend.tokenizer import Prompt, Tokenizer
from xpu_llm.spec.images.processing import ImageProcessing, Layout


@dataclass(frozen=True)
class PicturedPrompt(Prompt):
    pictures: Sequence[PlacedPicture] = ()


def missing_token(processing: ImageProcessing, tokenizer: Tokenizer) -> str | None:
    """One that the family's images need."""
    needed = filter(None, (processing.slot, processing.break_token))
    return next((text for text in needed if tokenizer.added_token(text) is None), None)


class ImagePrompts:
    def __init__(
        self,
        processing: ImageProcessing,
        limits: ImageLimits,
        tokenizer: Tokenizer,
        vocab_size: int,
        fetcher: Fetcher,
    ) -> None:
        self.fetcher = fetcher
        self._processing, self._limits = processing, limits
        ids = tokenizer.backend.token_to_id
        self._slot = ids(processing.slot)
        breaking = ids(processing.break_token) if processing.break_token else None
        self._breaks = [] if breaking is None else [breaking]
        # The tower's rows take the place of its embedding, so where a vocabulary lacks it, any token serves.
        token = ids(processing.image_token)
        self._image_token: int = token if token is not None and token < vocab_size else 0

    def gather(self, images: Sequence[Given]) -> Sequence[Picture]:
        if len(images) > (most := self._limits.per_prompt):
            raise ApiError(
                f"The request has {len(images)} images, and at most {most} may be in one prompt. "
                "Leave some out, or raise --limit-mm-per-prompt.",
                param="messages",
                code="too_many_images",
            )
        return gather(images) if (gather := GATHER.get()) else gather_here(images, self.fetcher)

    def written(self, text: ChatText, pictures: Sequence[Picture]) -> tuple[ChatText, list[Picture]]:
        """With the family's text for each image's number, and the images in their order there."""

        def write(text: str) -> str:
            return NUMBERED.sub(
                lambda mark: self._processing.text(self._layout(pictures[int(mark[1])])), text
            )

        shown = [pictures[int(number)] for number in NUMBERED.findall(text.masked)]
        return ChatText(write(text.text), write(text.masked)), shown

    def expanded(
        self, token_ids: Sequence[int], pictures: Sequence[Picture]
    ) -> tuple["array[int]", list[PlacedPicture]]:
        """The tokens of that text, with each tile's in its slot."""
        processing, layouts = self._processing, list(map(self._layout, pictures))
        slots = [at for at, token in enumerate(token_ids) if token == self._slot]
        if len(slots) != sum(layout.tiles for layout in layouts):
            raise ApiError(f"The prompt has a {processing.slot} without an image.", param="messages")
        tokens, placed, copied, free = array("i"), [], 0, iter(slots)
        for picture, layout in zip(pictures, layouts, strict=True):
            columns, rows = processing.token_grid(layout.tile)
            row, spans = [self._image_token] * columns, []
            for _ in range(layout.tiles):
                slot = next(free)
                tokens.extend(token_ids[copied : slot + (processing.slot != processing.image_token)])
                start, copied = len(tokens), slot + 1
                tokens.extend((row + self._breaks) * (rows - 1) + row)
                spans.append(range(start, len(tokens)))
            placed.append(PlacedPicture(picture, layout, processing.resample, spans))
        tokens.extend(token_ids[copied:])
        return tokens, placed

    def _layout(self, picture: Picture) -> Layout:
        return self._processing.layout(picture.size, self._limits.most_pixels)
