// The GPU's twins of `codes.py` and `tree.py`. A block of threads takes a block of values.

typedef long long Index;
typedef unsigned char Byte;
#define INLINE __device__ __forceinline__

const int BLOCK = 256, WARP = 32;
const float LAST_MIDPOINT = 1 - 0.45 / 64;

INLINE Index blocks_in(Index length) { return (length + BLOCK - 1) / BLOCK; }
INLINE Index thread_number() { return (Index)blockIdx.x * BLOCK + threadIdx.x; }

INLINE Byte code_of(float signed_share) {
    float share = fabsf(signed_share), cells = 64;
    if (share < 1e-4f) share *= 1e4f, cells /= 16;
    if (share < 1e-2f) share *= 1e2f, cells /= 4;
    if (share < 1e-1f) share *= 1e1f, cells /= 2;
    float code = cells * ((share + 0.8f) * float(1 / 0.9));
    return int(code < 127 ? code : 127) | __float_as_uint(signed_share) >> 24 & 128;
}

INLINE float value_of(Byte code) {
    unsigned middle = __float_as_uint(2 * (code & 127) + 1);
    float value = (__uint_as_float(middle & 0x7FFFFF | 0x3F800000) * 9 - 8) * float(1e-7 / (1 - 0.45 / 64));
    if (middle & 4 << 23) value *= 1e4f;
    if (middle & 2 << 23) value *= 1e2f;
    if (middle & 1 << 23) value *= 1e1f;
    if (!(code & 127)) value = 0;
    return code & 128 ? -value : value;
}

// As integers, so that a NaN becomes the scale and is not lost. The whole block must call it.
INLINE float largest_in_block(float value) {
    __shared__ unsigned of_warp[BLOCK / WARP];
    unsigned largest = __float_as_uint(value) & 0x7FFFFFFF;
    for (int gap = 1; gap < WARP; gap *= 2) {
        unsigned other = __shfl_xor_sync(0xFFFFFFFF, largest, gap);
        largest = other > largest ? other : largest;
    }
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = largest;
    __syncthreads();
    for (int warp = 0; warp < BLOCK / WARP; warp++) largest = of_warp[warp] > largest ? of_warp[warp] : largest;
    return __uint_as_float(largest);
}

INLINE float decoded(const Byte* message, Index length, Index place, int bits) {
    if (bits == 32) return ((const float*)message)[place];
    if (bits == 16) return __uint_as_float((unsigned)((const unsigned short*)message)[place] << 16);
    return value_of(message[4 * blocks_in(length) + place]) * ((const float*)message)[place / BLOCK];
}

// There are `count` values in segments of `length`, and a message for each, `stride` bytes apart.
extern "C" __global__ void __launch_bounds__(256) encode(
    Byte* messages, const float* values, float* residual, Index stride, Index count, Index length, Index skipped,
    int bits
) {
    Index segment = blockIdx.x / blocks_in(length), block = blockIdx.x % blocks_in(length);
    if (segment == skipped) return;
    Index place = block * BLOCK + threadIdx.x, at = segment * length + place;
    bool exists = place < length && at < count;
    Byte* message = messages + segment * stride;
    float value = exists ? values[at] : 0;
    if (bits == 8) {
        if (exists && residual) value += residual[at];
        float scale = largest_in_block(value), shift = scale > 1 ? 0x1p-32f : 0x1p32f;
        Byte code = code_of(value * shift * (scale != 0 ? LAST_MIDPOINT / (scale * shift) : 0));
        if (threadIdx.x == 0) ((float*)message)[block] = scale;
        if (exists) message[4 * blocks_in(length) + place] = code;
        if (exists && residual) residual[at] = value - value_of(code) * scale;
    } else if (exists && bits == 16) {
        unsigned word = __float_as_uint(value);
        ((unsigned short*)message)[place] = value != value ? 0x7FC0 : (word + 0x7FFF + (word >> 16 & 1)) >> 16;
    } else if (exists) {
        ((float*)message)[place] = value;
    }
}

extern "C" __global__ void __launch_bounds__(256) decode(
    float* values, const Byte* messages, Index stride, Index count, Index length, int bits
) {
    Index at = thread_number();
    if (at < count) values[at] = decoded(messages + at / length * stride, length, at % length, bits);
}

extern "C" __global__ void __launch_bounds__(256) add_messages(
    float* values, const Byte* messages, Index stride, Index count, Index length, Index ranks, Index skipped, int bits
) {
    Index at = thread_number();
    if (at >= count) return;
    float sum = values[at];
    for (Index rank = 0; rank < ranks; rank++)
        if (rank != skipped) sum += decoded(messages + rank * stride, length, at, bits);
    values[at] = sum;
}

// Copies rows of `width`. Either side may list its rows, and those of `to` lie `stride` floats apart.
extern "C" __global__ void __launch_bounds__(256) copy_rows(
    float* to, const unsigned* to_rows, const float* from, const unsigned* from_rows, Index count, Index stride,
    int width
) {
    Index at = thread_number(), row = at / width, column = at % width;
    if (at < count)
        to[(to_rows ? to_rows[row] : row) * stride + column] = from[(from_rows ? from_rows[row] : row) * width + column];
}

// Threads may race, but all write the same byte.
extern "C" __global__ void __launch_bounds__(256) mark_rows(Byte* marks, const float* table, Index count, int width) {
    Index at = thread_number();
    if (at < count && table[at] != 0) marks[at / width] = 1;
}
