// Moves blocks between two caches of one layout, as swapping does.
#include "cache.h"
#include "pool.h"

using namespace xl;

XL_EXPORT void xl_copy_blocks(Pool* pool, const CopyBlocksArgs* args) {
    const int64_t size = args->block_size;
    with_cache_type(args->source.encoding, [&](auto element) {
        const CacheView<decltype(element)> source(args->source), target(args->target);
        pool->run(*args->count, [&](int64_t pair, int) {
            const int64_t from = args->source_blocks[pair] * size, to = args->target_blocks[pair] * size;
            for (int64_t head = 0; head < args->source.heads; ++head) target.copy_slots(head, to, source, head, from, size);
        });
    });
}
