// Compares each kind of tiled product with scalar arithmetic, and sets *mismatch if one differs.
// The host runs it before it trusts a program that has tensor cores. One thread block per kernel.
//
// `values` holds two squares of CHECKED_SIZE: the operands, from −1 to 1, and then scratch.

constexpr int CHECKED_SIZE = 128;  // long enough that every stage of the pipeline is reused

template <typename T>
__device__ double read_term(const Matrix<T>& matrix, Direction direction, int position, int term) {
    const int i = direction == ALONG ? position : term;
    const int j = direction == ALONG ? term : position;
    return j < matrix.end_of(i) ? matrix.data[matrix.start_of(i) + j] : 0;
}

// The sums end inside a panel, and the right operand is a triangle, so that the masks are used.
template <typename T, int HEIGHT, Direction LEFT, Direction RIGHT>
__device__ void check_product(typename Tile<T, HEIGHT, TILE>::Panels& panels, T* values, int* mismatch) {
    constexpr int TERMS = CHECKED_SIZE - 3;
    constexpr double TOLERANCE = sizeof(T) == 8 ? 1e-12 : 1e-4;
    const Matrix<T> left = {values, CHECKED_SIZE, TERMS, TERMS};
    const Matrix<T> right = {values, CHECKED_SIZE, TERMS, TERMS, LOWER};
    const Matrix<T> out = {values + CHECKED_SIZE * CHECKED_SIZE, CHECKED_SIZE, TERMS, TERMS};
    Tile<T, HEIGHT, TILE> tile = {0, DEPTH};
    tile.template add_product<LEFT, RIGHT>(panels, left, right, RIGHT == DOWN ? DEPTH : 0, TERMS);
    tile.write(out);
    __syncthreads();
#pragma unroll 1
    for (int e = threadIdx.x; e < HEIGHT * TILE; e += blockDim.x) {
        const int row = e / TILE;
        const int column = tile.start + e % TILE;
        double error = out.data[out.start_of(row) + column];
#pragma unroll 1
        for (int k = 0; k < TERMS; ++k)
            error -= read_term(left, LEFT, row, k) * read_term(right, RIGHT, column, k);
        if (!(fabs(error) <= TOLERANCE)) atomicExch(mismatch, true);
    }
}

template <typename T>
union CheckedPanels {
    typename Tile<T, TILE, TILE>::Panels square;
    typename Tile<T, THIN, TILE>::Panels thin;
};

template <typename T>
__device__ void check_products(CheckedPanels<T>& panels, T* values, int* mismatch) {
    check_product<T, TILE, ALONG, ALONG>(panels.square, values, mismatch);
    check_product<T, TILE, ALONG, DOWN>(panels.square, values, mismatch);
    check_product<T, TILE, DOWN, DOWN>(panels.square, values, mismatch);
    check_product<T, THIN, ALONG, ALONG>(panels.thin, values, mismatch);
    check_product<T, THIN, ALONG, DOWN>(panels.thin, values, mismatch);
}

extern "C" __global__ void __launch_bounds__(REAL_THREADS, 1) check_real(Real* values, int* mismatch) {
    __shared__ CheckedPanels<Real> panels;
    check_products(panels, values, mismatch);
}

// Where P has the type of R, check_real has covered it.
extern "C" __global__ void __launch_bounds__(GAIN_THREADS, 1) check_gain(Gain* values, int* mismatch) {
    __shared__ CheckedPanels<Gain> panels;
    if constexpr (sizeof(Gain) < sizeof(Real)) check_products(panels, values, mismatch);
}
