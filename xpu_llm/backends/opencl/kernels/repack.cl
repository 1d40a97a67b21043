// Converts a matrix from the CPU's layout (cpu/csrc/layout.h) to ours (packing.py).
// A work-item writes one word of a panel. All sizes are in halves, of two bytes.
#include "elements.h"

#define CPU_PANEL 32
#define PANEL 16

// A float matrix counts as one group with no header.
kernel void repack(global const ushort *source, int groups, int header_size, int code_size, int flipped,
                   global ushort2 *words, int code_words, global ushort2 *headers, int header_words) {
    const size_t panel = get_group_id(1);
    int word = get_group_id(0) * ITEMS + get_local_id(0);
    const bool is_header = word >= PANEL * code_words;
    if (is_header) word -= PANEL * code_words;
    if (is_header && word >= PANEL * header_words) return;

    const int piece = is_header ? HEADER_PIECE : CODE_PIECE;
    const int size = is_header ? header_size : code_size, lane = is_header ? 1 : LANE;
    const size_t row = panel * PANEL + word / piece % PANEL;
    const int first = word / (piece * PANEL) * piece + word % piece;
    const int group_size = CPU_PANEL * (header_size + code_size);
    source += row / CPU_PANEL * groups * group_size + (is_header ? 0 : CPU_PANEL * header_size);
    ushort halves[2];
    INNERMOST for (int i = 0; i < 2; i++) {
        const int group = (2 * first + i) / size, own = (2 * first + i) % size;
        const int at = (own / lane * CPU_PANEL + row % CPU_PANEL) * lane + own % lane;
        halves[i] = group < groups ? source[group * group_size + at] ^ (is_header ? 0 : flipped) : 0;
    }
    if (is_header) headers[panel * PANEL * header_words + word] = (ushort2)(halves[0], halves[1]);
    else words[panel * PANEL * code_words + word] = (ushort2)(halves[0], halves[1]);
}
