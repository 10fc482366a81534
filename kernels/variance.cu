// Ends a block that only predicts: the standard deviation of a new observation, from γ and aᵀPa.
// A thread block per model.

extern "C" __global__ void __launch_bounds__(MODEL_THREADS, 2) variance(STEP_ARGUMENTS) {
    const Step step = Step::of(tasks, models, workspaces, splits);
    Model& model = step.model;
    const Workspace& work = step.work;
    const Feed feed(*call, model, step.number);
    const int stride = model.capacity, n_outputs = call->n_outputs;
    const Totals totals = Totals::of(model);

    for (int t = warp(); t < work.count; t += n_warps()) {
        const double spread = warp_dot<Gain>(in_global(work.A) + t * stride,
                                             in_global(work.U) + t * stride, work.size);
        const double relative = totals.variance(model.penalty, work.gamma[t], model.omits_noise) +
                                fmax(spread, 0.0) / totals.n_samples;
        for (int o = lane(); o < n_outputs; o += WARP)
            feed.store_deviation(model.cursor + t, o, model.energy[o] * relative);
    }
    __syncthreads();
    if (threadIdx.x == 0) model.cursor += work.count;
}

// Before a block is committed: each sample's deviations and γ, from the model as it would be in
// that sample's turn. A thread block per model, and a thread per sample and output.
extern "C" __global__ void __launch_bounds__(MODEL_THREADS, 2) detail(STEP_ARGUMENTS) {
    const Step step = Step::of(tasks, models, workspaces, splits);
    const Model& model = step.model;
    const Workspace& work = step.work;
    const Feed feed(*call, model, step.number);
    const int t = threadIdx.x % BLOCK;
    if (t >= work.count) return;

    Totals totals = Totals::of(model);
    double spread = work.norms[t];
    for (int u = 0, size = model.size; u <= t; ++u) {
        const Real given = feed.weight(model.cursor + u), gamma = work.gamma[u];
        const bool admitted = is_novel(model, gamma, given, size);
        // An admitted sample's column was a − e, so its spread has its own entry's part too.
        if (u == t && admitted) spread -= 1 / given;
        if (u == t) break;
        size += admitted, totals.n_samples += !feed.is_question(model.cursor + u);
        totals.weight += given, totals.residual += admitted ? 0 : given * fmax(gamma, Real(0));
    }
    const double relative = totals.variance(model.penalty, work.gamma[t], false) +
                            fmax(spread, 0.0) / totals.n_samples;
    if (threadIdx.x < BLOCK) feed.store_novelty(model.cursor + t, work.gamma[t]);
    for (int o = threadIdx.x / BLOCK; o < call->n_outputs; o += MODEL_THREADS / BLOCK) {
        const Real* w = in_global(work.f) + o * BLOCK;
        double energy = model.energy[o];
        for (int u = 0; u < t; ++u) energy += w[u] * w[u];
        feed.store_deviation(model.cursor + t, o, energy * relative);
    }
}
