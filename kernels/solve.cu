// LLᵀ = S + diag(1 / weight), w = L⁻¹(y − f) and the block's predictions. A thread block per model.
//
// A sample of weight 0 gets a zero column of L, so it is predicted but takes no part in the update.

__device__ void load_gram(const Workspace& work, Square<Gain>& S) {
    constexpr int N = Chunk<Gain>::LENGTH, CHUNKS = BLOCK * BLOCK / N / MODEL_THREADS;
    const auto* shares = reinterpret_cast<const Chunk<Gain>*>(in_global(work.S)) + threadIdx.x;
    Chunk<Gain> sums[CHUNKS] = {};
    for (int part = 0; part < Parts(work.size).count; ++part) {
#pragma unroll
        for (int n = 0; n < CHUNKS; ++n) {
            const Chunk<Gain> share = shares[(part * CHUNKS + n) * MODEL_THREADS];
#pragma unroll
            for (int v = 0; v < N; ++v) sums[n].at[v] += share.at[v];
        }
    }
#pragma unroll
    for (int n = 0; n < CHUNKS; ++n) {
        const int e = (n * MODEL_THREADS + threadIdx.x) * N;
#pragma unroll
        for (int v = 0; v < N; ++v) S[e / BLOCK][e % BLOCK + v] = sums[n].at[v];
    }
}

extern "C" __global__ void __launch_bounds__(MODEL_THREADS, 2) solve(STEP_ARGUMENTS) {
    __shared__ Square<Gain> S;
    __shared__ Gain noise[BLOCK], norms[BLOCK];
    const Step step = Step::of(tasks, models, workspaces, splits);
    const Workspace& work = step.work;
    const int count = work.count;
    if (!count) return;

    load_gram(work, S);
    if (const int t = threadIdx.x; t < count) {
        const Real weight = work.weight[t];
        const Real norm = sum_of_shares(work.norms + t, divide_up(work.size, TILE), BLOCK);
        noise[t] = 1 / weight, norms[t] = weight > 0 ? weight * norm * work.largest_diagonal : 0;
    }
    __syncthreads();

    Gain largest_norm = 0;
    for (int t = 0; t < count; ++t) largest_norm = fmax(largest_norm, norms[t]);
    Status status = needs_double(largest_norm) ? NEEDS_DOUBLE : RUNNING;
    factorise(S, count, [&](int t, Gain diagonal) -> Gain {
        if (threadIdx.x == 0) work.norms[t] = diagonal;
        if (status != RUNNING || !isfinite(noise[t])) return 0;
        const Gain pivot = noise[t] + diagonal;
        if (!pivot_is_sound(pivot)) return status = FAILED, 0;
        return 1 / sqrt(pivot);
    });
    if (status != RUNNING) {
        if (threadIdx.x == 0) step.stop(status);
        return;
    }

    if (threadIdx.x == 0) step.work.largest_norm = largest_norm;
    Gain* factor = in_global(work.S);
    for (int e = threadIdx.x; e < count * BLOCK; e += MODEL_THREADS)
        factor[e] = S[e / BLOCK][e % BLOCK];
    const Feed feed(*call, step.model, step.number);
    for (int o = warp(); o < call->n_outputs; o += n_warps()) {
        Real* f = work.f + o * BLOCK;
        substitute(S, count, work.Y + o * BLOCK, f, [&](int t, Real w, Real prediction) {
            f[t] = w;
            feed.store_prediction(step.model.cursor + t, o, prediction);
        });
    }
}
