// Attention of a few queries to one segment of the cache. attention.c schedules and folds these.
#pragma once

#include "attention.h"

// Queries that read the same keys. Query r sees the positions from[r] <= p < to[r]. Within a segment, both rise with r.
typedef struct {
    int count;
    const int64_t *from, *to;
    const float *queries;  // [count, query_floats(dim)]
} QueryTile;

// The strips of the positions from `base` on. Only those that some query sees may be read.
typedef struct {
    int64_t base;
    const uint8_t *strips[STRIPS];
    const uint8_t *next[STRIPS];  // those of the next segment, which are only prefetched
} Segment;

// A softmax over one segment, not yet divided by its total. Scores are in powers of two.
typedef struct {
    float peak, total;  // the total is 0 for a query that sees nothing in the segment
    float unused[14];
    float sums[];  // [dim]
} Partial;

INLINE int64_t partial_bytes(int64_t dim) { return (int64_t)sizeof(Partial) + dim * (int64_t)sizeof(float); }

INLINE Partial *partial_at(void *partials, int64_t index, int64_t dim) {
    return (Partial *)((uint8_t *)partials + index * partial_bytes(dim));
}

// A position, counted from the segment's start and kept within it.
INLINE int within(const Segment *s, int64_t position) { return (int)min(max(position - s->base, 0), SEGMENT); }

// Which lanes of the vector that starts at position `first` lie in [from, to).
INLINE vint lanes_between(int first, int from, int to) {
    return (lane_numbers() + first >= from) & (lane_numbers() + first < to);
}

// Each writes one partial for each query.
void attend_in_integers(const Attention *a, const QueryTile *tile, const Segment *s, void *partials);
void attend_in_floats(const Attention *a, const QueryTile *tile, const Segment *s, void *partials);
