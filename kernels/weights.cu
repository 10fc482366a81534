// α = RᵀRθ, for the models whose α is out of date. A thread block per tile and output.
// `coordinates` holds Rθ between the two kernels, with room for every task's tile.

constexpr int WEIGHT_THREADS = 256;
constexpr int WEIGHT_TILE = 32;

struct WeightTask {
    const Model& model;
    int output, first;
    Real* coordinates;  // this model's, for this output

    __device__ static WeightTask of(const Task* tasks, const Model* models, Real* coordinates,
                                    int n_outputs) {
        const int place = blockIdx.x / n_outputs, output = blockIdx.x % n_outputs;
        const Task task = tasks[place];
        const Model& model = models[task.model];
        coordinates += (long long)(place - task.tile) * WEIGHT_TILE * n_outputs;
        return {model, output, task.tile * WEIGHT_TILE, coordinates + output * model.capacity};
    }

    __device__ bool is_needed() const {
        return model.has_factor && !model.alpha_is_current && first < model.size;
    }
};

extern "C" __global__ void __launch_bounds__(WEIGHT_THREADS)
    coordinates(const Task* tasks, const Model* models, Real* all_coordinates, int n_outputs) {
    const WeightTask task = WeightTask::of(tasks, models, all_coordinates, n_outputs);
    const Model& model = task.model;
    if (!task.is_needed()) return;
    lower_times(model.factor, task.first, min(task.first + WEIGHT_TILE, model.size),
                in_global(model.theta) + task.output * model.capacity,
                [&](int i, Real sum) { task.coordinates[i] = sum; });
}

// A lane per column, and the warps take the rows in turn.
extern "C" __global__ void __launch_bounds__(WEIGHT_THREADS)
    weights(const Task* tasks, const Model* models, Real* all_coordinates, int n_outputs) {
    constexpr int WARPS = WEIGHT_THREADS / WARP;
    static_assert(WEIGHT_TILE == WARP, "a lane per column");
    __shared__ Real shares[WARPS][WARP];
    const WeightTask task = WeightTask::of(tasks, models, all_coordinates, n_outputs);
    const Model& model = task.model;
    if (!task.is_needed()) return;

    const int m = model.size, stride = model.capacity, j = task.first + lane();
    const Real* column = in_global(model.factor) + j;
    Real sum = 0;
#pragma unroll 8
    for (int i = task.first + warp(); i < m; i += WARPS)
        if (j <= i) sum += column[row_start(i)] * task.coordinates[i];
    shares[warp()][lane()] = sum;
    __syncthreads();
    if (warp() != 0 || j >= m) return;
    for (int other = 1; other < WARPS; ++other) sum += shares[other][lane()];
    model.alpha[task.output * stride + j] = sum;
}
