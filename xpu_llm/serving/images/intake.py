"""One request's images in the server: their files are gathered and measured, and then wait to be decoded."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from xpu_llm.base.sizes import format_bytes
from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.generation import Generation, check_open, queue_full
from xpu_llm.frontend.images.files import Attachments, is_data_url, read_data_url
from xpu_llm.frontend.images.pictures import Given, Picture, naming_image
from xpu_llm.frontend.images.urls import Fetcher
from xpu_llm.memory.images import FILES_BYTES, SMALL_FILES_BYTES, tiles_bytes
from xpu_llm.serving.http.turns import Lease, Turns
from xpu_llm.serving.images.decoder import Decoder
from xpu_llm.supervisor.supervisor import Supervisor

_FETCHES_AT_ONCE = 16  # each takes one of the spare descriptors
_FETCHING_SECONDS = 60  # for all of a request's URLs
_WAITING_BYTES_PER_TOKEN = 10  # as in the queue
_RETRY_SECONDS = 0.02


class NotGatheredError(Exception):
    """Ends the first preparation of a request that has images. It is repeated once they are measured."""


class TileRoom:
    """One model's."""

    def __init__(self, engine: Supervisor) -> None:
        self.engine, self.turns = engine, Turns(tiles_bytes(engine.requests.limits))
        self.waiting = 0  # requests


class Intake:
    """What all requests share."""

    def __init__(self, fetcher: Fetcher) -> None:
        self.fetcher, self.decoder = fetcher, Decoder()
        # Large uploads wait for their room, and cannot take all that the others need.
        self.files = Turns(FILES_BYTES, overdraft=SMALL_FILES_BYTES)
        self.fetches = asyncio.Semaphore(_FETCHES_AT_ONCE)

    @contextmanager
    def album(self) -> Iterator["Album"]:
        with ExitStack() as decoding:
            album = Album(self, decoding)
            try:
                yield album
            finally:
                album.drop_files()
                if album.tiles_room:
                    album.tiles_room.release()


class Album:
    def __init__(self, intake: Intake, decoding: ExitStack) -> None:
        self.files_room = Lease(intake.files)
        self.tiles_room: Lease | None = None
        self.attachments = self._no_attachments()
        self._intake, self._decoding = intake, decoding
        self._files: list[bytearray | str] = []  # or the URL of one
        self._pictures: list[Picture] = []

    def pictures(self, images: Sequence[Given]) -> Sequence[Picture]:
        """On the thread that prepares the request."""
        if not self._pictures:
            self._files = [self._file(number, str(url)) for number, url in enumerate(images)]
            raise NotGatheredError
        return self._pictures

    def hold(self, other_bytes: int) -> None:
        """From now on the room is for the files that are used, and for so much else."""
        self.attachments = self._no_attachments()
        self._resize(other_bytes + sum(len(file) for file in self._files if not isinstance(file, str)))

    async def gather(self) -> None:
        try:
            async with asyncio.timeout(_FETCHING_SECONDS):
                files = [await self._fetched(number, file) for number, file in enumerate(self._files)]
        except TimeoutError:
            raise ApiError(f"The images did not arrive within {_FETCHING_SECONDS} seconds.") from None
        self._files = [*files]
        self._decoding.enter_context(self._intake.decoder.in_use())
        for number, file in enumerate(files):
            with naming_image(number):
                self._pictures.append(Picture(number, file, await self._intake.decoder.measure(file)))

    async def decode(self, generation: Generation, room: TileRoom) -> None:
        """Once there is room for its tiles. Until then it has a place in the queue."""
        intake, tiles = self._intake, generation.tiles
        assert tiles is not None
        if room.waiting >= room.engine.requests.free_places:
            raise queue_full(room.engine)
        self.hold(_WAITING_BYTES_PER_TOKEN * len(generation.choices[0].request.prompt))
        room.waiting, self.tiles_room = room.waiting + 1, Lease(room.turns)
        try:
            await self.tiles_room.wait_for(tiles.copies * tiles.bytes)
            # The tiles of requests that were given up may still be on their way to the engine.
            while room.engine.has_unsent and room.engine.refusal is None:
                await asyncio.sleep(_RETRY_SECONDS)
            check_open(room.engine)
            decoded = []
            for placed in tiles.pictures:
                with naming_image(placed.picture.number):
                    decoded += placed.tiles(await intake.decoder.cut(placed))
        finally:
            room.waiting -= 1
        tiles.fill(decoded, self.tiles_room.release)

    def drop_files(self) -> None:
        self.attachments, self._files, self._pictures = self._no_attachments(), [], []
        self.files_room.release()
        self._decoding.close()

    def _no_attachments(self) -> Attachments:
        room = self.files_room
        return Attachments(lambda size: size <= FILES_BYTES and room.resize(max(size, room.size)))

    def _file(self, number: int, url: str) -> bytearray | str:
        with naming_image(number):
            if not is_data_url(url):
                self._intake.fetcher.checked(url)
                return url
            if (place := self.attachments.place_in(url)) is None:
                return read_data_url(url)
        if (file := self.attachments.file(place)) is None:
            raise _no_room(self.attachments.wanted_bytes)
        return file

    async def _fetched(self, number: int, file: bytearray | str) -> bytearray:
        def make_room(size: int) -> None:
            if (size := self.files_room.size + size) > FILES_BYTES:
                raise _no_room(size)
            self._resize(size)

        if not isinstance(file, str):
            return file
        async with self._intake.fetches:
            with naming_image(number):
                return await self._intake.fetcher.fetch(file, make_room)

    def _resize(self, size: int) -> None:
        if not self.files_room.resize(size):
            raise _no_room(size)


def _no_room(size: int) -> ApiError:
    if size > FILES_BYTES:
        message = f"The request's images and files have more than {format_bytes(FILES_BYTES)}, the limit."
        return ApiError(message, status=413, code="request_too_large")
    message = "Other requests' images fill the memory that there is for them. Try again later."
    return ApiError(message, status=429, code="queue_full")
