// How weights lie in memory. Every instruction set reads the same layouts.
//
// Weights are cut into panels of 32 output rows, each one run of memory that a kernel reads from
// front to back, with one row per vector lane:
//   floats   [column][row]
//   grouped  per group: [row] float16 scales, any [row] float16 minimums, then the codes of each
//            block of 32 columns as [chunk][row][4 bytes], where a row's bytes are in the order of
//            quant/bit_planes.py. So a plane of w bits is w chunks, and columns 4q..4q+3 lie in its
//            chunk q % w at bit w * (q / w). 8-bit integers are stored plus 128.
//            8-bit floats have [pair of columns][row][2 bytes] instead. In MXFP4 a group is two
//            blocks, and a row's scale is a byte for each: an exponent, as a float32 has it.
//            A super-block's header is [half][row], for the halves of quant/super_blocks.py.
#pragma once

#include "abi.h"
#include "simd.h"

namespace xl {

constexpr int kCacheLine = 64;
constexpr int kPanelRows = 32;
constexpr int kPanelVectors = kPanelRows / kLanes;
constexpr int kBlockColumns = 32;
constexpr int kBlockSteps = kBlockColumns / 4;
constexpr int kChunkBytes = kPanelRows * 4;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
constexpr int low_plane_width(int bits) { return bits == 8 ? 8 : bits >= 4 ? 4 : 2; }
// What a rotated format's code is worth, counted from the lowest; see quant/levels.py.
constexpr int rotated_step(int bits, int code) { return code + ((code & 1) << (bits - 2)); }
constexpr int header_bytes(bool has_minimum) { return (has_minimum ? 2 : 1) * kPanelRows * sizeof(Half); }

constexpr int64_t group_bytes(const Matrix& matrix) {
    return header_bytes(matrix.has_minimum) + matrix.group_size / kBlockColumns * matrix.bits * kChunkBytes;
}
constexpr int64_t grouped_panel_bytes(const Matrix& matrix) {
    return ceil_div(matrix.columns, matrix.group_size) * group_bytes(matrix);
}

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

}  // namespace xl
