/* What the drivers share. Each splits an operator into tasks for the thread pool. */
#pragma once

#include <stdlib.h>

#include "kernels.h"

/* Below this many values, waking the pool costs more than it saves. */
enum { PARALLEL_VALUES = 1 << 14 };

#define OUT_OF_MEMORY "out of memory"

INLINE void run_by_size(const Pool *pool, void (*task)(void *, size_t), size_t count, void *data, int64_t values) {
    if (values >= PARALLEL_VALUES) pool->run(pool, task, count, data);
    else for (size_t i = 0; i < count; i++) task(data, i);
}
