// Losses. LANES threads share a row, and write its gradient and its weighted loss.

struct LossAndDerivative {
    float loss, derivative;
};

// Computes an element-wise loss. `rule` gets a pointer to one output's targets, which are WIDTH floats apart.
template <int WIDTH, int LANES, class Rule>
INLINE void rule_loss(float* gradient, float* row_losses, const Feed* feed, int rows, Rule rule) {
    Index row = thread_number() / LANES;
    int lane = threadIdx.x % LANES;
    float loss = 0;
    if (row < rows) {
        Index sample = feed->sample(row);
        float weight = feed->weight(sample);
        for (int column = lane; column < WIDTH; column += LANES) {
            LossAndDerivative result = rule(row, column, feed->targets + sample * feed->target_columns + column);
            loss += result.loss * weight;
            gradient[row * WIDTH + column] = result.derivative * weight * feed->setting(LOSS_SCALE);
        }
    }
    loss = sum_over_lanes<LANES>(loss);
    if (row < rows && lane == 0) row_losses[row] = loss;
}

template <int WIDTH, int LANES, class Outputs>
INLINE void softmax_loss(float* gradient, float* row_losses, const Feed* feed, int rows, Outputs outputs) {
    // Threads past the last row repeat it and write nothing, so that whole warps reach the shuffles.
    bool writes = thread_number() / LANES < rows;
    Index row = writes ? thread_number() / LANES : rows - 1, sample = feed->sample(row);
    int lane = threadIdx.x % LANES;
    const float* targets = feed->targets + sample * feed->target_columns;
    auto output = [&](int column) { return outputs(row, column).at[0]; };
    auto wanted = [&](int column) {
        return feed->target_columns == 1 ? targets[0] == column : targets[column];
    };

    float highest = output(0), exponentials = 0, mass = 0, loss = 0;
    for (int column = lane; column < WIDTH; column += LANES) highest = fmaxf(highest, output(column));
    UNROLL for (int gap = 1; gap < LANES; gap *= 2)
        highest = fmaxf(highest, __shfl_xor_sync(WHOLE_WARP, highest, gap));
    for (int column = lane; column < WIDTH; column += LANES)
        exponentials += expf(output(column) - highest), mass += wanted(column);
    float log_sum = logf(sum_over_lanes<LANES>(exponentials)), weight = feed->weight(sample);
    mass = sum_over_lanes<LANES>(mass);
    for (int column = lane; column < WIDTH && writes; column += LANES) {
        float log_probability = output(column) - highest - log_sum;
        loss -= log_probability * wanted(column);
        float derivative = expf(log_probability) * mass - wanted(column);
        gradient[row * WIDTH + column] = derivative * weight * feed->setting(LOSS_SCALE);
    }
    loss = sum_over_lanes<LANES>(loss);
    if (writes && lane == 0) row_losses[row] = loss * weight;
}
