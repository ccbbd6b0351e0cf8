/* The table that describes a pass. It lives in device memory, so a CUDA graph depends on none of it.
 * pass_table.py writes it: a Pass, then a Row for each row, and then lists at the Pass's offsets. */
#pragma once

#include "platform.cuh"

enum {
    MOST_ROWS = 256,
    MOST_SEGMENT_ROWS = 128,
    ALL_SPANS = -1,
};

/* Which rows a value has: all of them, or those that need logits. */
enum { ALL_ROWS, WANTED_ROWS };

struct Row {
    int token, segment_at, depth;
    uint32 sees[MOST_SEGMENT_ROWS / 32]; /* a bit for itself and for each ancestor, by place in the segment */
};

struct Segment {
    int first_row, rows, past;
    int pages[1]; /* as many as it has */
};

/* One block's share of attention: a tile of a segment's rows, and one span of their positions, or ALL_SPANS.
 * A tile's spans are listed together, from 0 to the segment's last. */
struct Task {
    int first_row, span;
};

struct Pass {
    int counts[2];       /* by the kind of rows */
    int wanted_at;       /* each wanted row's place among all */
    int tasks, tasks_at;
    int moves, moves_at; /* pairs of places in the cache, from and to */
    int noise_at;        /* a Noise for each wanted row */
    int history_at;      /* as recurrence.h describes it */

    __device__ const int *list(int at) const { return (const int *)this + at; }
    __device__ const Row &row(int index) const { return ((const Row *)(this + 1))[index]; }
    __device__ const Segment &segment_of(int index) const { return *(const Segment *)list(row(index).segment_at); }
};

INLINE int page_of(const Segment &segment, int slot) { return ((const int *)&segment.pages)[slot / PAGE]; }
