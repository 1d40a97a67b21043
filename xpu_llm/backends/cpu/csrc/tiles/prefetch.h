#pragma once

#include "../layout.h"

namespace xl {

// A core reads two streams at once faster than one: products for one token gain a tenth on Zen 3. That is
// for formats which are cheap to unpack; the others lose by it, as all do by more streams.
constexpr int kMostStreams = 2;

// Enough lines on their way to cover the memory's latency. More would hinder the processor's own prefetcher.
constexpr int64_t prefetch_distance_bytes(int streams) { return streams == 1 ? 4096 : 1024; }

// A Xeon has too few L1 misses under way to cover its latency, and gains a tenth if L2 fetches further ahead still.
#if defined(XL_ISA_AMX)
constexpr int64_t kL2LeadBytes = 4096;
#else
constexpr int64_t kL2LeadBytes = 0;
#endif

// Weights that a tile asks for as it goes: a few cache lines at each step along the columns.
struct Prefetch {
    // A tile that fetches as many lines as it reads will need them at once, so they go to the L1
    // cache. One that fetches fewer prepares for a later tile, and they wait in L2.
    template <int LinesRead>
    XL_INLINE void step() {
        if (lines_per_step == LinesRead) {
            XL_UNROLL for (int line = 0; line < LinesRead; ++line) {
                __builtin_prefetch(next + line * kCacheLine, 0, 3);
                if constexpr (kL2LeadBytes > 0) __builtin_prefetch(next + kL2LeadBytes + line * kCacheLine, 0, 2);
            }
        } else {
            for (int line = 0; line < lines_per_step; ++line) __builtin_prefetch(next + line * kCacheLine, 0, 2);
        }
        next += lines_per_step * kCacheLine;
    }

    const uint8_t* next;
    int64_t lines_per_step;
};

}  // namespace xl
