// Starts a block that raises the penalty. Its samples are the next rows of R, with target 0 and
// weight `rise`, so they need no projection and the block goes on at gain. A thread block per model.

extern "C" __global__ void __launch_bounds__(MODEL_THREADS, 2) climb(STEP_ARGUMENTS) {
    const Step step = Step::of(tasks, models, workspaces, splits);
    const Model& model = step.model;
    Workspace& work = step.work;
    const int m = model.size, stride = model.capacity, count = next_count(model, *call);
    if (threadIdx.x == 0) {
        work.count = count, work.size = m, work.largest_diagonal = model.largest_diagonal;
        work.total_weight = work.total_residual = work.n_samples = 0;
    }

    for (int t = warp(); t < count; t += n_warps()) {
        const int length = model.cursor + t + 1;
        const Real* row = in_global(model.factor) + row_start(length - 1);
        for (int i = lane(); i < m; i += WARP)
            in_global(work.A)[t * stride + i] = i < length ? row[i] : 0;
        for (int o = 0; o < call->n_outputs; ++o) {
            const Real f = warp_dot<Real>(row, in_global(model.theta) + o * stride, length);
            if (lane() == 0) work.Y[o * BLOCK + t] = 0, work.f[o * BLOCK + t] = f;
        }
        // P's rounding adds up over the rungs, so it is the whole penalty that counts.
        const Real norm = warp_dot(row, row, length) * (model.penalty / model.rise);
        for (int tile = lane(); tile < divide_up(m, TILE); tile += WARP)
            work.norms[tile * BLOCK + t] = tile == 0 ? norm : 0;
        if (lane() == 0) work.weight[t] = model.rise;
    }
}
