/* Splits the layers of recurrence.h into tasks. */
#include "drivers.h"

enum { CHANNELS_PER_TASK = 1024 };

typedef struct {
    const InstructionSet *set;
    const void *layer;
    const int32_t *history;
    _Atomic bool failed;
} RecurrentJob;

static void convolve_task(void *data, size_t task) {
    const RecurrentJob *job = data;
    const Convolution *c = job->layer;
    const int segments = job->history[0], first = task / segments * CHANNELS_PER_TASK;
    job->set->convolve(c, job->history, task % segments, first, MIN(CHANNELS_PER_TASK, c->channels - first));
}

const char *run_convolution(const InstructionSet *set, const Pool *pool, const Convolution *c, const int32_t *history) {
    const History *last = history_of(history, history[0] - 1);
    const int64_t values = (int64_t)(last->first_row + last->rows) * c->channels * c->taps;
    run_by_size(pool, convolve_task, history[0] * CEIL_DIV(c->channels, CHANNELS_PER_TASK), &(RecurrentJob){set, c, history, false}, values);
    return NULL;
}

static void delta_task(void *data, size_t task) {
    RecurrentJob *job = data;
    const DeltaRule *d = job->layer;
    const int segment = task / d->heads;
    float *scratch = malloc(history_of(job->history, segment)->rows * (logged_width(d) + d->key_dim) * sizeof(float));
    if (scratch) job->set->apply_delta_rule(d, job->history, segment, task % d->heads, scratch);
    else job->failed = true;
    free(scratch);
}

const char *run_delta_rule(const InstructionSet *set, const Pool *pool, const DeltaRule *d, const int32_t *history) {
    RecurrentJob job = {set, d, history, false};
    pool->run(pool, delta_task, history[0] * d->heads, &job);
    return job.failed ? OUT_OF_MEMORY : NULL;
}
