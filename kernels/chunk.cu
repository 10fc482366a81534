// The direct solver's steps on a chunk of rows: K = κ(X, D), Z = KRᵀ and G += ZᵀZ.
//
// The arrays of a batch are dense, padded to `length` rows and `stride` entries, and zero beyond
// each model's size. Both are multiples of TILE. `slot` is a model's index in these arrays.

constexpr int CHUNK_THREADS = 256;  // in the steps that are not products

struct ChunkSpan {
    int model;        // index in the table
    int count;        // rows in this chunk
    int first_entry;  // K and Z are up to date below this column
};

#define CHUNK_ARGUMENTS \
    const ChunkSpan *spans, const Model *models, const Call *call, int length, int stride

// X is (slots, columns, length), and `row_indices` is (slots, length).
// A thread block per slot and TILE rows.
extern "C" __global__ void __launch_bounds__(CHUNK_THREADS)
    gather_chunk(CHUNK_ARGUMENTS, const long long* row_indices, Real* X) {
    const long long slot = blockIdx.x / (length / TILE);
    const int t = blockIdx.x % (length / TILE) * TILE + threadIdx.x % TILE;
    const ChunkSpan span = spans[slot];
    const Feed feed(*call, models[span.model], span.model);
    for (int c = threadIdx.x / TILE; c < feed.model.n_inputs; c += CHUNK_THREADS / TILE)
        X[(slot * call->n_columns + c) * length + t] =
            t < span.count ? feed.read_input(row_indices[slot * length + t], c) : 0;
}

// The indices of a thread block, in a grid of (slots, length / TILE, stride / TILE).
struct ChunkTile {
    long long slot;
    int top, column_tile;

    __device__ ChunkTile(int length, int stride)
        : slot(blockIdx.x / (stride / TILE) / (length / TILE)),
          top(blockIdx.x / (stride / TILE) % (length / TILE) * TILE),
          column_tile(blockIdx.x % (stride / TILE)) {}
};

// K is (slots, length, stride).
extern "C" __global__ void __launch_bounds__(CHUNK_THREADS, 2)
    evaluate_chunk(CHUNK_ARGUMENTS, const Real* X, Real* K) {
    constexpr int N = 8;  // rows that share each load of D
    const ChunkTile tile(length, stride);
    const ChunkSpan span = spans[tile.slot];
    const Model model = models[span.model];
    const Call settings = *call;
    const Feed feed(settings, model, span.model);
    const int i = tile.column_tile * TILE + threadIdx.x % TILE;
    if (i < span.first_entry) return;

    const int stop = min(tile.top + TILE, span.count);
#pragma unroll 1
    for (int first = tile.top + threadIdx.x / TILE * N; first < stop;
         first += CHUNK_THREADS / TILE * N) {
        const Real* inputs = X + tile.slot * settings.n_columns * length + first;
        Real values[N] = {};
        if (i < model.size) evaluate_columns(feed, i, inputs, length, values);
#pragma unroll
        for (int n = 0; n < N; ++n) K[(tile.slot * length + first + n) * stride + i] = values[n];
    }
}

// Z has the shape of K. Tiles are counted from the last entry, as in `project`.
extern "C" __global__ void __launch_bounds__(REAL_THREADS, REAL_BLOCKS)
    project_chunk(CHUNK_ARGUMENTS, Real* K, Real* Z) {
    __shared__ Tile<Real, TILE, TILE>::Panels panels;
    const ChunkTile index(length, stride);
    const ChunkSpan span = spans[index.slot];
    const Model& model = models[span.model];
    const int m = model.size;
    const int end = divide_up(m, DEPTH) * DEPTH - index.column_tile * TILE;
    if (index.top >= span.count || min(end, m) <= span.first_entry) return;

    const long long offset = index.slot * length * stride;
    Tile<Real, TILE, TILE> tile = {index.top, end - TILE};
    tile.add_product<ALONG, ALONG>(panels, Matrix<Real>{K + offset, stride, span.count, m},
                                   Matrix<Real>{model.factor, model.capacity, m, m, LOWER}, 0, end);
    tile.write(Matrix<Real>{Z + offset, stride, span.count, m});
}

// Gives each row the z that it had in its turn, and computes its γ. A warp per row.
// Coordinate i is 0 before position admitted_at[i], and 1 / R[i][i] at that position.
// The padding becomes 0. An invalid γ sets z to NaN, which makes G fail its check.
extern "C" __global__ void __launch_bounds__(CHUNK_THREADS)
    screen_chunk(CHUNK_ARGUMENTS, const Real* X, const long long* positions,
                 const long long* admitted_at, Real* Z, Real* gammas) {
    const long long row = (long long)blockIdx.x * (CHUNK_THREADS / WARP) + warp();
    const long long slot = row / length;
    const int t = row % length;
    const ChunkSpan span = spans[slot];
    const Model& model = models[span.model];
    const int m = model.size;
    Real* z = Z + row * stride;
    for (int i = lane(); i < stride; i += WARP)
        if (i >= m || t >= span.count) z[i] = 0;
    if (t >= span.count) {
        if (lane() == 0) gammas[row] = 0;
        return;
    }

    admitted_at += slot * stride;
    const long long position = positions[row];
    if (m && position <= admitted_at[m - 1])
        for (int i = lane(); i < m; i += WARP)
            if (position <= admitted_at[i])
                z[i] = position == admitted_at[i] ? 1 / model.factor[row_start(i) + i] : 0;
    const auto x = column_of(X + slot * call->n_columns * length, length, t);
    const Real gamma = similarity(Feed(*call, model, span.model), x, x) - warp_dot<Real>(z, z, m);
    if (lane() != 0) return;
    gammas[row] = gamma;
    // An admitted row has ‖z‖² = κ(x, x) + ε.
    if (!residual_is_sound(model, gamma + model.ridge)) z[0] = nan("");
}

// G is (slots, stride, stride). A thread block per slot and tile of its lower triangle.
extern "C" __global__ void __launch_bounds__(REAL_THREADS, REAL_BLOCKS)
    accumulate_chunk(CHUNK_ARGUMENTS, Real* Z, Real* G) {
    __shared__ Tile<Real, TILE, TILE>::Panels panels;
    const int tile_count = stride / TILE * (stride / TILE + 1) / 2;
    const long long slot = blockIdx.x / tile_count;
    const ChunkSpan span = spans[slot];
    const int m = models[span.model].size;
    auto tile = get_lower_tile<Real>(blockIdx.x % tile_count);
    if (!span.count || tile.top >= m) return;

    const Matrix<Real> rows = {Z + slot * length * stride, stride, span.count, m};
    tile.add_product<DOWN, DOWN>(panels, rows, rows, 0, span.count);
    tile.add_to(Matrix<Real>{G + slot * stride * stride, stride, m, m}, 1);
}
