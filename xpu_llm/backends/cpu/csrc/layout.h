// How weights and the KV cache lie in memory. Every instruction set reads the same layouts.
//
// Weights are cut into panels of 32 output rows, each one run of memory that a kernel reads from
// front to back, with one row per vector lane:
//   floats    [column][row]
//   integers  per group of 32 columns: [row] float16 scales, then [chunk][row][4 bytes].
//             8 bits: chunk c holds columns 4c..4c+3, plus 128.
//             4 bits: the low nibbles hold those columns and the high ones 16 further on, plus 8.
//
// A cache is [keys, values][head][tile of 16 slots]. A key tile is [dimension][slot] and a value
// tile is [slot][dimension], so that neither product of attention sums across lanes.
#pragma once

#include "abi.h"
#include "simd.h"

namespace xl {

constexpr int kCacheLine = 64;
constexpr int kPanelRows = 32;
constexpr int kGroupSize = 32;
constexpr int kScaleBytes = kPanelRows * sizeof(Half);
constexpr int kChunkBytes = kPanelRows * 4;
constexpr int kTileSlots = 16;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
constexpr int group_bytes(int bits) { return kScaleBytes + bits * kChunkBytes; }

// Calls `body` with a value of the element type that a float encoding names.
template <typename Body>
void with_float_type(Encoding encoding, Body&& body) {
    if (encoding == Encoding::kFloat16) {
        body(Half{});
    } else if (encoding == Encoding::kBFloat16) {
        body(BFloat{});
    } else {
        body(float{});
    }
}

template <typename Element>
struct CacheView {
    explicit CacheView(const Cache& cache)
        : head_dim(cache.head_dim),
          head_stride(cache.slots * cache.head_dim),
          keys(static_cast<Element*>(cache.data)),
          values(keys + cache.heads * head_stride) {}

    // A key's dimensions lie kTileSlots elements apart.
    Element* key(int64_t head, int64_t slot) const {
        const int64_t lane = slot % kTileSlots;
        return keys + head * head_stride + (slot - lane) * head_dim + lane;
    }
    Element* value(int64_t head, int64_t slot) const {
        return values + head * head_stride + slot * head_dim;
    }

    int64_t head_dim;
    int64_t head_stride;
    Element* keys;
    Element* values;
};

}  // namespace xl
