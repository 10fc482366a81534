// What one model's block of samples passes from each step to the next.
//
// The host defines BLOCK (the most samples in a block), TILE (dictionary entries per thread block)
// and SLICE (samples per thread block). No result depends on SLICE.
//
// Until the last step, downdate, the steps write to a model only beyond its size. So a pause or an
// interruption between any two launches commits nothing.

constexpr int MODEL_THREADS = 256;  // in the steps that are not products
constexpr int THIN = 16;            // rows per thread block, in the products of a few chosen rows
constexpr int MOST_PARTS = 8, SHORTEST_PART = 128;

struct Workspace {
    // A row of BLOCK values per input or output.
    Real* X;
    Real* Y;
    Real* f;  // Aᵀθ, then w
    // A value per sample.
    Real* gamma;
    Real* weight;  // in the update of P and θ
    int* chosen;   // rows of Z: the outputs' and the candidates', then the admitted samples'
    // A row of `capacity` values per sample. K and Z go on with a row per output: θ, and so Rθ.
    Real* K;  // κ(D, X), then ZᵀR for the admitted samples
    Real* Z;
    Gain* A;
    Gain* U;  // Z in P's type, then PA, then W
    // Rows of BLOCK values.
    Real* norms;     // per tile, its share of ‖z‖², then of ‖a‖². Then aᵀPa, in each sample's turn
    Real* overlaps;  // per part and chosen row, its products with each sample's z
    Real* L;         // L₂₂ᵀ, with its diagonal inverted
    Gain* S;         // per part, its share of AᵀU; then Lᵀ likewise
    double total_weight, total_residual, largest_diagonal, largest_norm;  // of this block
    int count;  // samples in this block; 0 makes the remaining steps skip the model
    int n_samples;  // of those, the ones that count as seen
    int n_chosen;
    int size;  // of the dictionary, with the samples admitted so far
};

// Every step takes the same arguments. Each task has `splits` thread blocks.
#define STEP_ARGUMENTS \
    const Task *tasks, Model *models, Workspace *workspaces, const Call *call, int splits

// What one thread block works on.
struct Step {
    int number, tile, split;
    Model& model;
    Workspace& work;

    __device__ static Step of(const Task* tasks, Model* models, Workspace* workspaces, int splits) {
        const Task task = tasks[blockIdx.x / splits];
        return {task.model, task.tile, int(blockIdx.x % splits), models[task.model],
                workspaces[task.model]};
    }

    // For one thread to call, when no other will read the count again.
    __device__ void stop(Status status) const { model.status = status, work.count = 0; }
};

// How many samples a model's next block has.
__device__ int next_count(const Model& model, const Call& call) {
    const long long left = model.status == RUNNING ? model.stop - model.cursor : 0;
    return min(left, (long long)call.block_length);
}

__device__ int divide_up(int value, int step) { return (value + step - 1) / step; }

// A sum over the dictionary is split among thread blocks. The parts depend on m alone, so that a
// model has the same bits in any batch.
struct Parts {
    int length, count;

    __device__ explicit Parts(int m)
        : length(max(SHORTEST_PART, divide_up(m, MOST_PARTS * 16) * 16)),
          count(divide_up(m, length)) {}
};

// The sum, in order, of what several thread blocks wrote `stride` apart.
template <typename T>
__device__ T sum_of_shares(const T* first, int count, int stride) {
    T sum = 0;
    for (int top = 0; top < count; top += MOST_PARTS) {
        T held[MOST_PARTS];  // All are loaded before any is used, so that they travel together.
#pragma unroll
        for (int n = 0; n < MOST_PARTS; ++n)
            held[n] = top + n < count ? in_global(first)[(top + n) * stride] : 0;
#pragma unroll
        for (int n = 0; n < MOST_PARTS; ++n) sum += held[n];
    }
    return sum;
}
