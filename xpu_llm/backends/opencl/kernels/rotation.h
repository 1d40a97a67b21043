// Prepares the input of a rotated format, in groups of NEXT_GROUP columns: the column scales, the Hadamard
// transform, and bytes with one scale. The blocks lie as in prepared.h, but `scales` has a pair for each group:
// its scale, and the offset that turns a product with steps from the lowest level into one with the levels.
//
// No work-item has the registers for a group, so a TEAM of neighbours shares it through local memory.
#include "prepared.h"

#if NEXT_GROUP

#define TEAM (NEXT_GROUP / 8)
#define TEAMS ((ITEMS < 256 ? ITEMS : 256) / TEAM)  // that work at once
// A loop over groups adds this anew in each turn. Intel's CPU runtime loses a work-item's own counter at the barriers.
#define OWN_TEAM ((int)get_local_id(0) / TEAM)

typedef struct {
    float8 values[TEAMS * TEAM];
    float largest[TEAMS * TEAM];
    int sums[TEAMS * TEAM];
} Exchange;

// A work-item starts with every TEAM-th column of the group.
#define SCALED_EIGHT(type)                                                                                           \
    OVERLOAD float8 scaled_eight(global const type *row, global const float *column_scales, int columns, int group) { \
        float8 values;                                                                                               \
        INNERMOST for (int i = 0; i < 8; i++) {                                                                      \
            const int column = group * NEXT_GROUP + i * TEAM + get_local_id(0) % TEAM, held = min(column, columns - 1); \
            const float value = as_number(row[held]) * column_scales[held];                                          \
            values[i] = column < columns ? value : 0;                                                                \
        }                                                                                                            \
        return values;                                                                                               \
    }

SCALED_EIGHT(t_float32)
SCALED_EIGHT(t_float16)
SCALED_EIGHT(t_bfloat16)

INLINE float8 hadamard_of_eight(float8 values) {
    INNERMOST for (int round = 0; round < 3; round++) values = (float8)(values.even + values.odd, values.even - values.odd);
    return values;
}

// Every work-item must call it. `zero` is the step that stands for a weight of zero.
INLINE void prepare_group(bool is_wanted, float8 values, int columns, int group, int token, float zero, Prepared to,
                          local Exchange *exchange) {
    const int item = get_local_id(0), member = item % TEAM, leader = item - member;
    is_wanted &= item < TEAMS * TEAM;
    if (is_wanted) {
        values = hadamard_of_eight(values);
        INNERMOST for (int i = 0; i < 8; i++) ((local float *)(exchange->values + leader))[i * TEAM + member] = values[i];
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    // It goes on with eight columns that lie together. Any that is not finite has reached them all.
    Rounding rounding = {0};
    if (is_wanted) {
        values = exchange->values[item];
        if (TEAM == 16) values = fma(values, (float8)(item % 2 ? -1.0f : 1.0f), exchange->values[item ^ 1]);
        values = hadamard_of_eight(values);
        measure(&rounding, values);
        exchange->largest[item] = rounding.largest;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    const int place = token % to.tile;
    const size_t first = (size_t)(token - place) * ceil_div(columns, NEXT_GROUP) + group * to.tile;
    if (is_wanted) {
        INNERMOST for (int i = 0; i < TEAM; i++) rounding.largest = fmax(rounding.largest, exchange->largest[leader + i]);
        const size_t block = first * (NEXT_GROUP / BLOCK) + member / 4 * to.tile + place;
        ((global char8 *)to.blocks)[4 * block + member % 4] = rounded(&rounding, values);
        exchange->sums[item] = rounding.sum;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    if (is_wanted && member == 0) {
        INNERMOST for (int i = 1; i < TEAM; i++) rounding.sum += exchange->sums[item + i];
        const float unit = (TEAM == 16 ? M_SQRT1_2_F : 1) / (8 * 127);  // which makes the transform orthonormal
        const float scale = rounding.largest * unit + rounding.poison;
        ((global float2 *)to.scales)[first + place] = (float2)(scale, scale * (-zero * rounding.sum));
    }
}

#endif
