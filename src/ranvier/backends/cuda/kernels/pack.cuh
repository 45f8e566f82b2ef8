// A pack is the N neighbouring floats that one thread works on: 4 where a width allows it, or else 1.

typedef long long Index;
#define INLINE __device__ __forceinline__
#define PRAGMA(text) _Pragma(#text)
#define UNROLL PRAGMA(unroll)
#define UNROLL_BY(count) PRAGMA(unroll count)

template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Several {
    T at[N];
};
template <int N> using Pack = Several<float, N>;
struct Bfloat16 {
    unsigned short bits;
};

template <int N, class Element> INLINE Pack<N> each(Element element) {
    Pack<N> pack;
    UNROLL for (int i = 0; i < N; i++) pack.at[i] = element(i);
    return pack;
}

template <int N> INLINE Pack<N> splat(float value) { return each<N>([&](int) { return value; }); }
template <int N> INLINE Pack<N> load(const float* from) { return *(const Pack<N>*)from; }
template <int N> INLINE void store(float* to, Pack<N> pack) { *(Pack<N>*)to = pack; }

// Stores a pack as bfloat16, rounded to nearest with ties to even.
template <int N> INLINE void store(Bfloat16* to, Pack<N> pack) {
    Several<Bfloat16, N> rounded;
    UNROLL for (int i = 0; i < N; i++) {
        unsigned bits = __float_as_uint(pack.at[i]);
        rounded.at[i].bits = pack.at[i] != pack.at[i] ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    }
    *(Several<Bfloat16, N>*)to = rounded;
}

// The primitives of a rule, under NumPy's names. A comparison gives 0 or 1.
#define UNARY(name, result) \
    template <int N> INLINE Pack<N> name(Pack<N> x) { \
        UNROLL for (int i = 0; i < N; i++) { float a = x.at[i]; x.at[i] = result; } \
        return x; \
    }
#define BINARY(name, result) \
    template <int N> INLINE Pack<N> name(Pack<N> x, Pack<N> y) { \
        UNROLL for (int i = 0; i < N; i++) { float a = x.at[i], b = y.at[i]; x.at[i] = result; } \
        return x; \
    }

UNARY(negative, -a)
UNARY(absolute, fabsf(a))
UNARY(sqrt, sqrtf(a))
UNARY(floor, floorf(a))
UNARY(exp, expf(a))
UNARY(log, logf(a))
UNARY(log1p, log1pf(a))
UNARY(tanh, tanhf(a))
BINARY(add, a + b)
BINARY(subtract, a - b)
BINARY(multiply, a * b)
BINARY(divide, a / b)
// Unlike fminf and fmaxf, these propagate NaN, so that a diverged run is detected.
BINARY(minimum, a < b || a != a ? a : b)
BINARY(maximum, a > b || a != a ? a : b)
BINARY(less, a < b)
BINARY(less_equal, a <= b)
BINARY(greater, a > b)
BINARY(greater_equal, a >= b)
BINARY(bitwise_and, a != 0 && b != 0)
BINARY(bitwise_or, a != 0 || b != 0)

template <int N> INLINE Pack<N> where(Pack<N> condition, Pack<N> x, Pack<N> y) {
    return each<N>([&](int i) { return condition.at[i] != 0 ? x.at[i] : y.at[i]; });
}

template <int N> INLINE Pack<N> add_scaled(Pack<N> sum, Pack<N> x, float scale) {
    return each<N>([&](int i) { return fmaf(x.at[i], scale, sum.at[i]); });
}

// The sum of `count` packs that lie `stride` floats apart, in order.
template <int N> INLINE Pack<N> sum_parts(const float* first, int count, Index stride) {
    Pack<N> sum = splat<N>(0);
    UNROLL_BY(8) for (int part = 0; part < count; part++) sum = add(sum, load<N>(first + part * stride));
    return sum;
}

const int WARP = 32;
const unsigned WHOLE_WARP = 0xFFFFFFFF;

INLINE Index thread_number() { return (Index)blockIdx.x * blockDim.x + threadIdx.x; }
INLINE Index thread_count() { return (Index)gridDim.x * blockDim.x; }

// Sums over every STRIDE-th thread in each group of LANES adjacent threads. The whole warp must call it.
template <int LANES, int STRIDE = 1> INLINE float sum_over_lanes(float value) {
    UNROLL for (int gap = STRIDE; gap < LANES; gap *= 2) value += __shfl_xor_sync(WHOLE_WARP, value, gap);
    return value;
}

// Sums over the threads whose numbers are equal modulo LANES. The first LANES threads get the results.
template <int LANES, int N> INLINE Pack<N> sum_over_block(Pack<N> pack) {
    __shared__ Pack<N> of_thread[THREADS];
    of_thread[threadIdx.x] = each<N>([&](int i) { return sum_over_lanes<WARP, LANES>(pack.at[i]); });
    __syncthreads();
    if (threadIdx.x < LANES) pack = sum_parts<N>(of_thread[threadIdx.x].at, THREADS / WARP, WARP * N);
    __syncthreads();
    return pack;
}
