"""Checks a request for embeddings or scores against the model, and makes its batch."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from itertools import chain, cycle

from xpu_llm.checkpoint.float_tensors import Floats
from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.pooling.batch import Batch
from xpu_llm.frontend.pooling.head import Head, normalized
from xpu_llm.frontend.pooling.inputs import Input, InputWriter, Room
from xpu_llm.frontend.pooling.protocol import EmbeddingRequest, PairsRequest, PoolingRequest
from xpu_llm.frontend.served_model import ServedModel
from xpu_llm.ipc.messages import EngineRequest
from xpu_llm.memory.pooling import input_bytes
from xpu_llm.spec.pooling import PoolingSpec

_FOREIGN_TOKENS = (
    "They may be another model's: LangChain's OpenAIEmbeddings sends text only with "
    "check_embedding_ctx_length=False."
)


@dataclass(frozen=True)
class PoolingModel:
    served: ServedModel
    spec: PoolingSpec
    writer: InputWriter
    head: Head
    batches_bytes: int  # what the plan has for the batches of a server

    def embedding(self, request: EmbeddingRequest) -> Batch:
        width, allowed = request.dimensions or self.head.width, self.spec.dimensions
        if width > self.head.width or (allowed and width not in (*allowed, self.head.width)):
            widths = ", ".join(map(str, allowed)) or f"at most {self.head.width}"
            raise ApiError(f"dimensions is {width}, and this model has {widths}.", param="dimensions")
        try:
            self.served.check_tokens(chain(*(one for one in request.input if isinstance(one, list))), "input")
        except ApiError as error:
            raise ApiError(f"{error} {_FOREIGN_TOKENS}", param="input") from None
        inputs = self.writer.singles(request.input, self._room(request, "input"), request.add_special_tokens)
        return self._batch(request, inputs, len(request.input), width)

    def scoring(self, request: PairsRequest, queries: Sequence[str]) -> Batch:
        """`queries` has one, or one for each document. `scores` reads the batch's results."""
        documents, room = request.documents, self._room(request, "documents")
        if request.instruction and not (self.writer.frame and self.spec.is_cross_encoder):
            raise ApiError("This model has no prompt in which to put an instruction.", param="instruction")
        if self.spec.is_cross_encoder:
            pairs = self.writer.pairs(zip(cycle(queries), documents), room, request.instruction)
            return self._batch(request, pairs, len(documents), 1)
        texts = self.writer.singles([*documents, *queries], room, add_special=True)
        return self._batch(request, texts, len(documents) + len(queries), self.head.width)

    def scores(self, results: Floats, count: int) -> list[float]:
        """For an embedding model, the cosine of each document and its query."""
        if self.spec.is_cross_encoder:
            return [float(score) for score in results[:, 0]]
        pairs = zip(results[:count], cycle(results[count:]))
        return [float((normalized(document) * normalized(query)).sum()) for document, query in pairs]

    def held_bytes(
        self, given: Sequence[str | list[int]], queries: Sequence[str] = (), instruction: str | None = None
    ) -> int:
        """At most, by the batch of these inputs or documents, until its reply is sent."""
        added, lengths = self.writer.added_tokens(instruction), list(map(_most_tokens, given))
        of_queries = list(map(_most_tokens, queries))
        if self.spec.is_cross_encoder:
            lengths = [sum(pair) for pair in zip(lengths, cycle(of_queries))]
        else:
            lengths += of_queries
        context = self.served.context
        inputs = sum(input_bytes(min(length + added, context), self.head.width) for length in lengths)
        return inputs + sum(map(_bytes_of, chain(given, queries)))

    def _room(self, request: PoolingRequest, param: str) -> Room:
        return Room.of(request.truncate_prompt_tokens, self.served.context, param)

    def _batch(self, request: PoolingRequest, inputs: Iterator[Input], count: int, width: int) -> Batch:
        salt = request.cache_salt
        blank = EngineRequest(
            (),
            max_tokens=0,
            pooling=self.spec.mode,
            cache_salt=sha256(salt.encode(errors="surrogatepass")).digest() if salt else b"",
        )
        finish = partial(self.head.finish, dimensions=width, use_activation=request.use_activation)
        return Batch(self.served.engine, blank, inputs, (count, width), finish)


def what_it_does(
    spec: PoolingSpec | None, to_generate: str, to_embed: str, to_score: str, to_pool: str
) -> str:
    """For one who has asked the model for something else. The others name the ways to ask."""
    if spec is None:
        return (
            f"This model generates text, so use {to_generate}. Embeddings and scores need a model that was "
            "made for them, such as sentence-transformers/all-MiniLM-L6-v2. If this is one, start it with "
            f"{to_pool}."
        )
    if spec.is_cross_encoder:
        return f"This model is a reranker: it only scores pairs of texts. Use {to_score}, or another model."
    return f"This is an embedding model, and cannot generate text. Use {to_embed}, or another model."


def _most_tokens(given: str | list[int]) -> int:
    return len(given.encode(errors="replace")) + 1 if isinstance(given, str) else len(given)


def _bytes_of(given: str | list[int]) -> int:
    return sys.getsizeof(given) + (0 if isinstance(given, str) else sum(map(sys.getsizeof, given)))
