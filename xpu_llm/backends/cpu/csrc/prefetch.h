#pragma once

#include "layout.h"

namespace xl {

// Weights that a tile asks for as it goes: a few cache lines at each step along the columns.
struct Prefetch {
    XL_INLINE void step() {
        for (int64_t line = 0; line < lines_per_step; ++line, next += kCacheLine) __builtin_prefetch(next, 0, 2);
    }

    const uint8_t* next;
    int64_t lines_per_step;
};

}  // namespace xl
