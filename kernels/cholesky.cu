// R and α of exact models, which hold all of their m = model.size rows: R = L⁻¹, where LLᵀ = K + εI.
//
// Gaussian elimination of [K + εI | I], a block of rows at a time, in the one triangle `factor`.
// Before the block at row `top`, the rows above it are R's. The other rows have what is left of I in
// the columns before `top`, and the Schur complement in the rest.
//
// A model whose pivot fails the guard gets NaN throughout, so the host need not read its status.

static_assert(BLOCK == TILE, "a block of rows is one row of tiles");

// The scratch memory at model.vectors.
struct EliminationWorkspace {
    Real* L;  // (BLOCK, BLOCK): the diagonal block's factor, as triangle.cuh holds it
    Real* W;  // (max(BLOCK, outputs), capacity): the block's rows after the solve. Finally (Rθ)ᵀ

    __device__ explicit EliminationWorkspace(const Model& model)
        : L(in_global(model.vectors)), W(L + BLOCK * BLOCK) {}
};

// Each model has `splits` thread blocks. Those that lie beyond its size return at once.
#define ELIMINATION_ARGUMENTS const Model *models, const Call *call, int splits, int top

// D = X and θ = Y. A thread per row.
extern "C" __global__ void __launch_bounds__(TILE) gather_rows(ELIMINATION_ARGUMENTS) {
    const int model_index = blockIdx.x / splits;
    const Model& model = models[model_index];
    const Feed feed(*call, model, model_index);
    const int i = blockIdx.x % splits * TILE + threadIdx.x;
    if (i >= model.size) return;
    const long long stride = model.capacity;
    for (int c = 0; c < model.n_inputs; ++c)
        in_global(model.dictionary)[c * stride + i] = feed.x(model.cursor + i, c);
    for (int o = 0; o < call->n_outputs; ++o)
        in_global(model.theta)[o * stride + i] = feed.y(model.cursor + i, o);
}

// K = κ(D, D). A thread block per tile of the lower triangle.
extern "C" __global__ void __launch_bounds__(MODEL_THREADS, 2)
    evaluate_triangle(ELIMINATION_ARGUMENTS) {
    constexpr int N = 8;  // rows that a thread evaluates at once
    const int model_index = blockIdx.x / splits;
    const Model model = models[model_index];
    const Call settings = *call;
    const Feed feed(settings, model, model_index);
    const auto tile = get_lower_tile<Real>(blockIdx.x % splits);
    const int j = tile.start + threadIdx.x % TILE;
    const int stop = min(tile.top + TILE, model.size);
    if (j >= model.size) return;
#pragma unroll 1
    for (int first = tile.top + threadIdx.x / TILE * N; first < stop; first += MODEL_THREADS / TILE * N) {
        Real values[N];
        // `first` is a multiple of N, so entries past model.size still lie inside a row of Dᵀ.
        evaluate_columns(feed, j, model.dictionary + first, model.capacity, values);
#pragma unroll
        for (int n = 0; n < N; ++n)
            if (const int i = first + n; j <= i && i < stop)
                in_global(model.factor)[row_start(i) + j] = values[n];
    }
}

// The Cholesky factor of the diagonal block, with ε added to each pivot. A thread block per model.
extern "C" __global__ void __launch_bounds__(MODEL_THREADS, 2)
    factorize_diagonal(ELIMINATION_ARGUMENTS) {
    __shared__ Square<Real> S;
    const Model& model = models[blockIdx.x];
    const int count = min(model.size - top, BLOCK);
    if (count <= 0) return;
    for (int e = threadIdx.x; e < BLOCK * BLOCK; e += MODEL_THREADS) {
        const int t = e / BLOCK;
        const int u = e % BLOCK;
        S[u][t] = u <= t && t < count ? in_global(model.factor)[row_start(top + t) + top + u] : 0;
    }
    __syncthreads();
    factorise(S, count, [&](int, Real gamma) -> Real {
        return residual_is_sound(model, gamma) ? 1 / sqrt(gamma + model.ridge) : nan("");
    });
    Real* L = EliminationWorkspace(model).L;
    for (int e = threadIdx.x; e < count * BLOCK; e += MODEL_THREADS) L[e] = S[e / BLOCK][e % BLOCK];
}

// W = the block's rows, solved with that factor. Up to the diagonal they are R's rows, and beyond
// the block they are Lᵀ's. A thread per column.
extern "C" __global__ void __launch_bounds__(TILE, 1) solve_panel(ELIMINATION_ARGUMENTS) {
    alignas(16) __shared__ Real L[BLOCK][BLOCK];
    const Model& model = models[blockIdx.x / splits];
    const EliminationWorkspace workspace(model);
    const int m = model.size;
    const int stride = model.capacity;
    const int count = min(m - top, BLOCK);
    const int first = blockIdx.x % splits * TILE;
    const int i = first + threadIdx.x;
    if (count <= 0 || first >= m) return;

    Real* triangle = in_global(model.factor);
    const bool is_below = first > top && i < m;  // Its values are stored transposed, in row i.
    solve_columns(L, workspace.L, count, i < stride, workspace.W + i, stride, [&](int u) -> Real {
        if (first < top) return triangle[row_start(top + u) + i];
        return is_below ? triangle[row_start(i) + top + u] : i == top + u;
    });
#pragma unroll 4
    for (int u = 0; u < count; ++u) {
        if (is_below)
            triangle[row_start(i) + top + u] = 0;  // From now on it holds an element of I's part.
        else if (i <= ((top + u) | (ROW_STEP - 1)))  // with the zeros that pad the row
            triangle[row_start(top + u) + i] = workspace.W[u * stride + i];
    }
}

// The rows below the block lose WᵀW. A thread block per tile of those rows.
extern "C" __global__ void __launch_bounds__(REAL_THREADS, REAL_BLOCKS)
    update_trailing(ELIMINATION_ARGUMENTS) {
    __shared__ Tile<Real, TILE, TILE>::Panels panels;
    const Model& model = models[blockIdx.x / splits];
    const int m = model.size;
    const int tile_row = top / TILE + 1;
    auto tile = get_lower_tile<Real>(tile_row * (tile_row + 1) / 2 + blockIdx.x % splits);
    if (tile.top >= m) return;
    const Matrix<Real> W = {EliminationWorkspace(model).W, model.capacity, BLOCK, m};
    tile.add_product<DOWN, DOWN>(panels, W, W, 0, BLOCK);
    tile.add_to(Matrix<Real>{model.factor, model.capacity, m, m, LOWER}, -1);
}

// α = RᵀRθ. A thread block per model and output.
extern "C" __global__ void __launch_bounds__(MODEL_THREADS) solve_alpha(ELIMINATION_ARGUMENTS) {
    const Model& model = models[blockIdx.x / splits];
    const int offset = blockIdx.x % splits * model.capacity;
    Real* coordinates = EliminationWorkspace(model).W + offset;
    lower_times(model.factor, 0, model.size, in_global(model.theta) + offset,
                [&](int i, Real sum) { coordinates[i] = sum; });
    __syncthreads();
    multiply_transposed(model.factor, model.size, coordinates, 0, in_global(model.alpha) + offset);
}
