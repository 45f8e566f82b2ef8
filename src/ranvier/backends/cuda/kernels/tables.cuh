// The sparse layer. Its forward pass sums listed rows of the table, and its backward pass sums listed rows of
// the output gradients.
//
// A tile is the columns that LANES threads cover. A large block works on only one tile, so the rows that it
// reads repeatedly stay in its multiprocessor's L1 cache.

// Makes the compiler keep an address in a register. Otherwise it recomputes the address for every row, which
// takes four instructions instead of one.
INLINE const float* computed_once(const float* address) {
#ifdef __CUDA_ARCH__
    asm("" : "+l"(address));
    __builtin_assume(__isGlobal(address));
#endif
    return address;
}

// One thread's part of a tile, which is one pack of each row.
template <int N, int UNITS, int LANES> struct Tile {
    static const int GROUPS = TILE_THREADS / LANES;
    int column;

    INLINE Tile(int number) : column((number * LANES + threadIdx.x % LANES) * N) {}
    INLINE int group() const { return threadIdx.x / LANES; }

    // Stores `bias` plus the weighted sum of the listed rows. It reads entries four at a time, so the list
    // needs READ_AHEAD entries of padding (see sparse.py).
    template <class Entry>
    INLINE void sum_rows(
        float* out, const float* matrix, const float* bias, const Entry* entries, Span span
    ) const {
        typedef Several<Entry, 4> Four;
        const float* own = computed_once(matrix + column);
        Pack<N> sum = {};
        unsigned first = span.start / 4 * 4, length = span.stop - span.start;
        for (Four next = *(const Four*)(entries + first); first < span.stop; first += 4) {
            Four four = next;
            next = *(const Four*)(entries + first + 4);
            Pack<N> rows[4];
            UNROLL for (int i = 0; i < 4; i++) if (first + i - span.start < length)
                rows[i] = load<N>(own + (Index)four.at[i].index * UNITS);
            UNROLL for (int i = 0; i < 4; i++) if (first + i - span.start < length)
                sum = add_scaled(sum, rows[i], four.at[i].value());
        }
        store(out + column, bias ? add(sum, load<N>(bias + column)) : sum);
    }
};

template <int N, int UNITS, int LANES, int BLOCKS_A_TILE, class Entry>
INLINE void sparse_matmul(
    float* out, const float* table, const float* bias, const Entry* entries, const Span* lines, int line_count
) {
    Tile<N, UNITS, LANES> tile(blockIdx.x / BLOCKS_A_TILE);
    if (tile.column >= UNITS) return;
    int line = blockIdx.x % BLOCKS_A_TILE * tile.GROUPS + tile.group();
    UNROLL_BY(1) for (; line < line_count; line += BLOCKS_A_TILE * tile.GROUPS)
        tile.sum_rows(out + (Index)line * UNITS, table, bias, entries, lines[line]);
}

// Computes the dot product of each input row with the table rows of its WIDTH candidates, one per thread.
template <int UNITS, int WIDTH>
INLINE void dot_rows(float* out, const float* inputs, const float* table, const ValuedEntry* entries, int rows) {
    for (Index at = thread_number(); at < (Index)rows * WIDTH; at += thread_count()) {
        const float *own = inputs + at / WIDTH * UNITS, *vector = table + (Index)entries[at].index * UNITS;
        float sum = 0;
        for (int unit = 0; unit < UNITS; unit++) sum += own[unit] * vector[unit];
        out[at] = sum;
    }
}

// Sums the output gradients of each piece. For each tile, SHARES blocks divide a chunk's queue between them.
template <int N, int UNITS, int LANES, int CHUNKS, int SHARES, class Entry>
INLINE void sum_pieces(
    float* sums, const float* out_grads, const Entry* sorted, const Span* pieces, const unsigned* queues,
    const unsigned* tallies, Index queue_room
) {
    Tile<N, UNITS, LANES> tile(blockIdx.x / (SHARES * CHUNKS));
    if (tile.column >= UNITS) return;
    unsigned chunk = blockIdx.x / SHARES % CHUNKS, place = blockIdx.x % SHARES * tile.GROUPS + tile.group();
    UNROLL_BY(1) for (; place < tallies[QUEUE_LENGTHS + chunk]; place += SHARES * tile.GROUPS) {
        Index piece = queues[chunk * queue_room + place];
        tile.sum_rows(sums + piece * UNITS, out_grads, nullptr, sorted, pieces[piece]);
    }
}

// Computes a table's gradient from the sums of its pieces. A virtual row's gradient is the sum of the
// gradients of its members, which are the features that use it.
template <int N, int UNITS, int FEATURES> struct TableGradient {
    const float* sums;
    const Span* pieces_of;
    Touched touched;
    const unsigned *member_starts, *members;

    INLINE Pack<N> of_feature(unsigned feature, int column) const {
        Span own = touched.has(feature) ? pieces_of[feature] : Span{0, 0};
        return sum_parts<N>(sums + (Index)own.start * UNITS + column, own.stop - own.start, UNITS);
    }

    INLINE Pack<N> operator()(unsigned row, int column) const {
        if (row < FEATURES) return of_feature(row, column);
        Pack<N> sum = splat<N>(0);
        for (unsigned i = member_starts[row - FEATURES]; i < member_starts[row - FEATURES + 1]; i++)
            sum = add(sum, of_feature(members[i], column));
        return sum;
    }
};

// Calls visit(row, column) for every pack of the touched rows below ROWS.
template <int N, int UNITS, int ROWS, class Visit> INLINE void walk_touched(Touched touched, Visit visit) {
    walk_tensor<N>((Index)*touched.count * UNITS, [&](Index offset) {
        Index row = touched.rows[offset / UNITS];
        if (row < ROWS) visit(row, offset % UNITS);
    });
}

// Applies pending lazy decay to each touched row of the weights (tensor 0) and their moments. A warp handles
// one row. If SHOWN is not 0, that tensor's decay factor is saved in `shown` for the update. If RELEASED is
// not 0 and a row missed a step in which that tensor's factor was zero, `share` times that tensor is first
// added to the weights. See `LazyDecay` in plan/operations.py.
template <int N, int UNITS, int ROWS, int TENSORS, int SHOWN, int RELEASED>
INLINE void catch_up(
    float* const (&tensors)[TENSORS], double* seen, const int (&before)[TENSORS], const int (&after)[TENSORS],
    float* shown, float share, const Feed* feed, Touched touched
) {
    int lane = threadIdx.x % WARP;
    for (Index place = thread_number() / WARP; place < *touched.count; place += thread_count() / WARP) {
        Index row = touched.rows[place];
        if (row >= ROWS) continue;
        float missed[TENSORS] = {};
        if (lane == 0) {
            UNROLL for (int t = 0; t < TENSORS; t++)
                missed[t] = feed->exact_settings[before[t]] - seen[row * TENSORS + t];
            UNROLL for (int t = 0; t < TENSORS; t++) seen[row * TENSORS + t] = feed->exact_settings[after[t]];
            if (SHOWN) shown[row] = expf(missed[SHOWN]);
        }
        if (RELEASED && __shfl_sync(WHOLE_WARP, missed[RELEASED] - missed[0], 0) < -1)
            for (Index at = row * UNITS + lane * N; at < (row + 1) * UNITS; at += WARP * N)
                store(tensors[0] + at, add_scaled(load<N>(tensors[0] + at), load<N>(tensors[RELEASED] + at), share));
        UNROLL for (int t = 0; t < TENSORS; t++) {
            Pack<N> factor = splat<N>(expf(__shfl_sync(WHOLE_WARP, missed[t], 0)));
            float* own = tensors[t] + row * UNITS;
            if (factor.at[0] != 1)
                for (int column = lane * N; column < UNITS; column += WARP * N)
                    store(own + column, multiply(load<N>(own + column), factor));
        }
    }
}

// Adds the virtual rows to each touched feature's row and rounds the sum, so that the forward pass reads only
// one row for each entry. Only the first FACTORIZED features have virtual rows.
template <int N, int UNITS, int FEATURES, int FACTORIZED, int VIRTUAL_EACH, class Round>
INLINE void transform_rows(
    float* used, const float* table, const unsigned* virtual_rows, Touched touched, Round round
) {
    walk_touched<N, UNITS, FEATURES>(touched, [&](Index row, int column) {
        Pack<N> sum = load<N>(table + row * UNITS + column);
        for (int i = 0; i < VIRTUAL_EACH && row < FACTORIZED; i++) {
            Index shared_row = FEATURES + virtual_rows[row * VIRTUAL_EACH + i];
            sum = add(sum, load<N>(table + shared_row * UNITS + column));
        }
        store(used + row * UNITS + column, round(sum));
    });
}
