// Each head of a row times its own matrix. The rows are sorted by head, as a mixture's are by expert.
#include "layout.h"
#include "linear.h"
#include "pool.h"

using namespace xl;

// `width` is a head's columns and rows together.
XL_EXPORT int64_t xl_multiply_heads_scratch_bytes(int64_t tokens, int64_t heads, int64_t width) {
    return tokens * heads * (width * sizeof(float) + sizeof(Slab));
}

XL_EXPORT void xl_multiply_heads(Pool* pool, const MultiplyHeadsArgs* args) {
    const int64_t tokens = *args->count, heads = args->heads, columns = args->weight.columns, rows = args->rows;
    if (tokens == 0) return;
    float* const inputs = reinterpret_cast<float*>(args->scratch);
    float* const products = inputs + args->capacity * heads * columns;
    Slab* const slabs = reinterpret_cast<Slab*>(products + args->capacity * heads * rows);
    const auto each_head = [&](auto body) {
        pool->run(tokens, [&](int64_t token, int) {
            for (int64_t head = 0; head < heads; ++head) {
                body(head * tokens + token, args->x + (token * heads + head) * args->x_width,
                     args->out[token] + head * args->out_width);
            }
        });
    };
    each_head([&](int64_t place, const float* x, float*) { std::copy_n(x, columns, inputs + place * columns); });
    int64_t slab_count = 0;
    for (int32_t head = 0; head < heads; ++head) {
        const int32_t end = (head + 1) * tokens;
        for (int32_t begin = head * tokens; begin < end; begin += kSlabTokens) {
            slabs[slab_count++] = {begin, std::min<int32_t>(begin + kSlabTokens, end), head};
        }
    }
    const int32_t places = tokens * heads;
    Matrix weight = args->weight;
    weight.rows = rows;
    multiply(*pool, {&places, inputs, weight, nullptr, false, nullptr, products, rows}, slabs, slab_count);
    each_head([&](int64_t place, const float* x, float* out) {
        std::copy_n(products + place * rows, rows, out);
        std::copy_n(x + columns, args->out_width - rows, out + rows);
    });
}
