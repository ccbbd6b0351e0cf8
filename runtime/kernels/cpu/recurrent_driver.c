/* Splits a layer of recurrence.h into a task for each part of each segment. */
#include "drivers.h"

typedef struct {
    const InstructionSet *set;
    const Recurrent *recurrent;
    const int32_t *history;
    _Atomic bool failed;
} RecurrentJob;

static void recur_task(void *data, size_t task) {
    RecurrentJob *job = data;
    const Recurrent *r = job->recurrent;
    const int segment = task / r->parts;
    float *scratch = malloc(history_of(job->history, segment)->rows * 2 * CEIL_DIV(r->log_size, r->parts) * sizeof(float));
    if (scratch) job->set->recur(r, job->history, segment, task % r->parts, scratch);
    else job->failed = true;
    free(scratch);
}

const char *run_recurrent(const InstructionSet *set, const Pool *pool, const Recurrent *r, const int32_t *history, int64_t rows) {
    RecurrentJob job = {set, r, history, false};
    run_by_size(pool, recur_task, history[0] * r->parts, &job, rows * (r->state_size + r->log_size));
    return job.failed ? OUT_OF_MEMORY : NULL;
}
