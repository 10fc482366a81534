// Ends a block that predicts many outputs: f = αᵀK is one matrix product. α must be up to date.

// A thread block per model and TILE outputs.
extern "C" __global__ void __launch_bounds__(REAL_THREADS, REAL_BLOCKS) multiply_outputs(STEP_ARGUMENTS) {
    __shared__ Tile<Real, TILE, BLOCK>::Panels panels;
    const Step step = Step::of(tasks, models, workspaces, splits);
    const Workspace& work = step.work;
    if (!work.count) return;

    Tile<Real, TILE, BLOCK> tile = {step.split * TILE, 0};
    const Matrix<Real> alpha = {step.model.alpha, step.model.capacity, call->n_outputs, work.size};
    tile.add_product<ALONG, ALONG>(panels, alpha, per_sample(work.K, step), 0, work.size);
    tile.write(Matrix<Real>{work.f, BLOCK, call->n_outputs, work.count});
}

// A thread block per model and TILE outputs.
extern "C" __global__ void __launch_bounds__(MODEL_THREADS) store_outputs(STEP_ARGUMENTS) {
    const Step step = Step::of(tasks, models, workspaces, splits);
    const Feed feed(*call, step.model, step.number);
    const int o = step.split * TILE + threadIdx.x % TILE;
    if (o >= call->n_outputs) return;
    for (int t = threadIdx.x / TILE; t < step.work.count; t += MODEL_THREADS / TILE)
        feed.store_prediction(step.model.cursor + t, o, step.work.f[o * BLOCK + t]);
}

// Adds the squared and the absolute errors to result rows `destination` and `destination` + 1.
// A thread block per model and TILE outputs, with a thread per output.
extern "C" __global__ void __launch_bounds__(TILE) score_outputs(STEP_ARGUMENTS) {
    const Step step = Step::of(tasks, models, workspaces, splits);
    const Workspace& work = step.work;
    const int n_outputs = call->n_outputs;
    const int o = step.split * TILE + threadIdx.x;
    if (o >= n_outputs) return;
    double* sums = call->results + step.model.destination * n_outputs + o;
    double squared = 0, absolute = 0;
    for (int t = 0; t < work.count; ++t) {
        const double error = work.Y[o * BLOCK + t] - work.f[o * BLOCK + t];
        squared += error * error;
        absolute += fabs(error);
    }
    sums[0] += squared;
    sums[n_outputs] += absolute;
}

// A thread block per model.
extern "C" __global__ void __launch_bounds__(WARP) advance_cursor(STEP_ARGUMENTS) {
    const Step step = Step::of(tasks, models, workspaces, splits);
    if (threadIdx.x == 0) step.model.cursor += step.work.count;
}
