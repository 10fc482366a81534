// Bit-true SVM-SGD, a thread per model. docs/fixed-point.md states the arithmetic.
// The host has checked that nothing here can overflow.

constexpr int SVM_THREADS = 64;

struct SvmModel {
    int input_bits, weight_bits, update_bits;
    int step_shift;   // γ = 2^−step_shift
    int decay_shift;  // γλ = 2^−decay_shift, or −1 if λ is 0
    int guard_bits;   // below an accumulator's last bit, enough to make an update exact
    int order;        // a row of `orders`
};

__device__ long long times_two_to(long long value, int power) { return value * (1LL << power); }

__device__ long long saturate(long long value, int bits) {
    return max(min(value, (1LL << (bits - 1)) - 1), -(1LL << (bits - 1)));
}

// value / 2^shift, to the nearest integer and a tie to the even one.
__device__ long long shift_rounding(long long value, int shift) {
    if (shift <= 0) return times_two_to(value, -shift);
    return (value + (1LL << (shift - 1)) - 1 + ((value >> shift) & 1)) >> shift;
}

// Takes steps `first` up to `last`. `weights` is (inputs + 1, models), with the bias last.
extern "C" __global__ void __launch_bounds__(SVM_THREADS)
    svm_sgd(const SvmModel* models, const double* X, const int* labels, const int* orders,
            long long* weights, int n_models, int n_inputs, long long n_steps, long long first,
            long long last) {
    const int number = blockIdx.x * SVM_THREADS + threadIdx.x;
    if (number >= n_models) return;
    const SvmModel model = models[number];
    const long long one = 1LL << (model.input_bits - 1);
    const int alignment = model.guard_bits + model.update_bits - model.input_bits - model.step_shift;

    for (long long step = first; step < last; ++step) {
        const long long row = orders[model.order * n_steps + step];
        const auto input = [&](int j) {
            return j < n_inputs ? saturate(llrint(X[row * n_inputs + j] * one), model.input_bits) : one;
        };
        long long sum = 0;
        for (int j = 0; j <= n_inputs; ++j) {
            const long long w = weights[(long long)j * n_models + number];
            sum += input(j) * saturate(shift_rounding(w, model.update_bits - model.weight_bits),
                                       model.weight_bits);
        }
        const int push = labels[row] * sum > times_two_to(one, model.weight_bits - 1) ? 0 : labels[row];
        for (int j = 0; j <= n_inputs; ++j) {
            long long& w = weights[(long long)j * n_models + number];
            long long exact = times_two_to(w, model.guard_bits) + times_two_to(push * input(j), alignment);
            if (model.decay_shift >= 0) exact -= times_two_to(w, model.guard_bits - model.decay_shift);
            w = saturate(shift_rounding(exact, model.guard_bits), model.update_bits);
        }
    }
}
