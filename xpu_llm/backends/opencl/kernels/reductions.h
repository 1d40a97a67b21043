// Reductions over a work-group of ITEMS, in one order. Every work-item must call them, and gets the result.
#include "elements.h"

#define SHARED_FLOATS (ITEMS + ITEMS / 16)

#define REDUCTION(name, combine)                                                          \
    INLINE float name(float value, local float *shared) {                                 \
        const int item = get_local_id(0);                                                 \
        shared[item] = value;                                                             \
        barrier(CLK_LOCAL_MEM_FENCE);                                                     \
        if (item < ITEMS / 16) {                                                          \
            UNROLLED for (int i = 1; i < 16; i++) value = combine(value, shared[item + i * (ITEMS / 16)]); \
            shared[ITEMS + item] = value;                                                 \
        }                                                                                 \
        barrier(CLK_LOCAL_MEM_FENCE);                                                     \
        value = shared[ITEMS];                                                            \
        UNROLLED for (int i = 1; i < ITEMS / 16; i++) value = combine(value, shared[ITEMS + i]); \
        return value;                                                                     \
    }

INLINE float plus(float a, float b) { return a + b; }

REDUCTION(group_sum, plus)
REDUCTION(group_max, fmax)
REDUCTION(group_min, fmin)
