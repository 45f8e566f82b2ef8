// Lists a batch's sparse entries by line for the forward pass, and by feature for the gradient.
//
// A line is one view of one row, and a chunk is CHUNK_LINES consecutive lines. A segment holds one feature's
// entries from one chunk. A piece is the part of a feature's list that one group of threads sums.
//
// Atomic operations decide where a list is stored, but never its final order, so every sum is deterministic.

struct alignas(8) Span {
    unsigned start, stop;
};

// An entry's index is a feature in a line's list, and a line in a feature's list.
struct BinaryEntry {
    unsigned index;
    INLINE float value() const { return 1; }
    INLINE unsigned key() const { return index; }
};

struct alignas(8) ValuedEntry {
    float scale;
    unsigned index;
    INLINE float value() const { return scale; }
    INLINE unsigned long long key() const { return (unsigned long long)index << 32 | __float_as_uint(scale); }
};

// The rows of a table that the batch uses, in no fixed order.
struct Touched {
    const unsigned *count, *rows, *places;

    // `places` is never cleared, so a row's place is valid only if `rows` has that row at that place.
    INLINE bool has(unsigned row) const {
        return places[row] < *count && rows[places[row]] == row;
    }
};

// Returns the index of a feature's counter for a chunk. Atomic operations on one cache line run serially, so
// the counters of one feature are kept far apart.
template <int FEATURES> INLINE Index count_place(unsigned feature, unsigned chunk) {
    return (Index)chunk * FEATURES + feature;
}

// Counts the entries of each feature in each chunk of CHUNK_LINES lines, and lists the touched rows.
template <int FEATURES, int FACTORIZED, int VIRTUAL_EACH, int CHUNKS, int CHUNK_LINES> struct Census {
    unsigned *counts, *claimed, *touched_count, *touched_rows, *places;
    const unsigned* virtual_rows;

    INLINE bool claim(unsigned row) const {
        if (atomicExch(claimed + row, 1)) return false;
        unsigned place = atomicAdd(touched_count, 1);
        touched_rows[place] = row, places[row] = place;
        return true;
    }

    INLINE void operator()(unsigned feature, unsigned line) const {
        if (atomicAdd(counts + count_place<FEATURES>(feature, line / CHUNK_LINES), 1) == 0 && claim(feature))
            for (int i = 0; i < VIRTUAL_EACH && (Index)feature < FACTORIZED; i++)
                claim(FEATURES + virtual_rows[(Index)feature * VIRTUAL_EACH + i]);
    }
};

// Rebuilds `places` after the host has rewritten the list of touched rows.
INLINE void place_rows(unsigned* places, const unsigned* rows, const unsigned* count) {
    for (Index place = thread_number(); place < *count; place += thread_count()) places[rows[place]] = place;
}

struct NoCensus {
    INLINE void operator()(unsigned, unsigned) const {}
};

// Lists the binary features of each row. A block's first threads decode one row each, and then all its
// threads write the entries. Too many entries or a feature out of range sets `fault`.
template <int FEATURES, int VIEWS, int MOST, int BLOCK_ROWS, class Decode, class Count>
INLINE void expand_rows(
    BinaryEntry* entries, Span* lines, unsigned* fault, int rows, Decode decode, Count count
) {
    const int ROOM = (MOST + 3) / 4 * 4;
    __shared__ unsigned decoded[BLOCK_ROWS][MOST * VIEWS | 1];  // an odd stride avoids bank conflicts
    __shared__ unsigned lengths[BLOCK_ROWS];
    int first = blockIdx.x * BLOCK_ROWS, own_rows = rows - first < BLOCK_ROWS ? rows - first : BLOCK_ROWS;
    if ((int)threadIdx.x < own_rows) {
        unsigned length = decode(first + threadIdx.x, decoded[threadIdx.x]);
        if (length > MOST) *fault = 1, length = 0;
        lengths[threadIdx.x] = length;
    }
    __syncthreads();
    for (int i = threadIdx.x; i < own_rows * VIEWS * ROOM; i += blockDim.x) {
        unsigned row = i / (VIEWS * ROOM), view = i / ROOM % VIEWS, entry = i % ROOM;
        unsigned line = (first + row) * VIEWS + view;
        if (entry == 0) lines[line] = {line * ROOM, line * ROOM + lengths[row]};
        if (entry >= lengths[row]) continue;
        unsigned feature = decoded[row][entry * VIEWS + view];
        if (feature >= FEATURES) *fault = 1, feature = 0;
        entries[line * ROOM + entry] = {feature};
        count(feature, line);
    }
}

// Copies the batch's sparse rows, with each value multiplied by factor(row, place). A warp handles one row.
template <class Count, class Factor>
INLINE void copy_sparse_rows(
    ValuedEntry* entries, Span* lines, unsigned* used, const Feed* feed, int rows, Count count, Factor factor
) {
    Index row = thread_number() / WARP;
    if (row >= rows) return;
    Index sample = feed->sample(row), first = feed->starts[sample];
    unsigned lane = threadIdx.x % WARP, length = feed->starts[sample + 1] - first;
    unsigned start = __shfl_sync(WHOLE_WARP, lane == 0 ? atomicAdd(used, length) : 0, 0);
    if (lane == 0) lines[row] = {start, start + length};
    for (unsigned i = lane; i < length; i += WARP) {
        unsigned feature = ((const unsigned*)feed->inputs)[first + i];
        entries[start + i] = {(feed->values ? feed->values[first + i] : 1) * factor(row, i), feature};
        count(feature, row);
    }
}

// Lists the WIDTH candidate features of each row. `set_amounts` fills in their values later.
template <int WIDTH, class Count>
INLINE void list_candidates(ValuedEntry* entries, Span* lines, const float* indices, int rows, Count count) {
    for (Index at = thread_number(); at < (Index)rows * WIDTH; at += thread_count()) {
        unsigned row = at / WIDTH, feature = indices[at];
        if (at % WIDTH == 0) lines[row] = {row * WIDTH, row * WIDTH + WIDTH};
        entries[at] = {1, feature};
        count(feature, row);
    }
}

INLINE void set_amounts(ValuedEntry* entries, const float* amounts, Index count) {
    for (Index at = thread_number(); at < count; at += thread_count()) entries[at].scale = amounts[at];
}

enum { LISTED_ENTRIES, LISTED_PIECES, QUEUE_LENGTHS };  // indices into `tallies`

// Reserves each touched feature's list, with one segment for each chunk, and cuts the list into pieces.
//
// Consecutive segments are joined into a run until it has LEAST_PIECE entries, so a frequent feature's run
// reads the lines of only one chunk. Each run is cut evenly into pieces of at most MOST_PIECE entries, which
// are added to the queue of one of the run's chunks. A warp handles one feature, and lane i handles the run
// that ends with chunk i.
template <int FEATURES, int CHUNKS, int LEAST_PIECE, int MOST_PIECE>
INLINE void plan_pieces(
    unsigned* segments, Span* pieces, Span* pieces_of, unsigned* queues, unsigned* tallies, unsigned* claimed,
    const unsigned* counts, Touched touched, Index queue_room
) {
    static_assert(CHUNKS <= WARP, "a lane takes a chunk");
    int lane = threadIdx.x % WARP;
    for (Index place = thread_number() / WARP; place < *touched.count; place += thread_count() / WARP) {
        Index feature = touched.rows[place];
        if (lane == 0) claimed[feature] = 0;
        if (feature >= FEATURES) continue;
        unsigned own = lane < CHUNKS ? counts[count_place<FEATURES>(feature, lane)] : 0;
        unsigned total = 0, piece_count = 0, before = 0, open_start = 0, open_chunk = 0, all = 0;
        Span run = {0, 0};
        unsigned first_chunk = 0, earlier = 0;
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            if (chunk == lane) before = total;
            total += __shfl_sync(WHOLE_WARP, own, chunk);
            if (total - open_start < (chunk < CHUNKS - 1 ? LEAST_PIECE : 1)) continue;
            if (chunk == lane) run = {open_start, total}, first_chunk = open_chunk, earlier = piece_count;
            piece_count += (total - open_start + MOST_PIECE - 1) / MOST_PIECE;
            open_start = total, open_chunk = chunk + 1;
        }
        if (lane < 2) all = atomicAdd(tallies + lane, lane == LISTED_ENTRIES ? total : piece_count);
        unsigned start = __shfl_sync(WHOLE_WARP, all, LISTED_ENTRIES);
        unsigned first_piece = __shfl_sync(WHOLE_WARP, all, LISTED_PIECES);
        if (lane < CHUNKS) segments[feature * (CHUNKS + 1) + lane] = start + before;
        if (lane == 0) {
            segments[feature * (CHUNKS + 1) + CHUNKS] = start + total;
            pieces_of[feature] = {first_piece, first_piece + piece_count};
        }
        if (run.start == run.stop) continue;
        Index length = run.stop - run.start;
        unsigned cuts = (length + MOST_PIECE - 1) / MOST_PIECE, number = first_piece + earlier;
        unsigned chunk = first_chunk + (unsigned)place % (lane - first_chunk + 1);
        unsigned* queued = queues + chunk * queue_room + atomicAdd(tallies + QUEUE_LENGTHS + chunk, cuts);
        unsigned from = start + run.start, size = (length + cuts - 1) / cuts;
        for (unsigned i = 0; i < cuts; i++, from += size) {
            pieces[number + i] = {from, i + 1 < cuts ? from + size : start + run.stop};
            queued[i] = number + i;
        }
    }
}

// Copies each entry into its segment, in any order. This also brings `counts` back to zero for the next step.
// A warp handles one line.
template <int FEATURES, int CHUNKS, int CHUNK_LINES, class Entry>
INLINE void fill_segments(
    Entry* unsorted, unsigned* segment_of, unsigned* counts, const unsigned* segments, const Entry* entries,
    const Span* lines, Index line_count
) {
    Index line = thread_number() / WARP;
    if (line >= line_count) return;
    unsigned chunk = line / CHUNK_LINES;
    for (unsigned i = lines[line].start + threadIdx.x % WARP; i < lines[line].stop; i += WARP) {
        Entry entry = entries[i];
        unsigned segment = entry.index * (CHUNKS + 1) + chunk;
        unsigned left = atomicSub(counts + count_place<FEATURES>(entry.index, chunk), 1);
        unsigned place = segments[segment] + left - 1;
        entry.index = line;
        unsorted[place] = entry, segment_of[place] = segment;
    }
}

// Sorts each segment: an entry's position is the number of entries that precede it. Adjacent threads read the
// same addresses.
template <class Entry>
INLINE void sort_segments(
    Entry* sorted, const Entry* unsorted, const unsigned* segment_of, const unsigned* segments,
    const unsigned* tallies
) {
    for (Index place = thread_number(); place < tallies[LISTED_ENTRIES]; place += thread_count()) {
        unsigned start = segments[segment_of[place]], stop = segments[segment_of[place] + 1], rank = start;
        Entry own = unsorted[place];
        auto precedes = [&](Entry other, unsigned i) {
            return other.key() < own.key() + (i < (unsigned)place);
        };
        unsigned i = start;
        for (; i % 4 && i < stop; i++) rank += precedes(unsorted[i], i);
        UNROLL_BY(2) for (; i + 4 <= stop; i += 4) {
            Several<Entry, 4> four = *(const Several<Entry, 4>*)(unsorted + i);
            UNROLL for (int j = 0; j < 4; j++) rank += precedes(four.at[j], i + j);
        }
        for (; i < stop; i++) rank += precedes(unsorted[i], i);
        sorted[rank] = own;
    }
}
