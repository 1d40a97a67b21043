"""Memory that cannot be derived from shapes. docs/memory.md gives each figure's source."""

from collections.abc import Iterator

from xpu_llm.base.run import Limits
from xpu_llm.base.sizes import DIRECTIONS, MIB
from xpu_llm.memory.buffer import Buffer, Kind, Lifetime, Place
from xpu_llm.platforms.torch_build import torch_build
from xpu_llm.spec.backends import GRAPHS_RESERVE, BackendTraits
from xpu_llm.spec.model import ModelSpec

_ENGINE_PROCESS_BYTES = 149 * MIB
_GPU_BUILD_OF_TORCH_BYTES = 140 * MIB
GPU_DRIVER_BYTES = 1024 * MIB
_DRAFTER_BYTES = 4 * MIB
_THREAD_BYTES = 256 << 10
_BLOCK_BYTES = 400
_QUANTIZER_BYTES_PER_ELEMENT = 48
_DIRECTION_BYTES = 32  # eight float32 copies, as they are read, padded, transformed and turned into gains
_EXPERT_TENSOR_BYTES = 1024
_RAY_WORKER_BYTES = 62 * MIB
_RAY_CLIENT_BYTES = 40 * MIB
_RAY_CLUSTER_BYTES = 240 * MIB
_SERVER_PROCESS_BYTES = 74 * MIB
_TOKENIZER_BYTES_PER_TOKEN = 350
_TOKENIZER_LOADING_BYTES_PER_TOKEN = 480
_SMALL_VOCABULARY = 50_000
_SMALL_TOKENIZER_LOADING_BYTES = 10 * MIB
_REQUEST_BYTES = 64 << 10
_REQUEST_BYTES_PER_TOKEN = 128
_QUEUED_BYTES = 24 << 10
_QUEUED_BYTES_PER_TOKEN = 10
SPARE_CONNECTIONS = 64  # beside one for each open request
_CONNECTION_BYTES = 32 << 10
_BODY_BYTES = 1 * MIB
_BODY_BYTES_PER_TOKEN = 32
_OTHER_BODIES_BYTES = 3 * MIB
PREPARING_BYTES = 32 * MIB  # parsing one request, or the process that checks a grammar or a reply
_PREPARING_BYTES_PER_TOKEN = 1000
_PAGE_PLANNER_BYTES = 16 * MIB  # with the planner's caches, which stay
_REPLIES_BYTES = 8 * MIB
_REPLY_BYTES_PER_TOKEN = 320  # with 20 top logprobs
_GRAMMAR_VOCABULARY_BYTES_PER_TOKEN = 210
GRAMMAR_BYTES = 384 << 10  # of a running request with a usual one
SPARE_GRAMMAR_BYTES = 2 * MIB
LARGEST_GRAMMAR_BYTES = 16 * MIB


def _on_host(name: str, size: int, lifetime: Lifetime = Lifetime.RUN) -> Buffer:
    return Buffer(name, Kind.RESERVE, (size,), lifetime=lifetime, place=Place.HOST)


def quantizer(slice_elements: int, rotated_columns: int) -> Buffer:
    size = _QUANTIZER_BYTES_PER_ELEMENT * slice_elements + _DIRECTION_BYTES * DIRECTIONS * rotated_columns
    return _on_host("quantizer", size, Lifetime.LOAD)


def of_experts(tensors: int) -> list[Buffer]:
    """A checkpoint may have a tensor for each matrix of each expert, and Python keeps much of their index."""
    return [_on_host("checkpoint index", _EXPERT_TENSOR_BYTES * tensors)] if tensors else []


def of_rank(limits: Limits, traits: BackendTraits) -> Iterator[Buffer]:
    yield _on_host("engine process", _ENGINE_PROCESS_BYTES + _THREAD_BYTES * limits.threads)
    # Such a build loads its GPU libraries even to run on the CPU. Without torch, assume the larger.
    if traits.runtime == "torch" or torch_build() != "cpu":
        yield _on_host("torch's GPU libraries", _GPU_BUILD_OF_TORCH_BYTES)
    if traits.on_gpu:
        yield _on_host("GPU driver and compiler", GPU_DRIVER_BYTES)
    for name, size in traits.device_reserves(limits).items():
        yield Buffer(name, Kind.RESERVE, (size,))


def of_draft(model: ModelSpec, limits: Limits, traits: BackendTraits) -> Iterator[Buffer]:
    blocks = sum(cache.blocks for cache in model.caches(limits))
    yield _on_host("drafting", _DRAFTER_BYTES + _THREAD_BYTES * limits.threads + _BLOCK_BYTES * blocks)
    if traits.on_gpu:
        # Its small buffers, inputs and outputs have allocations of their own.
        graph_bytes = traits.device_reserves(limits).get(GRAPHS_RESERVE, 0)
        yield Buffer("drafting", Kind.RESERVE, (graph_bytes + 3 * traits.page_bytes,))


def of_mtp(limits: Limits, traits: BackendTraits) -> Iterator[Buffer]:
    if graph_bytes := traits.device_reserves(limits).get(GRAPHS_RESERVE):
        yield Buffer("drafting", Kind.RESERVE, (graph_bytes,))


def _tokenizer_loading_bytes(vocab_size: int) -> int:
    """It follows the merges, which config.json does not count. Large vocabularies have up to 2.3 a token."""
    if vocab_size <= _SMALL_VOCABULARY:
        return _SMALL_TOKENIZER_LOADING_BYTES
    return _TOKENIZER_LOADING_BYTES_PER_TOKEN * vocab_size


def of_ray(ranks: int, has_server: bool, owns_cluster: bool) -> Buffer:
    """On one machine. A cluster that was running has taken its own memory already."""
    size = _RAY_WORKER_BYTES * ranks + _RAY_CLIENT_BYTES * has_server + _RAY_CLUSTER_BYTES * owns_cluster
    return _on_host("Ray", size)


def grammar_allowance_bytes(limits: Limits) -> int:
    return max(GRAMMAR_BYTES * limits.sequences_per_step + SPARE_GRAMMAR_BYTES, LARGEST_GRAMMAR_BYTES)


def max_body_bytes(limits: Limits) -> int:
    """Of one request, without its images and files."""
    return _BODY_BYTES + _BODY_BYTES_PER_TOKEN * limits.max_model_len


def bodies_bytes(limits: Limits) -> int:
    return max_body_bytes(limits) + _OTHER_BODIES_BYTES


def replies_bytes(limits: Limits) -> int:
    """Whatever fits in the KV cache can be scored."""
    return _REPLIES_BYTES + _REPLY_BYTES_PER_TOKEN * max(limits.kv_tokens, limits.max_model_len)


def waiting_bytes(limits: Limits) -> int:
    """Of the requests that would be running, if their model were loaded."""
    return limits.max_num_seqs * (_QUEUED_BYTES + _QUEUED_BYTES_PER_TOKEN * limits.max_model_len)


def of_server(model: ModelSpec, limits: Limits, second_tier_blocks: int) -> list[Buffer]:
    """What a run holds once, however many ranks it has."""
    blocks = second_tier_blocks + sum(cache.blocks for cache in model.caches(limits))
    per_request = _REQUEST_BYTES + _REQUEST_BYTES_PER_TOKEN * limits.max_model_len
    queue = _QUEUED_BYTES * limits.max_queued_requests + _QUEUED_BYTES_PER_TOKEN * limits.queued_tokens
    preparing = PREPARING_BYTES + _PREPARING_BYTES_PER_TOKEN * limits.max_model_len
    return [
        _on_host("server process", _SERVER_PROCESS_BYTES),
        _on_host("tokenizer", _TOKENIZER_BYTES_PER_TOKEN * model.vocab_size),
        _on_host("loading the tokenizer", _tokenizer_loading_bytes(model.vocab_size), Lifetime.LOAD),
        _on_host("vocabulary for grammars", _GRAMMAR_VOCABULARY_BYTES_PER_TOKEN * model.vocab_size),
        _on_host("grammars", grammar_allowance_bytes(limits), Lifetime.SERVE),
        _on_host("block bookkeeping", _BLOCK_BYTES * blocks),
        _on_host("open requests", limits.max_num_seqs * per_request, Lifetime.SERVE),
        _on_host("queued requests", queue, Lifetime.SERVE),
        _on_host("spare connections", _CONNECTION_BYTES * SPARE_CONNECTIONS, Lifetime.SERVE),
        _on_host("request bodies", bodies_bytes(limits), Lifetime.SERVE),
        _on_host("preparing a request", preparing, Lifetime.SERVE),
        _on_host("the page's planner", _PAGE_PLANNER_BYTES, Lifetime.SERVE),
        _on_host("unsent replies", replies_bytes(limits), Lifetime.SERVE),
    ]
