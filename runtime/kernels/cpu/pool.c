/* The threads that share each operator. A pass is hundreds of short jobs, so they spin between those. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "kernels.h"

/* After so many looks, a thread yields at each one, in case it shares a core. An idle one then goes to sleep. */
enum { LOOKS_BEFORE_YIELDING = 1 << 10, LOOKS_BEFORE_SLEEP = 1 << 13 };

/* A thread takes its own tasks from the front, so that its prefetches run on into the next. Others take the last. */
typedef struct {
    _Alignas(2 * LINE) _Atomic uint64_t tasks; /* the first in the low half, and the end in the high half */
    struct Threads *threads;
    pthread_t thread;
} Share;

typedef struct Threads {
    Pool pool;
    pid_t process;
    pthread_mutex_t lock;
    pthread_cond_t woken;
    void (*task)(void *, size_t);
    void *data;
    _Alignas(2 * LINE) _Atomic uint64_t jobs;
    _Atomic int sleepers;
    _Atomic bool is_resting, is_stopping;
    _Alignas(2 * LINE) _Atomic int64_t unfinished;
    Share shares[];
} Threads;

static void wait_a_moment(int64_t looks) {
    if (looks >= LOOKS_BEFORE_YIELDING) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* A task, or -1. A job's fields are read only after this, so a thread that comes late does no harm. */
static int64_t claim(Share *share, bool is_own) {
    for (uint64_t tasks = share->tasks; (uint32_t)tasks < tasks >> 32;)
        if (atomic_compare_exchange_weak(&share->tasks, &tasks, is_own ? tasks + 1 : tasks - (1ull << 32)))
            return is_own ? (uint32_t)tasks : (tasks >> 32) - 1;
    return -1;
}

static void help(Threads *t, int64_t own) {
    int64_t done = 0;
    for (int64_t other = 0; other < t->pool.threads; other++)
        for (int64_t task; (task = claim(t->shares + (own + other) % t->pool.threads, !other)) >= 0; done++) t->task(t->data, task);
    if (done) t->unfinished -= done;
}

static void *work(void *given) {
    Share *share = given;
    Threads *t = share->threads;
    for (uint64_t seen = 0; !t->is_stopping; help(t, share - t->shares)) {
        for (int64_t looks = 0; t->jobs == seen && !t->is_resting && looks < LOOKS_BEFORE_SLEEP; looks++) wait_a_moment(looks);
        if (t->jobs == seen) {
            pthread_mutex_lock(&t->lock);
            for (t->sleepers++; t->jobs == seen;) pthread_cond_wait(&t->woken, &t->lock);
            t->sleepers--;
            pthread_mutex_unlock(&t->lock);
        }
        seen = t->jobs;
    }
    return NULL;
}

static void announce_job(Threads *t) {
    t->jobs++;
    if (t->sleepers) {
        pthread_mutex_lock(&t->lock);
        pthread_cond_broadcast(&t->woken);
        pthread_mutex_unlock(&t->lock);
    }
}

/* It waits for the tasks, not for the threads, so one that the system has put off delays nothing. */
static void run(const Pool *pool, void (*task)(void *, size_t), size_t count, void *data) {
    Threads *t = (Threads *)pool;
    t->task = task, t->data = data, t->unfinished = count;
    if (t->is_resting) t->is_resting = false;
    for (int64_t n = 0; n < pool->threads; n++)
        t->shares[n].tasks = CEIL_DIV(count * n, pool->threads) | CEIL_DIV(count * (n + 1), pool->threads) << 32;
    if (count > 1) announce_job(t);
    help(t, 0);
    for (int64_t looks = 0; t->unfinished; looks++) wait_a_moment(looks);
}

void rest_pool(const Pool *pool) { ((Threads *)pool)->is_resting = true; }

static void stop(Threads *t, int64_t started) {
    t->is_stopping = true;
    announce_job(t);
    for (int64_t n = 1; n < started; n++) pthread_join(t->shares[n].thread, NULL);
    free(t);
}

Pool *draftline_start_pool(int64_t threads) {
    Threads *t = aligned_alloc(_Alignof(Threads), sizeof(Threads) + threads * sizeof(Share));
    if (!t) return NULL;
    *t = (Threads){{run, threads}, getpid(), PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, .is_resting = true};
    for (int64_t n = 0; n < threads; n++) t->shares[n] = (Share){.threads = t};
    sigset_t all, before; /* signals are for the program's own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int64_t started = 1;
    while (started < threads && !pthread_create(&t->shares[started].thread, NULL, work, t->shares + started)) started++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (started == threads) return &t->pool;
    stop(t, started);
    return NULL;
}

void draftline_stop_pool(Pool *pool) {
    Threads *t = (Threads *)pool;
    if (t->process == getpid()) stop(t, pool->threads); /* a forked child has none of the threads */
}
