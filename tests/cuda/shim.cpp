// Runs a kernel's threads as fibers, one at a time. A thread runs on until it shuffles, meets a barrier or
// ends.

#include <ucontext.h>

struct Dimension {
    unsigned x;
};
Dimension threadIdx, blockIdx, blockDim, gridDim;

namespace {

// Stacks a power of two apart would all share a few sets of the cache.
const int WARP = 32, MOST_THREADS = 1024, STACK_BYTES = (1 << 17) + 4096 + 448;
enum Pause { SHUFFLE, BARRIER, END };

struct Fiber {
    void* place[5];
    Pause pause;
    unsigned turn, offered[2];
} fibers[MOST_THREADS];
char stacks[MOST_THREADS][STACK_BYTES];
void* scheduler[5];
void (*kernel)(void**, int);
void** arguments;
int rows;

// The compiler's own jump saves three words, and may not be in the function that it returns to. `noipa` also
// stops a caller from assuming that memory is unchanged after it.
[[gnu::noipa]] void jump(void** place) { __builtin_longjmp(place, 1); }

[[gnu::noipa]] void pause(Pause why) {
    fibers[threadIdx.x].pause = why;
    if (!__builtin_setjmp(fibers[threadIdx.x].place)) jump(scheduler);
}

[[gnu::noipa]] Pause resume(unsigned thread) {
    threadIdx.x = thread;
    if (!__builtin_setjmp(scheduler)) jump(fibers[thread].place);
    return fibers[thread].pause;
}

void live() {
    for (;;) {
        pause(END);
        fibers[threadIdx.x].turn = 0;
        kernel(arguments, rows);
    }
}

[[gnu::noipa]] void start_fiber(unsigned thread) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[thread], 0, STACK_BYTES};
    makecontext(&context, live, 0);
    threadIdx.x = thread;
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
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
