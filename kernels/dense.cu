// Copies between models and the dense matrices that cuBLAS and cuSOLVER take. A warp per matrix row.
// `indices` has each matrix's index in the table, and `size` is a multiple of DENSE_THREADS / WARP.

constexpr int DENSE_THREADS = 256;

__device__ long long get_dense_row() { return (long long)blockIdx.x * (DENSE_THREADS / WARP) + warp(); }

// R is (matrices, size, size). Beyond a model's size it is the identity.
extern "C" __global__ void __launch_bounds__(DENSE_THREADS)
    unpack_factor(const long long* indices, const Model* models, int size, Real* R) {
    const long long row = get_dense_row();
    const Model& model = models[indices[row / size]];
    const int i = row % size;
    const Real* packed = i < model.size ? model.factor + row_start(i) : nullptr;
    for (int j = lane(); j < size; j += WARP)
        R[row * size + j] = packed && j <= i ? packed[j] : Real(j == i);
}

// P is (matrices, size, size), theta is (matrices, size, outputs) and energy is (matrices, outputs).
extern "C" __global__ void __launch_bounds__(DENSE_THREADS)
    store_state(const long long* indices, const Model* models, int size, int n_outputs,
                const Real* P, const Real* theta, const Real* energy) {
    const long long row = get_dense_row();
    const Model& model = models[indices[row / size]];
    const int i = row % size;
    if (i >= model.size) return;
    for (int j = lane(); j <= i; j += WARP) {
        // A promoted model's P has the type of its R.
        if (model.promoted)
            reinterpret_cast<Real*>(model.covariance)[row_start(i) + j] = P[row * size + j];
        else
            model.covariance[row_start(i) + j] = P[row * size + j];
    }
    for (int o = lane(); o < n_outputs; o += WARP) {
        model.theta[(long long)o * model.capacity + i] = theta[row * n_outputs + o];
        if (i == 0) model.energy[o] = energy[row / size * n_outputs + o];
    }
}
