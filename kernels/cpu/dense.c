// The tiles for float32 weights. A pair of vectors holds one input, and a block has no header.
#include "tile.h"

INLINE void multiply(const TileArgs *args, int rows) {
    const Format f = {32, BLOCK_DEPTH, 0};
    const int64_t stride = args->stride * BLOCK_DEPTH;
    const float *x = args->x;
    Cursor w = args->weights;
    const uint8_t *ahead = advanced(w, f, args->lead).codes;
    const int64_t step = PAIR_BYTES / FULL_PACE * args->pace;
    vfloat sums[TILE_ROWS][2];
    FOR_UNROLLED (int r = 0; r < rows; r++) sums[r][0] = args->sums[r][0], sums[r][1] = args->sums[r][1];
    // A plane's pairs follow one another, so block boundaries do not matter here.
    for (int64_t turn = 0; turn < args->blocks * BLOCK_DEPTH / planes(f);
         turn++, x += planes(f), w.codes += PAIR_BYTES, ahead += step) {
        FOR_UNROLLED (int plane = 0; plane < planes(f); plane++) {
            const float *pair = (const float *)(w.codes + plane * w.plane_bytes);
            FOR_UNROLLED (int at = 0; at < PAIR_BYTES; at += LINE)
                __builtin_prefetch(ahead + plane * w.plane_bytes + at);
            vfloat left = load(pair), right = load(pair + LANES);
            FOR_UNROLLED (int r = 0; r < rows; r++) {
                sums[r][0] = vfma(splat(x[r * stride + plane]), left, sums[r][0]);
                sums[r][1] = vfma(splat(x[r * stride + plane]), right, sums[r][1]);
            }
        }
    }
    FOR_UNROLLED (int r = 0; r < rows; r++) args->sums[r][0] = sums[r][0], args->sums[r][1] = sums[r][1];
}

#define EACH_ROWS(F) F(1) F(2) F(3) F(4) F(5) F(6) F(7) F(8)
#define DEFINE(rows)                                 \
    static void tile_##rows(const TileArgs *args) {  \
        if (rows <= TILE_ROWS) multiply(args, rows); \
    }
#define LIST(rows) tile_##rows,

EACH_ROWS(DEFINE)

Tile *const *dense_tiles(void) {
    static Tile *const tiles[] = {EACH_ROWS(LIST)};
    return tiles;
}
