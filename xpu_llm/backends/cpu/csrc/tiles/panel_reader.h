#pragma once

#include "prefetch.h"

namespace xl {

// Walks a panel of a grouped format block by block, and knows the header of the current block's group.
template <int CodeBits, bool HasMinimum, bool IsMxfp4 = false>
class PanelReader {
public:
    static constexpr int kHeaderBytes = header_bytes(HasMinimum);
    static constexpr int kLinesPerBlock = (kHeaderBytes + CodeBits * kChunkBytes) / kCacheLine;

    static int64_t group_size_bytes(const Matrix& weight) { return group_bytes(weight); }

    PanelReader() = default;
    PanelReader(const uint8_t* panel, const Matrix& weight)
        : next_(panel), group_end_(panel), group_bytes_(group_bytes(weight)) {}

    XL_INLINE void advance(Prefetch& prefetch) {
        if (next_ == group_end_) {
            header_ = reinterpret_cast<const Half*>(next_);
            group_end_ += group_bytes_;
            next_ += kHeaderBytes;
        } else if (prefetch.lines_per_step == kLinesPerBlock) {
            prefetch.next -= kHeaderBytes;  // or it would run ever further ahead
        }
        prefetch.step<kLinesPerBlock>();
        next_ += CodeBits * kChunkBytes;
    }

    XL_INLINE const uint8_t* codes() const { return next_ - CodeBits * kChunkBytes; }
    XL_INLINE Floats scales(int64_t row) const {
        if constexpr (!IsMxfp4) return load(header_ + row);
        const Bits exponents = load_widened(reinterpret_cast<const BFloat*>(header_ + row));
        return (Floats)(exponents << (next_ == group_end_ ? 15 : 23) & 0x7F800000);
    }
    XL_INLINE Floats minimums(int64_t row) const { return load(header_ + kPanelRows + row); }

private:
    const uint8_t* next_;
    const uint8_t* group_end_;
    const Half* header_ = nullptr;
    int64_t group_bytes_;
};

}  // namespace xl
