// Quantized KRLS (Chen, Zhao, Zhu and Príncipe, 2013). docs/methods.md has the algebra.
// RᵀR is (K + λΛ⁻¹)⁻¹, and θ holds each entry's mean target. So it needs no P.

// The first of the nearest entries. Leaves each one's distance in `distances`.
__device__ int nearest_entry(const Feed& feed, Real* distances) {
    const Model& model = feed.model;
    const double* scale = feed.call.inverse_spread + feed.number * feed.call.n_columns;
    for (int i = threadIdx.x; i < model.size; i += SAMPLE_THREADS) {
        const auto entry = column_of(model.dictionary, model.capacity, i);
        Real squared = 0;
        for (int c = 0; c < model.n_inputs; ++c) {
            const Real delta = (feed.x(model.cursor, c) - entry(c)) * Real(scale[c]);
            squared += delta * delta;
        }
        distances[i] = sqrt(squared);
    }
    __syncthreads();
    int j = 0;
    for (int i = 1; i < model.size; ++i) j = distances[i] < distances[j] ? i : j;
    return j;
}

// Takes 1 / `room` off entry j's diagonal element of (RᵀR)⁻¹. Returns whether that was sound.
__device__ bool lower_ridge(const Model& model, int j, Real room, const Vectors& v) {
    const int m = model.size;
    Real *R = in_global(model.factor), *z = v.z, *scale = v.a, *share = v.c;
    for (int i = j + threadIdx.x; i < m; i += SAMPLE_THREADS) z[i] = R[row_start(i) + j];
    __syncthreads();
    if (!(warp_dot<Real>(z + j, z + j, m - j) < room)) return false;
    for (int i = j + threadIdx.x; i < m; i += SAMPLE_THREADS) {
        Real before = room;
        for (int above = j; above < i; ++above) before -= z[above] * z[above];
        scale[i] = sqrt(before / (before - z[i] * z[i])), share[i] = z[i] / before;
    }
    __syncthreads();
    for (int column = threadIdx.x; column < m; column += SAMPLE_THREADS) {
        Real carried = 0;
        for (int i = max(j, column - lane()); i < m; ++i) {
            if (i < column) continue;
            const Real value = R[row_start(i) + column];
            R[row_start(i) + column] = scale[i] * (value + share[i] * carried);
            carried += z[i] * value;
        }
    }
    return true;
}

__device__ Status learn_quantized(const Feed& feed, Model& model, const Vectors& v, Real gamma) {
    const int m = model.size, n_outputs = feed.call.n_outputs;
    Real* counts = in_global(model.theta) + (long long)n_outputs * model.capacity;
    deliver_predictions(feed, v.a);
    int j = nearest_entry(feed, v.k);
    if (!m || (v.k[j] > model.radius && m < model.max_dictionary)) {
        if (m == model.capacity) return NEEDS_ROOM;
        append_sample(feed, v.a, gamma);
        j = m;
    } else if (!lower_ridge(model, j, counts[j] * (counts[j] + 1) / Real(model.ridge), v)) {
        return FAILED;
    }
    change_record([&] { ++counts[j], model.size += j == m; });
    for (int o = threadIdx.x; o < n_outputs; o += SAMPLE_THREADS) {
        Real& mean = in_global(model.theta)[(long long)o * model.capacity + j];
        mean += (feed.y(model.cursor, o) - mean) / counts[j];
    }
    return RUNNING;
}
