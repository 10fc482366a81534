// Which samples join the dictionary, decided on the block's own matrix κ(X, X) − ZᵀZ.
// The same products of Z's rows give f = Zᵀ(Rθ).

// γ, and the rows of Z whose products are needed. A thread per sample.
extern "C" __global__ void __launch_bounds__(BLOCK) screen(STEP_ARGUMENTS) {
    __shared__ int is_candidate[BLOCK];
    const Step step = Step::of(tasks, models, workspaces, splits);
    const Model& model = step.model;
    Workspace& work = step.work;
    const int t = threadIdx.x, n_outputs = call->n_outputs;
    if (!work.count) return;

    Real gamma = 0;
    if (t < work.count) {
        const auto x = column_of(work.X, BLOCK, t);
        gamma = similarity(Feed(*call, model, step.number), x, x) -
                sum_of_shares(work.norms + t, divide_up(model.size, TILE), BLOCK);
        work.gamma[t] = gamma;
    }
    // γ only falls as earlier samples are admitted.
    is_candidate[t] = t < work.count && is_novel(model, gamma, work.weight[t], model.size);
    __syncthreads();
    int place = n_outputs;
    for (int u = 0; u < t; ++u) place += is_candidate[u];
    if (is_candidate[t]) work.chosen[place] = t;
    if (t == BLOCK - 1) work.n_chosen = place + is_candidate[t];
    for (int o = t; o < n_outputs; o += BLOCK) work.chosen[o] = work.count + o;
}

// The chosen rows of Z times every sample's. A thread block per part and THIN rows.
extern "C" __global__ void __launch_bounds__(REAL_THREADS, THIN_BLOCKS) overlap(STEP_ARGUMENTS) {
    __shared__ Tile<Real, THIN, BLOCK>::Panels panels;
    const Step step = Step::of(tasks, models, workspaces, splits);
    const Workspace& work = step.work;
    const Parts parts(work.size);
    Tile<Real, THIN, BLOCK> tile = {step.split * THIN, 0};
    if (!work.count || tile.top >= work.n_chosen || step.tile >= parts.count) return;

    const Matrix<Real> Z = per_sample(work.Z, step);
    const int first = step.tile * parts.length;
    tile.add_product<ALONG, ALONG>(
        panels, {Z.data, Z.stride, work.n_chosen, Z.columns, WHOLE, work.chosen}, Z, first,
        min(first + parts.length, work.size));
    Real* share = work.overlaps + step.tile * (BLOCK + call->n_outputs) * BLOCK;
    tile.write(Matrix<Real>{share, BLOCK, work.n_chosen, work.count});
}

// Fills the diagonal and the candidates' rows of C, and finds f for the old dictionary.
__device__ void load_residuals(const Feed& feed, const Workspace& work, Square<Real>& C) {
    const int n_outputs = feed.call.n_outputs, n_parts = Parts(work.size).count;
    for (int e = threadIdx.x; e < BLOCK * BLOCK; e += MODEL_THREADS) {
        const int t = e / BLOCK, u = e % BLOCK;
        C[t][u] = t == u && t < work.count ? work.gamma[t] : 0;
    }
    __syncthreads();
    for (int e = threadIdx.x; e < work.n_chosen * BLOCK; e += MODEL_THREADS) {
        const int row = e / BLOCK, u = e % BLOCK, t = work.chosen[row];
        if (u >= work.count) continue;
        const Real sum = sum_of_shares(work.overlaps + e, n_parts, (BLOCK + n_outputs) * BLOCK);
        if (row < n_outputs)
            work.f[e] = sum;
        else if (u > t)
            C[t][u] =
                similarity(feed, column_of(work.X, BLOCK, t), column_of(work.X, BLOCK, u)) - sum;
    }
    __syncthreads();
}

// Factorises C in order, passing over pivots up to ν. Its rows are what Z gains. Then writes all
// but R's rows of the admitted samples beyond model.size. A thread block per model.
extern "C" __global__ void __launch_bounds__(MODEL_THREADS, 2) admit(STEP_ARGUMENTS) {
    __shared__ Square<Real> C;
    __shared__ Real weights[BLOCK];
    __shared__ int admitted[BLOCK];
    const Step step = Step::of(tasks, models, workspaces, splits);
    const Model& model = step.model;
    const Workspace& work = step.work;
    const int m = model.size, stride = model.capacity, count = work.count;
    if (!count) return;

    if (threadIdx.x < count) weights[threadIdx.x] = work.weight[threadIdx.x];
    load_residuals(Feed(*call, model, step.number), work, C);
    Status status = RUNNING;
    int n_new = 0;
    double total_weight = 0, total_residual = 0, lightest = 1 / model.largest_diagonal;
    factorise(C, count, [&](int t, Real gamma) -> Real {
        if (status == RUNNING && !residual_is_sound(model, gamma)) status = FAILED;
        if (threadIdx.x == 0) work.gamma[t] = gamma;
        total_weight += weights[t];
        if (status != RUNNING || !is_novel(model, gamma, weights[t], m + n_new))
            return total_residual += weights[t] * fmax(gamma, Real(0)), 0;
        if (m + n_new == stride) return status = NEEDS_ROOM, 0;
        if (threadIdx.x == 0) admitted[n_new] = t;
        ++n_new, lightest = weights[t] < lightest ? weights[t] : lightest;
        return 1 / sqrt(gamma + Real(model.ridge));
    });
    if (status != RUNNING) {
        if (threadIdx.x == 0) step.stop(status);
        return;
    }

    if (threadIdx.x == 0) {
        step.work.size = m + n_new, step.work.largest_diagonal = 1 / lightest;
        step.work.total_weight = total_weight, step.work.total_residual = total_residual;
    }
    // An admitted sample is learned here, so its column is free to carry its entry's penalty.
    if (const int t = threadIdx.x; t < count && C[t][t] != 0)
        work.weight[t] = model.penalty * C[t][t] * C[t][t];
    if (!n_new) return;
    // Here w is what Rθ gains, and f gains its product with Z's new rows.
    for (int o = warp(); o < call->n_outputs; o += n_warps()) {
        Real* f = work.f + o * BLOCK;
        substitute(C, count, work.Y + o * BLOCK, f, [&](int t, Real, Real sum) { f[t] = sum; });
    }
    for (int e = threadIdx.x; e < n_new * BLOCK; e += MODEL_THREADS) {
        const int j = e / BLOCK, u = e % BLOCK, t = admitted[j];
        work.L[e] = u < n_new ? C[t][admitted[u]] : 0;
        if (u < count) work.U[u * stride + m + j] = work.Z[u * stride + m + j] = C[t][u];
        for (int c = u; c < model.n_inputs; c += BLOCK)
            model.dictionary[(long long)c * stride + m + j] = work.X[c * BLOCK + t];
        for (int o = u; o < call->n_outputs; o += BLOCK)
            model.theta[o * stride + m + j] = work.Y[o * BLOCK + t];
        if (u == 0) work.chosen[j] = t, model.covariance[row_start(m + j) + m + j] = 1 / weights[t];
    }
}
