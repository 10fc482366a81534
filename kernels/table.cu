// The table of models stays on the device. These are the host's ways in and out. A thread per model.

constexpr int TABLE_THREADS = 128;

// Sets `fault` if a model's rows hold a value that is not finite.
extern "C" __global__ void __launch_bounds__(TABLE_THREADS)
    inspect(const Span* spans, const Call* call, int* fault, int count) {
    const int place = blockIdx.x * TABLE_THREADS + threadIdx.x;
    if (place >= count) return;
    const Span span = spans[place];
    bool is_finite = true;
    for (long long position = span.start; position < span.stop; ++position) {
        const long long* index = call->row_numbers;
        const long long row = span.first_row + (index ? index[position] : position);
        for (int c = 0; c < call->n_columns; ++c)
            is_finite &= isfinite(call->X[row * call->n_columns + c]);
        for (int o = 0; o < call->n_outputs; ++o)
            is_finite &= isfinite(call->Y[row * call->n_outputs + o]);
    }
    if (!is_finite) atomicExch(fault, true);
}

// Gives models their rows, or none after a fault. `busy` says, per span, that the host has yet to
// see it finished.
extern "C" __global__ void __launch_bounds__(TABLE_THREADS)
    assign(const Span* spans, Model* models, const int* fault, int* busy, int count) {
    const int place = blockIdx.x * TABLE_THREADS + threadIdx.x;
    if (place >= count) return;
    const Span span = spans[place];
    Model& model = models[span.model];
    model.cursor = span.start, model.stop = *fault ? span.start : span.stop;
    model.first_row = span.first_row, model.destination = span.destination;
    // An interrupted call may have left it paused.
    if (model.status != FAILED) model.status = RUNNING;
    busy[place] = model.status == RUNNING && model.cursor < model.stop;
}

extern "C" __global__ void __launch_bounds__(TABLE_THREADS)
    pick(const long long* numbers, const Model* models, Model* picked, int count) {
    const int place = blockIdx.x * TABLE_THREADS + threadIdx.x;
    if (place < count) picked[place] = models[numbers[place]];
}
