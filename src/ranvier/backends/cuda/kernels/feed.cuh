// Feed points to a step's samples and settings. It is in device memory, so one graph serves every step.

struct Feed {
    const void* inputs;  // dense rows or records, or the indices of sparse rows
    const Index* starts;
    const float* values;  // null where every value is 1
    const int* indices;  // the index fields side by side
    const float* targets;
    const float* weights;  // null where every weight is 1
    Index target_columns;
    const Index* order;
    float* settings;
    const double* exact_settings;
    float* loss;

    INLINE Index sample(Index row) const { return __ldg(order + row); }
    INLINE float setting(int column) const { return __ldg(settings + column); }
    INLINE unsigned step() const { return (Index)__ldg(exact_settings + STEP); }
    INLINE float weight(Index sample) const { return weights ? weights[sample] : 1; }

    INLINE void advance(int rows, int setting_columns) {
        order += rows, settings += setting_columns, exact_settings += setting_columns, loss += 1;
    }
};

// MurmurHash3's 32-bit finaliser.
INLINE unsigned mix(unsigned bits) {
    bits = (bits ^ bits >> 16) * 0x85EBCA6B;
    bits = (bits ^ bits >> 13) * 0xC2B2AE35;
    return bits ^ bits >> 16;
}

template <int N> INLINE Pack<N> noise(const Feed* feed, unsigned key, Index row, int column) {
    unsigned row_key = mix(mix(key + feed->step()) ^ (unsigned)row);
    return each<N>([&](int i) {
        return (mix(row_key + (column + i) * 0x9E3779B9) >> 8) * (1.0f / (1 << 24));
    });
}

// Loads a pack of targets. A single target for several columns is a class number, and is made one-hot.
template <int N, int WIDTH> INLINE Pack<N> targets(const Feed* feed, Index row, int column) {
    const float* own = feed->targets + feed->sample(row) * feed->target_columns;
    bool is_class = feed->target_columns < WIDTH;
    return each<N>([&](int i) { return is_class ? own[0] == column + i : own[column + i]; });
}

// Returns a random index below COUNT, computed as a hash of the key and a row of WIDTH indices.
template <int WIDTH, int COUNT, int SKEW, int HALVINGS>
INLINE float sample_index(const float* indices, unsigned key) {
    unsigned bits = mix(key);
    for (int column = 0; column < WIDTH; column++) bits = mix(bits ^ (unsigned)indices[column]);
    unsigned choice = mix(bits), shift = int(choice & 255) < SKEW ? (choice >> 8) % HALVINGS : 0;
    return (unsigned long long)bits * COUNT >> (32 + shift);
}

INLINE void clear(unsigned* counters, int count) {
    for (int i = threadIdx.x; i < count; i += blockDim.x) counters[i] = 0;
}
