// What Python cannot find out about the processor by itself.
#ifdef __x86_64__
#include <cpuid.h>

#include "ort_abi.h"

// It uses the registers of AVX2, so a system that runs that needs nothing more.
EXPORT int genloop_has_avx_vnni(void) {
    unsigned eax, ebx, ecx, edx;
    if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || eax < 1) return 0;  // eax is the last subleaf
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 4 & 1;
}
#endif
