// Attention in which every query sees every key, with no cache to write. A query's result has the same bits whichever
// others come with it, on any number of threads.
#pragma once

#include "attention.h"

#define MAX_UNMASKED_DIM 128

typedef struct {
    int64_t batch, tokens, frames, heads, dim;  // each of a batch's items has `tokens` queries and `frames` keys
    int64_t rounded;                            // whether the products may be taken in 16-bit integers
    float scale;
    Columns q, k, v;
    float *y;  // [batch, tokens, heads * dim]
} Unmasked;

// From flash.c, for many queries. Keys and values are [batch, frames, heads * dim], and are repacked first.
int64_t flash_scratch_bytes(const Unmasked *u);
void flash_run(Worker *worker, const Unmasked *u, void *scratch);

// From cross.c, for a few. Keys and values are [batch, heads, frames, dim], and are read once, where they lie.
// `dim` is a multiple of 16.
void cross_run(Worker *worker, const Unmasked *u);
