// The inner loop of matmul.h: a few rows of activations against a run of one panel's blocks.
#pragma once

#include "quantize.h"

#define PANEL (2 * LANES)
#define PAIR_BYTES (2 * VECTOR_BYTES)
#define PREFETCH_BLOCKS 8
#define FULL_PACE 32  // divides the bytes of every part of a block

typedef struct {
    int64_t bits, depth, zero_shifts;
} Format;

// Where a block is. Its codes are dealt out over planes, a pair of vectors to each in turn.
typedef struct {
    const uint8_t *header, *codes;
    int64_t plane_bytes;
} Cursor;

INLINE int64_t header_bytes(Format f) { return f.bits == 32 ? 0 : (1 + f.zero_shifts) * VECTOR_BYTES; }
INLINE int64_t code_pairs(Format f) { return f.depth * f.bits / 32; }
INLINE int64_t planes(Format f) { return code_pairs(f) < 4 ? code_pairs(f) : 4; }
INLINE int64_t plane_share(Format f) { return code_pairs(f) / planes(f) * PAIR_BYTES; }

INLINE Cursor advanced(Cursor w, Format f, int64_t blocks) {
    return (Cursor){w.header + blocks * header_bytes(f), w.codes + blocks * plane_share(f), w.plane_bytes};
}

INLINE void prefetch_block(Cursor w, Format f) {
    __builtin_prefetch(w.header);
    if (header_bytes(f) > LINE) __builtin_prefetch(w.header + LINE);
    FOR_UNROLLED (int plane = 0; plane < planes(f); plane++)
        FOR_UNROLLED (int at = 0; at < plane_share(f); at += LINE)
            __builtin_prefetch(w.codes + plane * w.plane_bytes + at);
}

// Where many rows meet the same weights, the nibbles are first spread out to a byte each: a pair of vectors for every
// four inputs, block after block. Those of int8 give two such runs, the high nibbles and then the low ones.
INLINE int can_spread(Format f) { return f.bits == 4 || (f.bits == 8 && DOT_BITS == 4); }
INLINE int64_t spread_bytes(Format f) { return 2 * code_pairs(f) * PAIR_BYTES; }

void spread_blocks(Cursor w, Format f, int64_t blocks, uint8_t *spread);

// A tile that reads stored codes also asks memory for later ones. It starts `lead` blocks ahead, and goes on by
// pace / FULL_PACE of a block for each that it multiplies.
typedef struct {
    Cursor weights;
    int64_t lead, pace;
    const uint8_t *spread;   // if the tile is for spread codes
    const void *x;           // the first row's first block
    int64_t stride, blocks;  // blocks from one row to the next, and blocks to multiply
    vfloat (*sums)[2];       // for each row, added to
} TileArgs;

typedef void Tile(const TileArgs *);

// How a tile takes its codes: as they are stored, spread out, or as whole bytes against narrow activations.
enum Way { STORED, SPREAD, NARROW };

// The tiles for a format, by number of rows less one.
Tile *const *tiles_for(Format f, enum Way way);
Tile *const *dense_tiles(void);  // for 32 bits, where a block of activations is 32 floats
