// The two terms of the evidence and their derivatives, for models that hold all their rows and whose
// α is up to date. A warp takes a strip of RᵀR's lower triangle, with a lane per column. It writes
// its own part of `terms`, which is of shape (tasks, 2, FIRST_WIDTH + columns).

constexpr int EVIDENCE_ROWS = 8;
constexpr int FIRST_WIDTH = 3;

extern "C" __global__ void __launch_bounds__(WARP)
    evidence(const Task* tasks, const Model* models, const Call* call, double* terms) {
    const Task task = tasks[blockIdx.x];
    const Model& model = models[task.model];
    const Feed feed(*call, model, task.model);
    const int m = model.size, stride = model.capacity, top = task.tile * EVIDENCE_ROWS;
    const int length = FIRST_WIDTH + call->n_columns;
    const Real *R = in_global(model.factor), *D = in_global(model.dictionary);
    double* out = terms + 2LL * length * blockIdx.x;
    if (lane() == 0)
        for (int index = 0; index < 2 * length; ++index) out[index] = 0;
    const auto add = [&](int place, Real first, Real second) {
        first = warp_sum(first), second = warp_sum(second);
        if (lane() == 0) out[place] += first, out[length + place] += second;
    };

    for (int start = 0; start < min(top + EVIDENCE_ROWS, m); start += WARP) {
        const int j = min(start + lane(), m - 1);
        // Each pair's weight in the derivatives of log|C| and of yᵀC⁻¹y. A column beyond a row's
        // padding reads the next row, but only for a pair that counts for nothing.
        Real first[EVIDENCE_ROWS] = {}, second[EVIDENCE_ROWS] = {}, slopes[EVIDENCE_ROWS] = {};
        for (int k = top; k < m; ++k)
#pragma unroll
            for (int r = 0; r < EVIDENCE_ROWS; ++r)
                first[r] += R[row_start(k) + top + r] * R[row_start(k) + j];

        Real values[2] = {}, traces[2] = {}, straight[2] = {};
        const auto terms_of = [&](int c, int i, Real& own, Real& product) {
            const Real scale = feed.inverse_width(c), *row = D + (long long)c * stride;
            product = (row[i] * scale) * (row[j] * scale);
            own = model.is_radial ? distance_term(model.kernel, (row[i] - row[j]) * scale) : product;
        };
#pragma unroll
        for (int r = 0; r < EVIDENCE_ROWS; ++r) {
            const int i = min(top + r, m - 1);
            // A pair stands for its mirror image too, unless it is on the diagonal.
            const int count = top + r >= m || start + lane() > i ? 0 : j < i ? 2 : 1;
            for (int o = 0; o < call->n_outputs; ++o) {
                const Real* alpha = model.alpha + (long long)o * stride;
                second[r] -= count * alpha[i] * alpha[j];
                if (count == 1) values[1] += alpha[i] * model.theta[(long long)o * stride + i];
            }
            first[r] *= count;
            if (count == 1) {
                values[0] = -2 * log(R[row_start(i) + i]);
                traces[0] = first[r], traces[1] = second[r];
            }
            Real s = 0, products = 0, own, product;
            for (int c = 0; c < model.n_inputs; ++c)
                terms_of(c, i, own, product), s += own, products += product;
            slopes[r] = slope(model, s);
            straight[0] += first[r] * products, straight[1] += second[r] * products;
        }
        add(0, values[0], values[1]);
        add(1, model.ridge * traces[0], model.ridge * traces[1]);
        add(2, model.linear * straight[0], model.linear * straight[1]);

        for (int c = 0; c < model.n_inputs; ++c) {
            Real sums[2] = {}, own, product;
#pragma unroll
            for (int r = 0; r < EVIDENCE_ROWS; ++r) {
                terms_of(c, min(top + r, m - 1), own, product);
                const Real change = slopes[r] * own + 2 * Real(model.linear) * product;
                sums[0] += first[r] * change, sums[1] += second[r] * change;
            }
            add(FIRST_WIDTH + c, sums[0], sums[1]);
        }
    }
}
