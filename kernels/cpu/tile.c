#include "tile.h"

enum Part { ALL_BITS, HIGH_NIBBLES, LOW_NIBBLES };  // of int8 codes

// The codes of four inputs, a byte each, for the left or the right half of the panel.
INLINE vint codes_at(Cursor w, const uint8_t *spread, Format f, enum Part part, int input, int side, enum Way way) {
    if (way == SPREAD)
        return load_int(spread + (input + (part == LOW_NIBBLES) * f.depth) / 4 * PAIR_BYTES + side * VECTOR_BYTES);
    int64_t pair = input * f.bits / 32;
    vint word =
        load_int(w.codes + pair % planes(f) * w.plane_bytes + pair / planes(f) * PAIR_BYTES + side * VECTOR_BYTES);
    if (f.bits == 8 && part == ALL_BITS) return DOT_IS_SIGNED ? (vint)((vbyte)word ^ 128) : word;
    return (vint)((f.bits == 4 ? input % 8 : part == HIGH_NIBBLES) ? (vbyte)word >> 4 : (vbyte)word & 15);
}

// One block's integer dots with a part of the codes, less that part's share of the usual zero point:
// code - 128 = 16 * (high - 8) + low.
INLINE void dot_block(vint dots[][2], Cursor w, const uint8_t *spread, Format f, enum Part part, const Block *x,
                      int64_t stride, int rows, enum Way way) {
    const int has_offset = part != LOW_NIBBLES && !(f.bits == 8 && DOT_IS_SIGNED);
    Words words[TILE_ROWS];
    FOR_UNROLLED (int r = 0; r < rows; r++)
        dots[r][0] = dots[r][1] = has_offset ? splat_word(&x[r * stride].offset) : (vint){0};
    FOR_UNROLLED (int input = 0; input < f.depth; input += 4) {
        vint left = codes_at(w, spread, f, part, input, 0, way), right = codes_at(w, spread, f, part, input, 1, way);
        FOR_UNROLLED (int r = 0; r < rows; r++) {
            if (input % 16 == 0) words[r] = load_words(x[r * stride].codes + input);
            vint four = splat_word_at(words[r], input % 16 / 4);
            dots[r][0] = way == NARROW ? byte_dot_add(dots[r][0], left, four) : dot_add(dots[r][0], left, four);
            dots[r][1] = way == NARROW ? byte_dot_add(dots[r][1], right, four) : dot_add(dots[r][1], right, four);
        }
        if (rows > 2) IN_ORDER;
    }
    if (way == NARROW) return;
    FOR_UNROLLED (int r = 0; r < rows; r++)
        FOR_UNROLLED (int v = 0; v < 2; v++) dots[r][v] = dot_total(dots[r][v], part == HIGH_NIBBLES ? 16 : 1);
}

INLINE void multiply(const TileArgs *args, int rows, Format f, enum Way way) {
    const int64_t stride = args->stride;
    const int split = f.bits > DOT_BITS && way != NARROW, in_registers = 5 * rows + 6 <= REGISTERS;
    const uint8_t *spread = args->spread;
    const int64_t pace = args->pace;
    Cursor w = args->weights, ahead = advanced(w, f, args->lead);
    vfloat own[TILE_ROWS][2], (*sums)[2] = in_registers ? own : args->sums;
    if (in_registers)
        FOR_UNROLLED (int r = 0; r < rows; r++) own[r][0] = args->sums[r][0], own[r][1] = args->sums[r][1];

    for (const Block *x = args->x, *end = x + args->blocks; x < end;
         x++, w = advanced(w, f, 1), spread += spread_bytes(f)) {
        if (way != SPREAD) prefetch_block(ahead, f);
        ahead.header += header_bytes(f) / FULL_PACE * pace;
        ahead.codes += plane_share(f) / FULL_PACE * pace;
        vint dots[TILE_ROWS][2], low[TILE_ROWS][2];
        if (split) dot_block(low, w, spread, f, LOW_NIBBLES, x, stride, rows, way);
        dot_block(dots, w, spread, f, split ? HIGH_NIBBLES : ALL_BITS, x, stride, rows, way);
        const vfloat scales[2] = {load_half(w.header), load_half(w.header + VECTOR_BYTES / 2)};
        FOR_UNROLLED (int r = 0; r < rows; r++) {
            const float scale = x[r * stride].scale, sum = x[r * stride].sum;
            FOR_UNROLLED (int v = 0; v < 2; v++) {
                vfloat dot = dot_to_float(split ? dots[r][v] + low[r][v] : dots[r][v]);
                if (f.zero_shifts) dot = vfma(load_half(w.header + (2 + v) * VECTOR_BYTES / 2), splat(sum), dot);
                sums[r][v] = vfma(dot, scales[v] * scale, sums[r][v]);
            }
        }
    }
    if (in_registers)
        FOR_UNROLLED (int r = 0; r < rows; r++) args->sums[r][0] = own[r][0], args->sums[r][1] = own[r][1];
}

INLINE void spread_block(Cursor w, Format f, uint8_t *spread) {
    prefetch_block(advanced(w, f, 2 * PREFETCH_BLOCKS), f);
    FOR_UNROLLED (int input = 0; input < f.depth * f.bits / 4; input += 4) {
        enum Part part = f.bits == 4 ? ALL_BITS : input < f.depth ? HIGH_NIBBLES : LOW_NIBBLES;
        FOR_UNROLLED (int side = 0; side < 2; side++) {
            vint codes = codes_at(w, NULL, f, part, input % (int)f.depth, side, STORED);
            memcpy(spread + input / 4 * PAIR_BYTES + side * VECTOR_BYTES, &codes, VECTOR_BYTES);
        }
    }
}

void spread_blocks(Cursor w, Format f, int64_t blocks, uint8_t *spread) {
    for (; blocks--; w = advanced(w, f, 1), spread += spread_bytes(f)) {
        if (f.depth == 16)
            f.bits == 4 ? spread_block(w, (Format){4, 16, f.zero_shifts}, spread)
                        : spread_block(w, (Format){8, 16, f.zero_shifts}, spread);
        else
            f.bits == 4 ? spread_block(w, (Format){4, 32, f.zero_shifts}, spread)
                        : spread_block(w, (Format){8, 32, f.zero_shifts}, spread);
    }
}

// A specialization for each format and number of rows, so that every loop above unrolls into registers.
#define NAME(rows, bits, depth, shifts, way) tile_##rows##_##bits##_##depth##_##shifts##_##way
#define DEFINE(rows, bits, depth, shifts, way)                                                         \
    static void NAME(rows, bits, depth, shifts, way)(const TileArgs *args) {                           \
        const Format f = {bits, depth, shifts};                                                        \
        if (rows <= TILE_ROWS && (way == STORED || (way == SPREAD ? can_spread(f) : bits > DOT_BITS))) \
            multiply(args, rows, f, way);                                                              \
    }
#define LIST(...) NAME(__VA_ARGS__),
#define EACH_ROWS(F, ...) \
    F(1, __VA_ARGS__)     \
    F(2, __VA_ARGS__)     \
    F(3, __VA_ARGS__) F(4, __VA_ARGS__) F(5, __VA_ARGS__) F(6, __VA_ARGS__) F(7, __VA_ARGS__) F(8, __VA_ARGS__)
#define EACH_BITS(F, ...) EACH_ROWS(F, 4, __VA_ARGS__) EACH_ROWS(F, 8, __VA_ARGS__)
#define EACH_DEPTH(F, ...) EACH_BITS(F, 16, __VA_ARGS__) EACH_BITS(F, 32, __VA_ARGS__)
#define EACH_SHIFTS(F, way) EACH_DEPTH(F, 0, way) EACH_DEPTH(F, 1, way)
#define EACH_TILE(F) EACH_SHIFTS(F, STORED) EACH_SHIFTS(F, SPREAD) EACH_SHIFTS(F, NARROW)

EACH_TILE(DEFINE)

Tile *const *tiles_for(Format f, enum Way way) {
    static Tile *const tiles[] = {EACH_TILE(LIST)};
    return tiles + 8 * ((f.bits == 8) + 2 * (f.depth == 32) + 4 * f.zero_shifts + 8 * way);
}
