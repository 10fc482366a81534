// Starts a block: copies a model's next samples into its workspace. A thread block per model.

extern "C" __global__ void __launch_bounds__(MODEL_THREADS) gather(STEP_ARGUMENTS) {
    const Step step = Step::of(tasks, models, workspaces, splits);
    const Model& model = step.model;
    Workspace& work = step.work;
    const Feed feed(*call, model, step.number);
    const int count = next_count(model, *call);
    if (threadIdx.x == 0) work.count = count, work.size = model.size;
    if (warp() == 0) {
        double n_samples = 0;
        for (int t = lane(); t < count; t += WARP) n_samples += !feed.is_question(model.cursor + t);
        n_samples = warp_sum(n_samples);
        if (lane() == 0) work.n_samples = n_samples;
    }

    if (threadIdx.x < count) work.weight[threadIdx.x] = feed.weight(model.cursor + threadIdx.x);
    for (int e = threadIdx.x; e < model.n_inputs * BLOCK; e += MODEL_THREADS)
        if (e % BLOCK < count) work.X[e] = feed.x(model.cursor + e % BLOCK, e / BLOCK);
    if (!call->Y) return;
    for (int e = threadIdx.x; e < call->n_outputs * BLOCK; e += MODEL_THREADS)
        if (e % BLOCK < count) work.Y[e] = feed.y(model.cursor + e % BLOCK, e / BLOCK);
}
