#include "weights.h"

// A work-item decodes one block of a token's row.
kernel void embed(global const int *token_ids, global const uint *words, global const Headers *headers, int rows,
                  int columns, int first, float scale, global out_t *out, int out_stride) {
    local Entry table[TABLE_SIZE];
    fill_table(table);
    const int token = get_group_id(0), wanted = token_ids[token] - first;
    const int block = get_group_id(1) * ITEMS + get_local_id(0);
    if (wanted < 0 || wanted >= rows || block * BLOCK >= columns) return;
    const Block own = load_block(row_of(words, headers, wanted, columns), block);
    out += (size_t)token * out_stride + block * BLOCK;
    UNROLLED for (int i = 0; i < BLOCK; i++) {
        const float weight = level_of(own, i, table) * UNIT * scale_of(own, i * PARTS / BLOCK);
        if (block * BLOCK + i < columns) out[i] = TO(out_t, (MINIMUMS ? weight + minimum_of(own, i * PARTS / BLOCK) : weight) * scale);
    }
}
