// Loops over a batch's dense values. Their callbacks are generated from the plan.

// Calls visit(row, column, sums) for every pack of a value. The rows are split into STRIPS interleaved
// strips. A block handles LANES packs of columns in one strip, and then calls finish(strip, column, sums)
// with its SUMS column sums.
template <int N, int WIDTH, int LANES, int STRIPS, int SUMS, class Visit, class Finish>
INLINE void walk_columns(int rows, Visit visit, Finish finish) {
    const int ROW_LANES = THREADS / LANES, TILES = (WIDTH / N + LANES - 1) / LANES;
    int strip = blockIdx.x / TILES, column = (blockIdx.x % TILES * LANES + threadIdx.x % LANES) * N;
    Pack<N> sums[SUMS + 1];
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = splat<N>(0);
    if (column < WIDTH) {
        UNROLL_BY(4)
        for (int row = strip * ROW_LANES + threadIdx.x / LANES; row < rows; row += STRIPS * ROW_LANES)
            visit(row, column, sums);
    }
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = sum_over_block<LANES>(sums[i]);
    if (column < WIDTH && threadIdx.x < LANES) finish(strip, column, sums);
}

// Computes inputs @ weights + bias for a layer with few units, whose weights are stored as (UNITS, WIDTH).
// Each group of LANES threads handles ROWS rows.
template <int N, int WIDTH, int UNITS, int LANES, int ROWS, class Inputs>
INLINE void narrow_matmul(float* out, const float* weights, const float* bias, int rows, Inputs inputs) {
    Index first = thread_number() / LANES * ROWS;
    int lane = threadIdx.x % LANES;
    float sums[ROWS][UNITS];
    UNROLL for (int r = 0; r < ROWS; r++)
        UNROLL for (int unit = 0; unit < UNITS; unit++) sums[r][unit] = bias && lane == 0 ? bias[unit] : 0;
    if (first < rows) {
        UNROLL_BY(4) for (int column = lane * N; column < WIDTH; column += LANES * N) {
            Pack<N> x[ROWS];
            UNROLL for (int r = 0; r < ROWS; r++) x[r] = inputs(first + r < rows ? first + r : first, column);
            UNROLL for (int unit = 0; unit < UNITS; unit++) {
                Pack<N> w = load<N>(weights + (Index)unit * WIDTH + column);
                UNROLL for (int r = 0; r < ROWS; r++)
                    UNROLL for (int i = 0; i < N; i++)
                        sums[r][unit] = fmaf(x[r].at[i], w.at[i], sums[r][unit]);
            }
        }
    }
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int unit = 0; unit < UNITS; unit++) {
        float sum = sum_over_lanes<LANES>(sums[r][unit]);
        if (lane == unit % LANES && first + r < rows) out[(first + r) * UNITS + unit] = sum;
    }
}

// Returns one pack of out_grads @ weights.T, for weights stored as (UNITS, WIDTH). `out_grads` points to one
// row, and `weights` to the pack's first column.
template <int N, int WIDTH, int UNITS>
INLINE Pack<N> narrow_input_gradient(const float* out_grads, const float* weights) {
    Pack<N> sum = splat<N>(0);
    UNROLL for (int unit = 0; unit < UNITS; unit++)
        sum = add_scaled(sum, load<N>(weights + (Index)unit * WIDTH), out_grads[unit]);
    return sum;
}

// Sums each row. LANES threads share a row.
template <int N, int WIDTH, int LANES, class Inputs>
INLINE void row_sums(float* out, int rows, Inputs inputs) {
    Index row = thread_number() / LANES;
    float sum = 0;
    for (int column = threadIdx.x % LANES * N; column < WIDTH && row < rows; column += LANES * N) {
        Pack<N> pack = inputs(row, column);
        UNROLL for (int i = 0; i < N; i++) sum += pack.at[i];
    }
    sum = sum_over_lanes<LANES>(sum);
    if (row < rows && threadIdx.x % LANES == 0) out[row] = sum;
}

// Selects the bucket's OUT columns from each view of a row. A view has IN columns.
template <int N, int IN, int OUT> INLINE Pack<N> gather(const float* row, int bucket, int column) {
    return each<N>([&](int i) { return row[(column + i) / OUT * IN + bucket * OUT + (column + i) % OUT]; });
}

// The gradient of `gather`: widens each view from IN to OUT columns, with zeros outside the bucket's columns.
template <int N, int IN, int OUT> INLINE Pack<N> scatter(const float* row, int bucket, int column) {
    return each<N>([&](int i) {
        int view = (column + i) / OUT, within = (column + i) % OUT;
        return within / IN == bucket ? row[view * IN + within % IN] : 0.0f;
    });
}

// Calls visit(offset) for every pack of a flat tensor.
template <int N, class Visit> INLINE void walk_tensor(Index size, Visit visit) {
    for (Index offset = thread_number() * N; offset < size; offset += thread_count() * N) visit(offset);
}

// Sums the squares of element(offset). Each block writes its partial sum to `sums`.
template <int N, class Element> INLINE void add_squares(float* sums, Index size, Element element) {
    Pack<1> sum = splat<1>(0);
    walk_tensor<N>(size, [&](Index offset) {
        Pack<N> pack = element(offset);
        UNROLL for (int i = 0; i < N; i++) sum.at[0] = fmaf(pack.at[i], pack.at[i], sum.at[0]);
    });
    sum = sum_over_block<1>(sum);
    if (threadIdx.x == 0) sums[blockIdx.x] = sum.at[0];
}

// Writes the sum of `terms` to `total`, or adds it if `goes_on`. It must be launched as one block.
INLINE void add_up(float* total, const float* terms, int count, bool goes_on = false) {
    int own = (count - (int)threadIdx.x + THREADS - 1) / THREADS;
    float sum = sum_over_block<1>(sum_parts<1>(terms + threadIdx.x, own, THREADS)).at[0];
    if (threadIdx.x == 0) *total = goes_on ? *total + sum : sum;
}

// Scales down each unit's weights whose L2 norm exceeds `limit`. A block handles LANES units.
template <int ROWS, int UNITS, int ROW_STRIDE, int UNIT_STRIDE, int LANES>
INLINE void limit_norms(float* weights, float limit) {
    __shared__ float factors[LANES];
    Index unit = blockIdx.x * LANES + threadIdx.x % LANES, first = unit < UNITS ? threadIdx.x / LANES : ROWS;
    float* own = weights + unit * UNIT_STRIDE;
    Pack<1> sum = splat<1>(0);
    for (Index row = first; row < ROWS; row += THREADS / LANES)
        sum.at[0] = fmaf(own[row * ROW_STRIDE], own[row * ROW_STRIDE], sum.at[0]);
    sum = sum_over_block<LANES>(sum);
    if (threadIdx.x < LANES) factors[threadIdx.x] = limit / fmaxf(sqrtf(sum.at[0]), limit);
    __syncthreads();
    for (Index row = first; row < ROWS; row += THREADS / LANES)
        own[row * ROW_STRIDE] *= factors[threadIdx.x % LANES];
}
