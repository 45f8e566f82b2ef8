// Runs a kernel's threads as fibers, one at a time. A thread runs on until it shuffles, meets a barrier or
// ends.

#undef _FORTIFY_SOURCE  // it forbids jumps between stacks
#include <setjmp.h>
#include <ucontext.h>

struct Dimension {
    unsigned x;
};
Dimension threadIdx, blockIdx, blockDim, gridDim;

namespace {

const int WARP = 32, MOST_THREADS = 1024, STACK_BYTES = 1 << 17;
enum Pause { SHUFFLE, BARRIER, END };

struct Fiber {
    jmp_buf place;
    Pause pause;
    unsigned turn, offered[2];
} fibers[MOST_THREADS];
char stacks[MOST_THREADS][STACK_BYTES];
jmp_buf scheduler;
void (*kernel)(void**, int);
void** arguments;
int rows;

void pause(Pause why) {
    fibers[threadIdx.x].pause = why;
    if (!_setjmp(fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
}

Pause resume(unsigned thread) {
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) _longjmp(fibers[thread].place, 1);
    return fibers[thread].pause;
}

void live() {
    for (;;) {
        pause(END);
        fibers[threadIdx.x].turn = 0;
        kernel(arguments, rows);
    }
}

void start_fiber(unsigned thread) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[thread], 0, STACK_BYTES};
    makecontext(&context, live, 0);
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) setcontext(&context);
}

// Returns how many threads wait at the barrier, or -1 if only some of them came to a shuffle.
int run_warp(unsigned warp, bool backwards) {
    for (;;) {
        int counts[3] = {};
        for (int lane = 0; lane < WARP; lane++)
            counts[resume(warp * WARP + (backwards ? WARP - 1 - lane : lane))]++;
        if (counts[SHUFFLE] < WARP) return counts[SHUFFLE] ? -1 : counts[BARRIER];
    }
}

bool run_block(bool backwards) {
    for (unsigned warps = blockDim.x / WARP;;) {
        unsigned waiting = 0;
        for (unsigned warp = 0; warp < warps; warp++) {
            int count = run_warp(backwards ? warps - 1 - warp : warp, backwards);
            if (count < 0) return false;
            waiting += count;
        }
        if (waiting < blockDim.x) return waiting == 0;
    }
}

}  // namespace

void __syncthreads() { pause(BARRIER); }

unsigned shuffle_bits(unsigned bits, unsigned lane) {
    unsigned own = threadIdx.x, turn = fibers[own].turn++ % 2;
    fibers[own].offered[turn] = bits;
    pause(SHUFFLE);
    return fibers[own / WARP * WARP + lane].offered[turn];
}

// False if threads disagreed about a shuffle or a barrier, which a GPU leaves undefined.
extern "C" bool
launch(void (*entry)(void**, int), void** buffers, int batch_rows, int blocks, int threads, bool backwards) {
    kernel = entry, arguments = buffers, rows = batch_rows, gridDim.x = blocks, blockDim.x = threads;
    static bool ready = false;
    for (int thread = 0; thread < MOST_THREADS && !ready; thread++) start_fiber(thread);
    ready = true;
    for (int block = 0; block < blocks && ready; block++) {
        blockIdx.x = backwards ? blocks - 1 - block : block;
        ready = run_block(backwards);
    }
    return ready;
}
