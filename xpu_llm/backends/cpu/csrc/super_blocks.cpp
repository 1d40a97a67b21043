// The products and the embedding of the formats with super-blocks.
#include "tiles/super_blocks.h"

#include "product.h"

namespace xl {
namespace {

// Calls `body` with the encoding as a constant.
template <Encoding Kind = Encoding::kQ2_K, typename Body>
void with_encoding(Encoding encoding, const Body& body) {
    if (encoding == Kind) return body(std::integral_constant<Encoding, Kind>{});
    if constexpr (Kind < Encoding::kNvfp4) with_encoding<Encoding{static_cast<int64_t>(Kind) + 1}>(encoding, body);
}

template <typename Codes>
void unpack_row(const Matrix& table, int64_t row, float* out) {
    using Block = typename Codes::Block;
    const int64_t panel_bytes = ceil_div(table.columns, table.group_size) * Codes::Reader::group_size_bytes(table);
    typename Codes::Reader reader(table.data + row / kPanelRows * panel_bytes, table);
    const Codes codes(table);
    const int64_t lane = row % kLanes;
    for (int64_t first = 0; first < table.columns; first += kBlockColumns) {
        Prefetch none{};
        reader.advance(none);
        const Block block(codes, reader, row % kPanelRows - lane);
        for (int64_t i = 0; i < std::min<int64_t>(kBlockColumns, table.columns - first); ++i) {
            const int part = i * Block::kParts / kBlockColumns, code = block.codes(i / 4)[lane] >> i % 4 * 8 & 0xFF;
            *out = block.scales(part)[lane] / Codes::kUnit * table.levels[code];
            *out++ += Block::kHasMinimum ? block.minimums(part)[lane] : -0.0f;
        }
    }
}

}  // namespace

void multiply_super_blocks(const Product& product) {
    with_encoding(product.args.weight.encoding, [&](auto kind) {
        using Codes = SuperBlockCodes<kind()>;
        product.compute_integer<Codes, StripKernel<Codes>>();
    });
}

void unpack_super_block_row(const Matrix& table, int64_t row, float* out) {
    with_encoding(table.encoding, [&](auto kind) { unpack_row<SuperBlockCodes<kind()>>(table, row, out); });
}

}  // namespace xl
