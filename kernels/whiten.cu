// W = U L⁻ᵀ, in the place of U. A thread per dictionary entry.

extern "C" __global__ void __launch_bounds__(TILE, 1) whiten(STEP_ARGUMENTS) {
    alignas(16) __shared__ Gain L[BLOCK][BLOCK];
    const Step step = Step::of(tasks, models, workspaces, splits);
    const Workspace& work = step.work;
    const int stride = step.model.capacity, i = step.tile * TILE + threadIdx.x;
    if (!work.count || step.tile * TILE >= work.size) return;

    Gain* column = in_global(work.U) + i;
    solve_columns(L, work.S, work.count, i < work.size, column, stride,
                  [&](int t) { return column[t * stride]; });
}
