// The methods with a budget: add each sample, then drop one entry. A thread block per model.
// docs/methods.md has the algebra. `covariance` is a tracker's C = K − Σ.

constexpr long long TRACKER_ERRORS = 700;

// Of the errors in a tracker's energy.
__device__ double error_weight(const Model& model) {
    return 1 + model.forgetting * (min(model.samples_seen, TRACKER_ERRORS) - 1);
}

// EX-KRLS's for the sample after m entries, in units of the prior.
__device__ double noise_at(const Model& model, int m) {
    const double rate = 2 * log(model.transition) - log(model.forgetting);
    const double growth = expm1(fmin(m * rate, 100.0));
    const double drifted = model.drift * (rate ? growth / expm1(rate) : m);
    return model.forgetting / ((1 + growth) / model.noise + drifted);
}

// Beside the jitter, which EX-KRLS counts as part of its noise.
__device__ double noise_of(const Model& model) {
    if (model.method == TRACKER) return model.noise;
    return fmax(noise_at(model, model.size) - model.ridge, 0.0);
}

__device__ double forgetting_of(const Model& model) {
    const int m = model.size;
    if (model.method == TRACKER) return model.forgetting;
    const double squared = model.transition * model.transition;
    const double kept = m ? 1 / (1 + model.drift * noise_at(model, m - 1) / squared) : 1;
    // A full dictionary's noise stays as it is, so that can no longer make old samples count less.
    return model.samples_seen > m ? fmin(kept, model.forgetting) : kept;
}

// A tracker's, for the sample whose aᵀCa this is. The lanes that store them also keep the energy.
__device__ void store_deviations(const Feed& feed, Real explained, bool with_noise) {
    const Model& model = feed.model;
    const double latent = fmax(self_similarity(feed) + model.ridge - explained, 0.0);
    const double variance = (latent + with_noise * noise_of(model)) / error_weight(model);
    for (int o = warp(); o < feed.call.n_outputs && lane() == 0 && model.size; o += n_warps())
        feed.store_deviation(model.cursor, o, model.energy[o] * variance);
}

// Forgets, then conditions μ (held in θ) and C on the sample. Returns whether that was sound.
__device__ bool track(const Feed& feed, const Vectors& v) {
    const Model& model = feed.model;
    const int m = model.size, stride = model.capacity;
    covariance_times(model, v.a, v.c);
    Real explained = warp_dot<Real>(v.a, v.c, m);
    if (feed.wants_detail()) store_deviations(feed, explained, true);
    const Real forgetting = forgetting_of(model);
    explained *= forgetting;
    const Real latent = self_similarity(feed) + Real(model.ridge) - explained;
    const Real variance = latent + Real(noise_of(model));
    // μ fades before the sample or after it.
    const Real fading = model.method == TRACKER ? sqrt(forgetting) : 1;
    const Real transition = model.method == TRACKER ? 1 : model.transition;
    if (!pivot_is_sound(variance)) return false;

    // The covariance of the sample with each entry, and with itself.
    const auto p = [&](int i) { return i < m ? v.k[i] - forgetting * v.c[i] : latent; };
    for (int i = warp(); i <= m; i += n_warps()) {
        Gain* row = in_global(model.covariance) + row_start(i);
        const Real ratio = p(i) / variance;
        for (int j = lane(); j <= i; j += WARP)
            row[j] = (j == m ? explained : forgetting * (i < m ? row[j] : v.c[j])) + ratio * p(j);
    }
    for (int o = warp(); o < feed.call.n_outputs; o += n_warps()) {
        Real* mean = in_global(model.theta) + (long long)o * stride;
        const Real prediction = warp_dot<Real>(v.a, mean, m);
        const Real error = feed.y(model.cursor, o) - fading * prediction;
        for (int i = lane(); i <= m; i += WARP)
            mean[i] =
                transition * (fading * (i < m ? mean[i] : prediction) + error / variance * p(i));
        if (lane() == 0) {
            if (model.samples_seen >= TRACKER_ERRORS)
                model.energy[o] *= 1 - model.forgetting / error_weight(model);
            model.energy[o] += (m ? model.forgetting : 1) * error * error / variance;
            feed.store_prediction(model.cursor, o, prediction);
        }
    }
    return true;
}

// The first entry with the smallest ‖α_i‖ / (K⁻¹)_ii, or −1 if one is not finite.
__device__ int least_useful(const Model& model, int n_outputs, const Vectors& v) {
    const int m = model.size, stride = model.capacity;
    Real* cost = v.k;
    for (int o = 0; o < n_outputs; ++o) {
        solve_kernel_system(model, model.theta + (long long)o * stride, v.z, v.a);
        for (int j = threadIdx.x; j < m; j += SAMPLE_THREADS)
            cost[j] = hypot(o ? cost[j] : Real(0), v.a[j]);
    }
    for (int j = threadIdx.x; j < m; j += SAMPLE_THREADS) {
        Real diagonal = 0;
        for (int i = j - lane(); i < m; ++i) {
            const Real element = i >= j ? in_global(model.factor)[row_start(i) + j] : 0;
            diagonal += element * element;
        }
        cost[j] /= diagonal;
    }
    __syncthreads();
    int best = 0;
    for (int j = 0; j < m && best >= 0; ++j)
        best = !isfinite(cost[j]) ? -1 : cost[j] < cost[best] ? j : best;
    return best;
}

// Closes up column j in rows `first` up to `last`. In a TRIANGLE these rows also move up by one.
// `change(i, value, carry)` gives the new value, where a column's carry starts from row j.
template <bool TRIANGLE, typename Change>
__device__ void close_gap(Real* M, const Model& model, int first, int last, int j, Change change) {
    constexpr int ROWS = 8;  // held in registers, across the barrier between reading and writing
    const int columns = model.size - 1;
    const auto at = [&](int i, int column) -> Real& {
        return in_global(M)[(TRIANGLE ? row_start(i) : (long long)i * model.capacity) + column];
    };
    for (int start = 0; start < columns; start += SAMPLE_THREADS) {
        const int column = start + threadIdx.x, source = column + (column >= j);
        const auto wanted = [&](int i) { return i < last && column < (TRIANGLE ? i : columns); };
        Real carry = TRIANGLE && column < j ? at(j, column) : 0;
        for (int top = first; top < last; top += ROWS) {
            Real held[ROWS];
#pragma unroll
            for (int r = 0; r < ROWS; ++r)
                held[r] = wanted(top + r) ? at(top + r, source) : 0;
            __syncthreads();
#pragma unroll
            for (int r = 0; r < ROWS; ++r)
                if (wanted(top + r))
                    at(top + r - TRIANGLE, column) = change(top + r, held[r], carry);
        }
    }
}

// Rotations gather column j of R into one row. Without that row, R is the smaller K's factor.
__device__ void remove_entry(const Model& model, int n_outputs, int j, const Vectors& v) {
    const int m = model.size;
    Real *column = v.z, *cosine = v.a, *sine = v.c;
    for (int i = j + threadIdx.x; i < m; i += SAMPLE_THREADS)
        column[i] = model.factor[row_start(i) + j];
    __syncthreads();
    for (int i = j + 1 + threadIdx.x; i < m; i += SAMPLE_THREADS) {
        Real gathered = 0;
        for (int above = j; above < i; ++above) gathered += column[above] * column[above];
        const Real length = sqrt(gathered + column[i] * column[i]);
        cosine[i] = sqrt(gathered) / length, sine[i] = column[i] / length;
    }
    __syncthreads();

    close_gap<true>(model.factor, model, j + 1, m, j, [&](int i, Real value, Real& carry) {
        const Real rotated = cosine[i] * value - sine[i] * carry;
        carry = cosine[i] * carry + sine[i] * value;
        return rotated;
    });
    const auto unchanged = [](int, Real value, Real&) { return value; };
    if (model.has_covariance) close_gap<true>(model.covariance, model, j + 1, m, j, unchanged);
    close_gap<false>(model.dictionary, model, 0, model.n_inputs, j, unchanged);
    close_gap<false>(model.theta, model, 0, n_outputs, j, unchanged);
}

// For the sample whose k and a have been found.
__device__ Status learn_within_budget(const Feed& feed, Model& model, const Vectors& v, Real gamma) {
    if (model.size == model.capacity) return NEEDS_ROOM;
    if (!model.has_covariance)
        append_targets(feed, v.a);
    else if (!track(feed, v))
        return FAILED;
    append_sample(feed, v.a, gamma);
    change_record([&] { ++model.size; });

    if (model.size > model.max_dictionary) {
        const int n_outputs = feed.call.n_outputs;
        const int j = model.method == SLIDING_WINDOW ? 0 : least_useful(model, n_outputs, v);
        if (j < 0) return FAILED;
        remove_entry(model, n_outputs, j, v);
        change_record([&] { --model.size; });
    }
    return RUNNING;
}
