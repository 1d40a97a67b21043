// A product reads its input in blocks of 32 columns, padded with zeros. The kernel that makes the
// input may prepare it too.
//
// The blocks of `tile` tokens lie side by side, as the matrix unit loads them. With ROUNDS, a block is
// 32 signed bytes, with a scale and a sum. Otherwise it keeps its type, as two runs of 16 columns: first
// each token's first run, and then each one's second.
#include "elements.h"

typedef struct {
    global uchar *blocks;
    global float *scales;
    global float *sums;
    int tile;
} Prepared;

// The loops are rolled, or they would take more registers than the kernel that ends with them.
#define PREPARE(type)                                                                                       \
    OVERLOAD float8 eight_of(global const type *row, int first, int columns) {                              \
        float8 values;                                                                                      \
        INNERMOST for (int i = 0; i < 8; i++) {                                                             \
            const float value = as_number(row[min(first + i, columns - 1)]);                                \
            values[i] = first + i < columns ? value : 0;                                                    \
        }                                                                                                   \
        return values;                                                                                      \
    }                                                                                                       \
                                                                                                            \
    OVERLOAD void prepare_block(global const type *row, int columns, int block, int token, Prepared to) {   \
        const int place = token % to.tile;                                                                  \
        const size_t first = (size_t)(token - place) * ceil_div(columns, BLOCK) + block * to.tile;          \
        Rounding rounding = {0};                                                                            \
        ROLLED for (int i = 0; ROUNDS && i < 4; i++) measure(&rounding, eight_of(row, block * BLOCK + 8 * i, columns)); \
        ROLLED for (int i = 0; i < 4; i++) {                                                                \
            const float8 values = eight_of(row, block * BLOCK + 8 * i, columns);                            \
            if (ROUNDS) {                                                                                   \
                ((global char8 *)to.blocks)[4 * (first + place) + i] = rounded(&rounding, values);          \
                continue;                                                                                   \
            }                                                                                               \
            global type *run = (global type *)to.blocks + 16 * (2 * first + i / 2 * to.tile + place);       \
            INNERMOST for (int j = 0; j < 8; j++) run[i % 2 * 8 + j] = TO(type, values[j]);                 \
        }                                                                                                   \
        if (!ROUNDS) return;                                                                                \
        const float scale = to.scales[first + place] = rounding.largest / 127 + rounding.poison;            \
        to.sums[first + place] = scale * rounding.sum;                                                      \
    }

typedef struct {
    float largest;
    float poison;  // NaN if a value is not finite, which fmax would hide
    int sum;
} Rounding;

INLINE void measure(Rounding *rounding, float8 values) {
    INNERMOST for (int i = 0; i < 8; i++) {
        rounding->largest = fmax(rounding->largest, fabs(values[i]));
        rounding->poison = fma(values[i], 0.0f, rounding->poison);
    }
}

INLINE char8 rounded(Rounding *rounding, float8 values) {
    const char8 codes = convert_char8_sat_rte(values * (rounding->largest > 0 ? 127 / rounding->largest : 0));
    INNERMOST for (int i = 0; i < 8; i++) rounding->sum += codes[i];
    return codes;
}

PREPARE(t_float32)
PREPARE(t_float16)
PREPARE(t_bfloat16)
