// Moves models into new memory, to grow them or to promote P, and zeroes the rest of it.
// Each model's rows are dealt out among `shares` thread blocks. The table takes the new records.

constexpr int RELOCATE_THREADS = 256;

// Rows keep their places, whatever the capacity.
template <typename To, typename From>
__device__ void copy_triangle(To* to, const From* from, const Model& moved, const Model& old,
                              int share, int shares) {
    const int used = row_start(old.size), length = row_start(moved.capacity);
#pragma unroll 4
    for (int e = share * RELOCATE_THREADS + threadIdx.x; e < length; e += shares * RELOCATE_THREADS)
        to[e] = e < used ? To(__ldg(from + e)) : To(0);
}

__device__ void copy_rows(Real* to, const Real* from, const Model& moved, const Model& old,
                          int rows, int share, int shares) {
    for (long long row = share * n_warps() + warp(); row < rows; row += shares * n_warps())
        for (int j = lane(); j < moved.capacity; j += WARP)
            to[row * moved.capacity + j] = j < old.size ? __ldg(from + row * old.capacity + j) : 0;
}

extern "C" __global__ void __launch_bounds__(RELOCATE_THREADS, 2)
    relocate(const long long* numbers, const Model* old_models, const Model* moved_models,
             Model* models, int n_outputs, int shares) {
    const int place = blockIdx.x / shares, share = blockIdx.x % shares;
    if (share == 0 && threadIdx.x == 0) models[numbers[place]] = moved_models[place];
    const Model old = old_models[place], moved = moved_models[place];
    copy_rows(moved.dictionary, old.dictionary, moved, old, moved.n_inputs, share, shares);
    copy_rows(moved.theta, old.theta, moved, old, n_outputs + moved.has_counts, share, shares);
    if (share == 0)
        for (int o = threadIdx.x; o < n_outputs; o += RELOCATE_THREADS)
            moved.energy[o] = old.size ? old.energy[o] : 0;
    const auto copy = [&](auto* to, const auto* from) {
        copy_triangle(to, from, moved, old, share, shares);
    };
    if (moved.has_factor) copy(moved.factor, old.factor);
    if (!moved.has_covariance) return;

    // A promoted model's P has the type of its R.
    Real* wide = reinterpret_cast<Real*>(moved.covariance);
    if (old.promoted)
        copy(wide, reinterpret_cast<const Real*>(old.covariance));
    else if (moved.promoted)
        copy(wide, old.covariance);
    else
        copy(moved.covariance, old.covariance);
}
