// Lets a processor without AVX-VNNI run the real library for it, on Linux. The handler of the illegal-instruction
// signal decodes vpdpbusd and vpdpwssd, and computes them on the saved registers.
#define _GNU_SOURCE
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

enum { VPDPBUSD = 0x50, VPDPWSSD = 0x52 };
enum { LOW_HALVES = 160, PRESENT = 512, HIGH_HALVES = 576 };  // offsets in the area that XSAVE writes

typedef union {
    uint8_t bytes[32];
    int8_t signed_bytes[32];
    int16_t shorts[16];
    uint32_t lanes[8];
} Vector;


static Vector read_register(const uint8_t *area, int number) {
    Vector x;
    memcpy(x.bytes, area + LOW_HALVES + 16 * number, 16);
    memcpy(x.bytes + 16, area + HIGH_HALVES + 16 * number, 16);
    return x;
}

static int64_t general(const mcontext_t *context, int number) {
    static const int names[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    return context->gregs[names[number]];
}

// The memory operand of the instruction at `code`. `*end` starts behind its ModRM byte, and ends behind all of it.
static const void *address(const mcontext_t *context, const uint8_t *code, const uint8_t **end) {
    const int mode = code[4] >> 6, has_index = (code[4] & 7) == 4;
    int base = code[4] & 7;
    int64_t at = 0;
    if (has_index) {
        const int sib = *(*end)++, index = (sib >> 3 & 7) + (code[1] & 0x40 ? 0 : 8);
        if (index != 4) at = general(context, index) * (1 << (sib >> 6));
        base = sib & 7;
    }
    const int has_base = mode || base != 5;
    if (has_base) at += general(context, base + (code[1] & 0x20 ? 0 : 8));
    if (mode == 1) at += (int8_t)*(*end)++;
    if (mode == 2 || !has_base) {
        int32_t displacement;
        memcpy(&displacement, *end, 4);
        at += displacement, *end += 4;
    }
    return (const void *)(has_base || has_index ? at : at + (int64_t)*end);
}

// Runs the next instruction, if it is one of the two.
static int step(mcontext_t *context) {
    const uint8_t *code = (const uint8_t *)context->gregs[REG_RIP], *end = code + 5;
    if (code[0] != 0xc4 || (code[1] & 31) != 2 || (code[2] & 0x83) != 1) return 0;
    if (code[3] != VPDPBUSD && code[3] != VPDPWSSD) return 0;
    uint8_t *area = (uint8_t *)context->fpregs;
    const int target = (code[4] >> 3 & 7) + (code[1] & 0x80 ? 0 : 8), lanes = code[2] & 4 ? 8 : 4;
    Vector sums = read_register(area, target), a = read_register(area, ~code[2] >> 3 & 15), b = {0};
    if (code[4] >> 6 == 3)
        b = read_register(area, (code[4] & 7) + (code[1] & 0x20 ? 0 : 8));
    else
        memcpy(&b, address(context, code, &end), 4 * lanes);
    if (code[3] == VPDPBUSD)
        for (int i = 0; i < 32; i++) sums.lanes[i / 4] += a.bytes[i] * b.signed_bytes[i];
    else
        for (int i = 0; i < 16; i++) sums.lanes[i / 2] += a.shorts[i] * b.shorts[i];
    if (lanes == 4) memset(sums.bytes + 16, 0, 16);
    memcpy(area + LOW_HALVES + 16 * target, sums.bytes, 16);
    memcpy(area + HIGH_HALVES + 16 * target, sums.bytes + 16, 16);
    context->gregs[REG_RIP] = (greg_t)end;
    return 1;
}

static void handle(int number, siginfo_t *information, void *data) {
    mcontext_t *context = &((ucontext_t *)data)->uc_mcontext;
    uint8_t *area = (uint8_t *)context->fpregs;
    if (!(area[PRESENT] & 2)) memset(area + LOW_HALVES, 0, 256);  // registers that are all zero may not be saved
    if (!(area[PRESENT] & 4)) memset(area + HIGH_HALVES, 0, 256);
    area[PRESENT] |= 6;
    int64_t count = 0;
    while (step(context)) count++;
    if (!count) signal(SIGILL, SIG_DFL);  // it is some other instruction, which now ends the process
}


void start_emulating(void) {
    sigaction(SIGILL, &(struct sigaction){.sa_sigaction = handle, .sa_flags = SA_SIGINFO}, 0);
}
