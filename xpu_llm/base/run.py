"""The sizes that bound a run."""

from dataclasses import dataclass

from xpu_llm.base.sizes import ceil_div

MAX_LOGPROBS = 20  # top log-probabilities per token, as in OpenAI's API
MAX_BIASES = 1024  # entries of a request's logit_bias
# Prompts are scored in slices of logit rows; fewer would read the head too often.
_LEAST_LOGIT_ROWS = 16
DEFAULT_QUEUED_REQUESTS = 512
QUEUED_TOKENS_PER_REQUEST = 1024  # on average


@dataclass(frozen=True)
class Offload:
    """What a GPU leaves to the CPU, with its weights in main memory."""

    experts: tuple[int, ...] = ()  # how many of each layer's
    layers: tuple[int, ...] = ()  # whole ones, with their caches: the first few of a stage
    streams: bool = False  # whether the GPU has room to fetch those experts for a large step

    def __bool__(self) -> bool:
        return any(self.experts) or bool(self.layers)


@dataclass(frozen=True)
class ParallelConfig:
    tensor: int = 1
    pipeline: int = 1
    stage_layers: tuple[int, ...] = ()  # how many each stage has; none: as even as can be
    offload: Offload = Offload()

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline

    @property
    def sampling_rank(self) -> int:
        """The first of the last stage."""
        return self.ranks - self.tensor

    def ranks_of(self, stage: int) -> range:
        return range(stage * self.tensor, (stage + 1) * self.tensor)

    def layers_of(self, stage: int, layers: int) -> range:
        even = (layers // self.pipeline + (index < layers % self.pipeline) for index in range(self.pipeline))
        counts = self.stage_layers or tuple(even)
        return range(sum(counts[:stage]), sum(counts[: stage + 1]))


@dataclass(frozen=True)
class ImageLimits:
    per_prompt: int
    most_pixels: int  # of one image, once it is resized
    # Of the largest tile that those admit.
    tile_patches: int
    tile_tokens: int  # the prompt's positions from its first image token to its last


@dataclass(frozen=True)
class RequestedLimits:
    """What the user asked for; None is left to the planner."""

    threads: int
    max_model_len: int | None = None
    max_num_batched_tokens: int | None = None
    max_num_seqs: int | None = None
    block_size: int = 16
    kv_blocks: int | None = None
    users: int | None = None  # who must all fit at full length
    parallel: ParallelConfig = ParallelConfig()
    swaps: bool = False
    swap_bytes: int | None = None
    max_queued_requests: int = DEFAULT_QUEUED_REQUESTS
    state_snapshots: int | None = None
    offload_bytes: int | None = None  # of each rank's weights
    cpu_moe_layers: int | None = None  # the first so many have all their experts on the CPU
    may_stream: bool = True
    second_tier_bytes: int | None = 0
    takes_drafts: bool = False
    images: ImageLimits | None = None


@dataclass(frozen=True)
class Limits:
    threads: int
    max_model_len: int
    max_num_batched_tokens: int
    max_num_seqs: int
    block_size: int
    kv_blocks: int
    parallel: ParallelConfig = ParallelConfig()
    swaps: bool = False
    swap_bytes: int | None = None  # per rank; None: as much as the cache, up to a bound
    max_queued_requests: int = DEFAULT_QUEUED_REQUESTS  # open ones beyond max_num_seqs
    state_snapshots: int = 0  # recurrent states kept for prefix reuse
    max_allocation_bytes: int | None = None  # a larger matrix is held in slabs
    second_tier_bytes: int = 0  # of the prefix cache, over all ranks
    draft_states: int = 0  # recurrent states beyond the requests', so that one of them can take drafts back
    images: ImageLimits | None = None

    @property
    def blocks_per_request(self) -> int:
        return ceil_div(self.max_model_len, self.block_size)

    @property
    def kv_tokens(self) -> int:
        return self.kv_blocks * self.block_size

    @property
    def queued_tokens(self) -> int:
        """How many tokens the queue's prompts may have together. Any single one fits."""
        on_average = min(self.max_model_len, QUEUED_TOKENS_PER_REQUEST)
        return max(self.max_model_len, self.max_queued_requests * on_average)

    @property
    def sequences_per_step(self) -> int:
        return min(self.max_num_seqs, self.max_num_batched_tokens)

    @property
    def logit_rows(self) -> int:
        return min(max(self.max_num_seqs, _LEAST_LOGIT_ROWS), self.max_num_batched_tokens)
