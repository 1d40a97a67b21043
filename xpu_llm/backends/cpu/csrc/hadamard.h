// The Walsh-Hadamard transform, without its factor. The stages have one order on every instruction set.
#pragma once

#include <utility>

#include "simd.h"

namespace xl {

template <int Distance, int... Lane>
XL_INLINE Floats butterfly(Floats values, std::integer_sequence<int, Lane...>) {
    return fma(values, Floats{(Lane & Distance ? -1.0f : 1.0f)...}, Floats{values[Lane ^ Distance]...});
}

template <int Distance = 1>
XL_INLINE Floats hadamard_within(Floats values) {
    if constexpr (Distance == kLanes) {
        return values;
    } else {
        return hadamard_within<2 * Distance>(butterfly<Distance>(values, std::make_integer_sequence<int, kLanes>{}));
    }
}

template <int Half, int... Lane>
XL_INLINE Floats interleaved(Floats a, Floats b, std::integer_sequence<int, Lane...>) {
    return Floats{(Lane % 2 ? b : a)[Half * kLanes / 2 + Lane / 2]...};
}

// It overwrites `rows`.
XL_INLINE void transpose(Floats (&rows)[kLanes], Floats* columns) {
    constexpr auto kEach = std::make_integer_sequence<int, kLanes>{};
    XL_UNROLL for (int round = 1; round < kLanes; round *= 2) {
        XL_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
            columns[2 * i] = interleaved<0>(rows[i], rows[i + kLanes / 2], kEach);
            columns[2 * i + 1] = interleaved<1>(rows[i], rows[i + kLanes / 2], kEach);
        }
        XL_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = columns[i];
    }
}

// Each lane for itself.
XL_INLINE void hadamard_across(Floats* vectors, int count) {
    _Pragma("GCC unroll 5") for (int distance = 1; distance < count; distance *= 2) {
        _Pragma("GCC unroll 16") for (int pair = 0; pair < count / 2; ++pair) {
            Floats* low = vectors + pair + (pair & -distance);
            const Floats a = low[0], b = low[distance];
            low[0] = a + b;
            low[distance] = a - b;
        }
    }
}

}  // namespace xl
