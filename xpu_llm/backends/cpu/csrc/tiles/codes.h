// Turns a block's codes into the unsigned bytes that a dot product takes, four columns at a time.
//
// A level is (value - kZero) / kUnit. A value too wide for one product is two digits of kDigitBits.
// A format's Block is one block of a vector of rows. It gives their digits, scales and any minimums.
#pragma once

#include <cmath>

#include "panel_reader.h"

namespace xl {

// Columns 4 * quad to 4 * quad + 3 of a plane, each moved to bit `At` of its byte, among other bits.
template <int Width, int At>
XL_INLINE Bits aligned_plane(const uint8_t* plane, int quad) {
    const Bits chunk = read<Bits>(plane + quad % Width * kChunkBytes);
    const int shift = quad / Width * Width - At;
    return shift >= 0 ? chunk >> shift : chunk << -shift;
}

template <int Width, int At = 0>
XL_INLINE Bits plane_bits(const uint8_t* plane, int quad) {
    return aligned_plane<Width, At>(plane, quad) & (((1u << Width) - 1) << At) * 0x01010101u;
}

template <int CodeBits>
XL_INLINE Bits whole_codes(const uint8_t* chunks, int quad) {
    constexpr int kLow = low_plane_width(CodeBits);
    Bits codes = plane_bits<kLow>(chunks, quad);
    if constexpr (kLow < CodeBits) codes |= plane_bits<CodeBits - kLow, kLow>(chunks + kLow * kChunkBytes, quad);
    return codes;
}

template <typename Codes>
struct PanelBlock {
    static constexpr int kParts = 1, kDigits = Codes::kDigits, kDigitBits = Codes::kDigitBits;
    static constexpr bool kHasMinimum = Codes::kHasMinimum, kHasNibbles = Codes::kBits < 8;

    PanelBlock() = default;
    XL_INLINE PanelBlock(const Codes& codes, const typename Codes::Reader& reader, int64_t row)
        : codes_(&codes), reader_(reader), row_(row) {}

    template <int Digit>
    XL_INLINE Bits digit(int quad) const { return codes_->template digit<Digit>(reader_.codes() + row_ * 4, quad); }
    XL_INLINE Floats scales(int) const { return reader_.scales(row_); }
    XL_INLINE Floats minimums(int) const { return reader_.minimums(row_); }

private:
    const Codes* codes_;
    typename Codes::Reader reader_;
    int64_t row_;
};

template <int CodeBits, bool HasMinimum>
struct IntegerCodes {
    using Reader = PanelReader<CodeBits, HasMinimum>;
    using Block = PanelBlock<IntegerCodes>;
    static constexpr bool kUnpacksCheaply = true;
    static constexpr int kBits = CodeBits;
    static constexpr bool kHasMinimum = HasMinimum;
    static constexpr int kDigits = CodeBits == 8 && !kDotTakesBytes ? 2 : 1;
    static constexpr int kDigitBits = CodeBits / kDigits;
    static constexpr bool kIsSigned = CodeBits == 8 && kDotIsSigned;
    static constexpr int kZero = kIsSigned ? 0 : 1 << (CodeBits - 1);
    static constexpr int kUnit = 1;

    explicit IntegerCodes(const Matrix&) {}

    template <int Digit>
    XL_INLINE Bits digit(const uint8_t* chunks, int quad) const {
        const Bits codes = whole_codes<CodeBits>(chunks, quad);
        if constexpr (kIsSigned) return codes ^ 0x80808080;
        return kDigits == 1 ? codes : codes >> 4 * Digit & 0x0F0F0F0F;
    }
};

// Twice its levels are small integers, so one look-up gives them.
struct Mxfp4Codes {
    using Reader = PanelReader<4, false, true>;
    using Block = PanelBlock<Mxfp4Codes>;
    static constexpr bool kUnpacksCheaply = true;
    static constexpr int kBits = 4;
    static constexpr bool kHasMinimum = false;
    static constexpr int kDigits = 1;
    static constexpr int kDigitBits = 5;
    static constexpr int kZero = 16;
    static constexpr int kUnit = 2;

    explicit Mxfp4Codes(const Matrix& weight) {
        for (size_t at = 0; at < sizeof(Bits); ++at) table[at] = kZero + static_cast<int>(weight.levels[at % 16] * kUnit);
    }

    template <int Digit>
    XL_INLINE Bits digit(const uint8_t* chunks, int quad) const { return look_up(table, whole_codes<4>(chunks, quad)); }

    alignas(kCacheLine) uint8_t table[sizeof(Bits)];
};

// The levels of nf3 and fp6 are whole multiples of their unit. So are fp4's; nf4's are within half of one.
template <int CodeBits>
struct TableCodes {
    using Reader = PanelReader<CodeBits, false>;
    using Block = PanelBlock<TableCodes>;
    static constexpr bool kUnpacksCheaply = false;
    static constexpr int kBits = CodeBits;
    static constexpr bool kHasMinimum = false;
    static constexpr int kDigits = CodeBits == 4 ? 2 : 1;
    static constexpr int kDigitBits = 7;
    static constexpr int kZero = 1 << (kDigits * kDigitBits - 1);
    static constexpr int kUnit = CodeBits == 3 ? 63 : CodeBits == 4 ? 42 * 192 : 32;

    explicit TableCodes(const Matrix& weight) {
        for (int code = 0; code < 1 << CodeBits; ++code) {
            const int value = kZero + static_cast<int>(std::lround(weight.levels[code] * kUnit));
            for (int d = 0; d < kDigits; ++d) {
                for (size_t at = code % 16; at < sizeof(Bits); at += 16) {
                    tables[d + code / 16][at] = value >> d * kDigitBits & 127;
                }
            }
        }
    }

    template <int Digit>
    XL_INLINE Bits digit(const uint8_t* chunks, int quad) const {
        if constexpr (CodeBits <= 4) {
            return look_up(tables[Digit], whole_codes<CodeBits>(chunks, quad));
        } else {
            const Bits low = plane_bits<4>(chunks, quad);
            const Bits fifth = aligned_plane<2, 7>(chunks + 4 * kChunkBytes, quad);
            const Bits sixth = aligned_plane<2, 6>(chunks + 4 * kChunkBytes, quad);
            return by_top_bit(sixth, by_top_bit(fifth, look_up(tables[0], low), look_up(tables[1], low)),
                              by_top_bit(fifth, look_up(tables[2], low), look_up(tables[3], low)));
        }
    }

    // One for each digit, or for each 16 codes.
    alignas(kCacheLine) uint8_t tables[4][sizeof(Bits)] = {};
};

}  // namespace xl
