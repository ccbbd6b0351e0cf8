/* Chooses an instruction set at run time. */
#include "kernels.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

extern const InstructionSet portable_kernels, avx2_kernels, avx512_kernels, neon_kernels, neon_i8mm_kernels;

const InstructionSet *find_instruction_set(int64_t rank) {
    const InstructionSet *usable[3];
    int64_t count = 0;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl"))
        usable[count++] = &avx512_kernels;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        usable[count++] = &avx2_kernels;
#elif defined(__aarch64__) && defined(__linux__)
    const bool has_dots = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
    if (has_dots && getauxval(AT_HWCAP2) & HWCAP2_I8MM) usable[count++] = &neon_i8mm_kernels;
    if (has_dots) usable[count++] = &neon_kernels;
#endif
    usable[count++] = &portable_kernels;
    return rank >= 0 && rank < count ? usable[rank] : NULL;
}

const char *draftline_instruction_set(int64_t rank) {
    const InstructionSet *set = find_instruction_set(rank);
    return set ? set->name : NULL;
}
