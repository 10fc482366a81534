// R gains the rows L₂₂⁻¹ [−ZᵀR, I] of the admitted samples.

// ZᵀR, into the memory of K. A thread block per tile of the dictionary and THIN samples.
extern "C" __global__ void __launch_bounds__(REAL_THREADS, THIN_BLOCKS) extend(STEP_ARGUMENTS) {
    __shared__ Tile<Real, THIN, TILE>::Panels panels;
    const Step step = Step::of(tasks, models, workspaces, splits);
    const Workspace& work = step.work;
    const int m = step.model.size, stride = step.model.capacity, n_new = work.size - m;
    Tile<Real, THIN, TILE> tile = {step.split * THIN, step.tile * TILE};
    if (!work.count || tile.top >= n_new || tile.start >= m) return;

    tile.add_product<ALONG, DOWN>(panels, {work.Z, stride, n_new, m, WHOLE, work.chosen},
                                  triangle_of(step.model.factor, step, m), tile.start, m);
    tile.write(Matrix<Real>{work.K, stride, n_new, m});
}

// Solves with L₂₂ in that memory, and copies the rows to R. A thread per dictionary entry.
extern "C" __global__ void __launch_bounds__(TILE, 1) append(STEP_ARGUMENTS) {
    alignas(16) __shared__ Real L[BLOCK][BLOCK];
    const Step step = Step::of(tasks, models, workspaces, splits);
    const Workspace work = step.work;
    const int m = step.model.size, stride = step.model.capacity, n_new = work.size - m;
    const int i = step.tile * TILE + threadIdx.x;
    if (!work.count || !n_new || step.tile * TILE >= work.size) return;

    solve_columns(L, work.L, n_new, i < work.size, work.K + i, stride,
                  [&](int j) { return i < m ? -in_global(work.K)[j * stride + i] : i == m + j; });

    // An admitted sample's column of A is to be a − e, which is −s times its row of R.
    if (i >= work.size) return;
#pragma unroll 4
    for (int j = 0; j < n_new; ++j) {
        if (i <= m + j)
            in_global(step.model.factor)[row_start(m + j) + i] = in_global(work.K)[j * stride + i];
        const int place = __ldg(work.chosen + j) * stride + i;
        in_global(work.U)[place] = in_global(work.Z)[place] =
            i == m + j ? -1 / work.L[j * BLOCK + j] : 0;
    }
}

// Ends a block that only selects entries. If the call has results, those of the admitted samples
// become 1. A thread block per model.
extern "C" __global__ void __launch_bounds__(BLOCK) commit_admissions(STEP_ARGUMENTS) {
    const Step step = Step::of(tasks, models, workspaces, splits);
    Model& model = step.model;
    const Workspace& work = step.work;
    if (!work.count) return;
    if (const int j = threadIdx.x; call->results && j < work.size - model.size)
        *Feed(*call, model, step.number).result(model.cursor + work.chosen[j]) = 1;
    __syncthreads();
    if (threadIdx.x != 0) return;
    model.size = work.size;
    model.samples_seen += work.n_samples;
    model.cursor = work.size == model.max_dictionary ? model.stop : model.cursor + work.count;
}
