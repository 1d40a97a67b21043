// Moves blocks between two caches of one layout, as swapping does.
#include <algorithm>

#include "layout.h"
#include "pool.h"

using namespace xl;

XL_EXPORT void xl_copy_blocks(Pool* pool, const CopyBlocksArgs* args) {
    const int64_t dim = args->source.head_dim, size = args->block_size;
    // Whole tiles are one run of memory. Otherwise a key shares its tile with other blocks' keys.
    const bool whole_tiles = size % kTileSlots == 0;
    with_float_type(args->source.encoding, [&](auto element) {
        const CacheView<decltype(element)> source(args->source), target(args->target);
        pool->run(*args->count, [&](int64_t pair, int) {
            const int64_t from = args->source_blocks[pair] * size, to = args->target_blocks[pair] * size;
            for (int64_t head = 0; head < args->source.heads; ++head) {
                std::copy_n(source.value(head, from), size * dim, target.value(head, to));
                if (whole_tiles) {
                    std::copy_n(source.key(head, from), size * dim, target.key(head, to));
                    continue;
                }
                for (int64_t slot = 0; slot < size; ++slot) {
                    const auto* key = source.key(head, from + slot);
                    auto* copy = target.key(head, to + slot);
                    for (int64_t i = 0; i < dim * kTileSlots; i += kTileSlots) copy[i] = key[i];
                }
            }
        });
    });
}
