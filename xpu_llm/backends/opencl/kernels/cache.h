// The cache of plain_cache.py. Its heads are the keys', and then the values'.
#include "elements.h"

#define HEAD_ELEMENTS(slots) ((size_t)(slots) * (HEAD_DIM + (SCALED ? sizeof(t_bfloat16) : 0)))
#define SCALES_OF(head, slots) ((global t_bfloat16 *)((head) + (size_t)(slots) * HEAD_DIM))
