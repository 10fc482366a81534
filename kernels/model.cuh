// What every kernel sees of the models and of the call. The letters are those of docs/algorithm.md.
//
// The host defines Real (the type of R, D and θ), Gain (the type of P) and the id of each method
// and kernel, and joins the files.
// Each record here has a NumPy twin in gpu_krls/engines.

enum Status { RUNNING, NEEDS_ROOM, NEEDS_DOUBLE, FAILED };

constexpr double PROMOTION_NORM = 1e5;
constexpr int WIDE_SAMPLES = 512;

// R and P are packed lower triangles, whose rows are rounded up to a multiple of ROW_STEP.
constexpr int ROW_STEP = 16;

__device__ int row_start(int row) {
    const int top = row & -ROW_STEP;
    return (top + ROW_STEP) * (row - (top >> 1));
}

// Any other row is `capacity` long, which is such a multiple too.
struct Model {
    Real* factor;      // R, with zeros after the diagonal
    Gain* covariance;  // P, or a tracker's K − Σ
    Real* dictionary;  // Dᵀ: a row per input
    Real* theta;       // θᵀ: a row per output, and then any counts
    Real* alpha;       // αᵀ. It is θᵀ itself if there is no R
    Real* energy;      // per output, the sum of squared errors, each over its variance
    Real* vectors;     // four scratch rows, for the methods that take no blocks
    long long cursor, stop, first_row, destination;
    long long samples_seen;
    double total_weight, total_residual, largest_diagonal, largest_norm;
    double threshold, ridge, penalty, rise, noise;
    double forgetting, transition, drift, step, coherence, radius, linear;
    int method, kernel;
    int is_radial, takes_blocks, has_budget, has_factor, has_covariance, has_counts;
    int degree, n_inputs, max_dictionary;
    int capacity, size, status, promoted, alpha_is_current, omits_noise, only_admits;
};

struct Call {
    const double* X;
    const double* Y;               // null in a prediction
    const long long* row_numbers;  // null if positions are row numbers
    const double* weights;         // by position; null if all are 1. A question's is negative
    const long long* places;       // the rows of the results; null if positions are those
    double* results;               // null if predictions are not wanted
    const double* inverse_width;   // these five have a row per model
    const double* inverse_spread;  // null if no model needs it
    const double* center;
    const double* squash;          // null if no model has any
    const double* offset;
    int n_columns, n_outputs;
    int n_results;  // per row. In detail, each output's deviation and then γ follow the predictions
    int block_length;
};

// The rows that a call gives one model: see Rows in gpu_krls/engines/interface.py.
struct Span {
    long long model, start, stop, first_row, destination;
};

// The work of one thread block. The host lists only tiles that a model has memory for.
struct Task {
    int model, tile;
};

// Pointers read from a table would otherwise compile to slower generic loads.
template <typename T>
__device__ T* in_global(T* pointer) {
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}

// One model's samples, by position.
struct Feed {
    const Call& call;
    const Model& model;
    long long number, first_row, destination;

    __device__ Feed(const Call& call, const Model& model, int number)
        : call(call), model(model), number(number), first_row(model.first_row),
          destination(model.destination) {}
    // A prediction takes its rows from the span, and so leaves the model's own alone.
    __device__ Feed(const Call& call, const Model& model, const Span& span)
        : call(call), model(model), number(span.model), first_row(span.first_row),
          destination(span.destination) {}

    __device__ long long row(long long position) const {
        return call.row_numbers ? call.row_numbers[position] : position;
    }
    __device__ Real x(long long position, int c) const {
        return read_input(first_row + row(position), c);
    }
    __device__ Real read_input(long long row_index, int c) const {
        const double x =
            call.X[row_index * call.n_columns + c] - call.center[number * call.n_columns + c];
        const double squash = call.squash ? call.squash[number * call.n_columns + c] : 0;
        return squash ? asinh(x * squash) / squash : x;
    }
    __device__ Real y(long long position, int o) const {
        return call.Y[(first_row + row(position)) * call.n_outputs + o] -
               call.offset[number * call.n_outputs + o];
    }
    __device__ Real weight(long long position) const {
        return call.weights ? fmax(call.weights[position], 0.0) : 1;
    }
    __device__ bool is_question(long long position) const {
        return call.weights && call.weights[position] < 0;
    }
    __device__ double* result(long long position) const {
        const long long place = call.places ? call.places[position] : position;
        return call.results + (destination + place) * call.n_results;
    }
    __device__ bool wants_detail() const { return call.n_results > call.n_outputs; }
    __device__ void store_deviation(long long position, int o, double variance) const {
        result(position)[wants_detail() * call.n_outputs + o] = sqrt(variance);
    }
    __device__ void store_novelty(long long position, Real gamma) const {
        result(position)[2 * call.n_outputs] = fmax(gamma, Real(0));
    }
    __device__ Real inverse_width(int c) const {
        return call.inverse_width[number * call.n_columns + c];
    }
    __device__ void store_prediction(long long position, int o, Real prediction) const {
        if (call.results) result(position)[o] = prediction + call.offset[number * call.n_outputs + o];
    }
};

__device__ bool is_novel(const Model& model, Real gamma, Real weight, int size) {
    return gamma > model.threshold && size < model.max_dictionary && weight > 0;
}

struct Totals {
    double n_samples, weight, residual;

    __device__ static Totals of(const Model& model) {
        return {double(model.samples_seen), model.total_weight, model.total_residual};
    }
    // For each unit of energy. It lacks aᵀPa / n_samples.
    __device__ double variance(double penalty, double gamma, bool omits_noise) const {
        const double noise = penalty + residual / n_samples;
        const double least = n_samples / weight * (1 - omits_noise * penalty / noise);
        return (least + fmax(gamma - residual / weight, 0.0) / noise) / n_samples;
    }
};

// The guards are written so that NaN fails them.
__device__ bool residual_is_sound(const Model& model, Real gamma) {
    return gamma >= -fabs(model.threshold) && isfinite(gamma);
}

__device__ bool pivot_is_sound(Gain pivot) { return pivot > 0 && isfinite(pivot); }

__device__ bool needs_double(Real norm) {
    return sizeof(Gain) < sizeof(Real) && norm > PROMOTION_NORM;
}
