// The decoders of GGUF's K and IQ types, and of NVFP4. quant/super_blocks.py describes their bytes,
// and quant/stored_formats.py has the figures that are repeated here.
#pragma once

#include "codes.h"

namespace xl {

enum class Scales { kUnsigned, kSigned, kOdd, kE4M3 };

struct SuperBlock {
    int bits;
    int scale_bits;
    Scales scales;
    int parts;
    int divisor;
    int zero;  // makes its levels unsigned
    int span;  // the largest level, plus that
    bool has_minimum = false;
    bool has_table = false;
    int grid_columns = 0;
    int index_bits = 8;
    bool has_parity = false;
    int deltas = 0;

    constexpr int steps() const { return has_minimum ? 2 : 1; }
    constexpr int indices() const { return grid_columns ? kBlockColumns / grid_columns : 0; }
    constexpr int first_high_bit() const { return steps() * parts * scale_bits; }
    constexpr int first_delta() const { return first_high_bit() + indices() * (index_bits - 8); }
    constexpr int field_bits() const { return first_delta() + deltas - (has_parity ? 4 : 0); }
};

constexpr SuperBlock super_block(Encoding encoding) {
    using E = Encoding;
    using S = Scales;
    switch (encoding) {
        case E::kQ2_K: return {2, 4, S::kUnsigned, 2, 1, 0, 3, true};
        case E::kQ3_K: return {3, 6, S::kSigned, 2, 1, 4, 7};
        case E::kQ4_K: return {4, 6, S::kUnsigned, 1, 1, 0, 15, true};
        case E::kQ5_K: return {5, 6, S::kUnsigned, 1, 1, 0, 31, true};
        case E::kQ6_K: return {6, 8, S::kSigned, 2, 1, 32, 63};
        case E::kIQ1_S: return {1, 3, S::kOdd, 1, 8, 9, 18, false, true, 8, 11, false, 1};
        case E::kIQ1_M: return {1, 3, S::kOdd, 2, 8, 9, 18, false, true, 8, 11, false, 4};
        case E::kIQ2_XXS: return {2, 4, S::kOdd, 1, 8, 43, 86, false, true, 8, 8, true};
        case E::kIQ2_XS: return {2, 4, S::kOdd, 2, 8, 43, 86, false, true, 8, 9, true};
        case E::kIQ2_S: return {2, 4, S::kOdd, 2, 8, 43, 86, false, true, 8, 10};
        case E::kIQ3_XXS: return {3, 4, S::kOdd, 1, 4, 62, 124, false, true, 4, 8, true};
        case E::kIQ3_S: return {3, 4, S::kOdd, 1, 1, 15, 30, false, true, 4, 9};
        case E::kIQ4_XS: return {4, 6, S::kSigned, 1, 1, 127, 240, false, true};
        case E::kIQ4_NL: return {4, 0, S::kOdd, 1, 1, 127, 240, false, true};
        default: return {4, 8, S::kE4M3, 2, 1 << 21, 12, 24, false, true};
    }
}

// Walks a panel block by block.
template <int CodeBits, int Steps, int FieldBits>
class SuperBlockReader {
public:
    static constexpr int kHalfBytes = kPanelRows * sizeof(Half), kBlockBytes = CodeBits * kChunkBytes;
    static constexpr int kLinesPerBlock = kBlockBytes / kCacheLine + (FieldBits + 2 * Steps > 16 ? 2 : 1);

    static int64_t header_size_bytes(const Matrix& weight) {
        return (Steps + weight.group_size / kBlockColumns * FieldBits / 16) * kHalfBytes;
    }
    static int64_t group_size_bytes(const Matrix& weight) {
        return header_size_bytes(weight) + weight.group_size / kBlockColumns * kBlockBytes;
    }

    SuperBlockReader() = default;
    SuperBlockReader(const uint8_t* panel, const Matrix& weight)
        : next_(panel), group_end_(panel), header_bytes_(header_size_bytes(weight)), group_bytes_(group_size_bytes(weight)) {}

    XL_INLINE void advance(Prefetch& prefetch) {
        if (next_ == group_end_) {
            header_ = reinterpret_cast<const Half*>(next_);
            group_end_ += group_bytes_;
            next_ += header_bytes_;
            // Over a group the prefetch gains on the reader, and must not run ever further ahead.
            if (prefetch.lines_per_step == kLinesPerBlock) prefetch.next -= gained_bytes_;
            gained_bytes_ = (group_bytes_ - header_bytes_) / kBlockBytes * kLinesPerBlock * kCacheLine - group_bytes_;
            first_bit_ = 0;
        } else {
            first_bit_ += FieldBits;
        }
        prefetch.step<kLinesPerBlock>();
        next_ += kBlockBytes;
    }

    XL_INLINE const uint8_t* codes() const { return next_ - kBlockBytes; }
    XL_INLINE Floats step(int which, int64_t row) const { return load(header_ + which * kPanelRows + row); }

    // With other bits above it.
    XL_INLINE Bits field(int64_t row) const {
        const Half* halves = header_ + (Steps + first_bit_ / 16) * kPanelRows + row;
        const unsigned shift = first_bit_ % 16;
        if constexpr (FieldBits == 0) return Bits{};
        if constexpr (FieldBits == 16) return load_widened(halves);
        Bits field = load_widened(halves) >> shift;
        if constexpr (FieldBits != 8) field |= load_widened(halves + kPanelRows) << (16 - shift);
        if constexpr (FieldBits > 16) field |= load_widened(halves + 2 * kPanelRows) << 16 << (16 - shift);
        return field;
    }

private:
    const uint8_t* next_;
    const uint8_t* group_end_;
    const Half* header_ = nullptr;
    int64_t header_bytes_, group_bytes_, gained_bytes_ = 0;
    unsigned first_bit_ = 0;
};

template <Encoding Kind>
struct SuperBlockCodes {
    static constexpr SuperBlock kFormat = super_block(Kind);
    static constexpr bool kIsSigned = kFormat.span > 127 && kDotIsSigned;
    static constexpr int kZero = kIsSigned ? 0 : kFormat.zero;
    static constexpr int kUnit = kFormat.divisor;
    static constexpr bool kUnpacksCheaply = kFormat.grid_columns == 0;
    using Reader = SuperBlockReader<kFormat.bits, kFormat.steps(), kFormat.field_bits()>;

    class Block {
    public:
        static constexpr int kParts = kFormat.parts, kDigits = kFormat.span > 127 && !kDotTakesBytes ? 2 : 1;
        static constexpr int kDigitBits = kDigits == 2 || kFormat.span < 16 ? 4 : kFormat.span < 32 ? 5 : kFormat.span < 64 ? 6 : 7;
        static constexpr bool kHasMinimum = kFormat.has_minimum, kHasNibbles = kFormat.grid_columns == 0;

        Block() = default;
        XL_INLINE Block(const SuperBlockCodes& codes, const Reader& reader, int64_t row)
            : codes_(&codes), chunks_(reader.codes() + row * 4), field_(reader.field(row)) {
            steps_[0] = reader.step(0, row);
            if constexpr (kHasMinimum) steps_[1] = reader.step(1, row);
            if constexpr (kFormat.grid_columns != 0) {
                if constexpr (kFormat.deltas == 0) read_signs();
                look_up_entries();
            }
        }

        XL_INLINE Bits codes(int quad) const {
            if constexpr (kFormat.grid_columns == 0) {
                return whole_codes<kFormat.bits>(chunks_, quad);
            } else {
                constexpr int kWidth = 16 / kFormat.grid_columns, kQuads = kFormat.grid_columns / 4;
                const int index = quad / kQuads;
                const Bits pair = entries_[index / 4 * 2 + index % 2];
                const Bits spread = index % 4 < 2 ? halves(pair, pair << (16 - kWidth)) : halves(pair >> 16, pair >> kWidth);
                return (spread >> quad % kQuads * 4 & ((1 << kWidth) - 1) * 0x01010101u) | (signs(quad) & 0x08080808);
            }
        }

        template <int Digit>
        XL_INLINE Bits digit(int quad) const {
            return kFormat.has_table ? look_up(codes_->tables[Digit], codes(quad)) : codes(quad);
        }

        XL_INLINE Floats scales(int part) const {
            Ints scale = multiple(part);
            if constexpr (kFormat.scales == Scales::kSigned) scale -= 1 << (kFormat.scale_bits - 1);
            if constexpr (kFormat.scales == Scales::kOdd) scale += scale + 1;
            if constexpr (kFormat.scales == Scales::kE4M3) {
                return steps_[0] * (scale < 8 ? to_floats(scale) : (Floats)((scale << 20) + (129 << 23)));
            }
            return steps_[0] * to_floats(scale);
        }

        XL_INLINE Floats minimums(int part) const { return steps_[kFormat.steps() - 1] * to_floats(-multiple(kParts + part)); }

    private:
        static XL_INLINE Bits halves(Bits low, Bits high) { return (low & 0xFFFF) | (high & 0xFFFF0000); }

        XL_INLINE Ints multiple(int place) const {
            return (Ints)(field_ >> place * kFormat.scale_bits & ((1 << kFormat.scale_bits) - 1));
        }

        // In bit 3 of each byte.
        XL_INLINE Bits signs(int quad) const {
            if constexpr (kFormat.deltas == 0) return quad < 3 ? signs_ << (3 - quad) : signs_ >> (quad - 3);
            return (Bits)((Ints)(field_ << (31 - kFormat.first_delta() - quad * kFormat.deltas / kBlockSteps)) >> 31);
        }

        XL_INLINE void read_signs() {
            signs_ = read<Bits>(chunks_ + (kFormat.bits - 1) * kChunkBytes);
            if constexpr (kFormat.has_parity) {
                Bits top = signs_ >> 25 & 0x55;
                top = (top | top >> 1) & 0x33;
                field_ = (field_ & ((1 << kFormat.field_bits()) - 1)) | ((top | top >> 2) & 15) << kFormat.field_bits();
                // With the parity's place among the eight, flipping it by their parity leaves that of the seven.
                Bits parity = signs_ ^ signs_ << 16;
                parity ^= parity << 8;
                signs_ ^= (parity ^ parity << 1) & 0xAA000000;
            }
        }

        // A word of four indices gives two pairs: its first and third, and its second and fourth.
        XL_INLINE void look_up_entries() {
            constexpr int kHighBits = kFormat.index_bits - 8;
            const Bits high = field_ >> kFormat.first_high_bit(), both = halves(high, high << (16 - 2 * kHighBits));
            XL_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
                const Bits low = read<Bits>(chunks_ + pair / 2 * kChunkBytes) >> pair % 2 * 8 & 0x00FF00FF;
                const Bits own = both >> (pair / 2 * 4 + pair % 2) * kHighBits & ((1 << kHighBits) - 1) * 0x10001u;
                entries_[pair] = low | own << 8;
            }
            look_up_shorts<1 << kFormat.index_bits>(codes_->grid, entries_);
        }

        static constexpr int kPairs = std::max(1, kFormat.indices() / 2);
        const SuperBlockCodes* codes_;
        const uint8_t* chunks_;
        Bits field_, signs_, entries_[kPairs];
        Floats steps_[kFormat.steps()];
    };

    explicit SuperBlockCodes(const Matrix& weight) : grid(weight.grid) {
        for (size_t at = 0; kFormat.has_table && at < sizeof(Bits); ++at) {
            const int value = kZero + static_cast<int>(weight.levels[at % 16]);
            tables[0][at] = Block::kDigits == 1 ? value : value & 15;
            tables[1][at] = value >> 4;
        }
    }

    const uint16_t* grid;
    alignas(kCacheLine) uint8_t tables[2][sizeof(Bits)];
};

}  // namespace xl
