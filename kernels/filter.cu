// The models that take no blocks, a sample at a time. A thread block per model. Gain is Real here.

__device__ Status learn_sample(const Feed& feed, Model& model, const Vectors& v) {
    const Real gamma =
        model.has_factor ? project_sample(feed, v.k, v.z, v.a) : project_on_closest(feed, v);
    if (!residual_is_sound(model, gamma)) return FAILED;
    if (feed.wants_detail() && threadIdx.x == 0) feed.store_novelty(model.cursor, gamma);
    if (feed.is_question(model.cursor)) return deliver_predictions(feed, v.a), RUNNING;
    return model.has_budget   ? learn_within_budget(feed, model, v, gamma)
           : model.has_counts ? learn_quantized(feed, model, v, gamma)
                              : learn_by_gradient(feed, model, v, gamma);
}

// Takes at most `rows` samples, so that no launch runs for long.
extern "C" __global__ void __launch_bounds__(SAMPLE_THREADS, 4)
    filter(const Span* spans, Model* models, const Call* call, int* busy, int rows) {
    __shared__ Model model;
    const Span span = spans[blockIdx.x];
    const Feed feed(*call, model, span);
    change_record([&] { model = models[span.model]; });
    if (model.takes_blocks || model.status != RUNNING) return;
    for (; rows > 0 && model.status == RUNNING && model.cursor < model.stop; --rows) {
        const Status status = learn_sample(feed, model, Vectors(model));
        change_record([&] { finish_sample(feed, model, status); });
    }
    finish_span(model, models[span.model], busy);
}

// The standard deviation of a tracker's next observation, at `rows` rows of each span, after the
// first `skipped`.
extern "C" __global__ void __launch_bounds__(SAMPLE_THREADS, 4)
    predict_std(const Span* spans, const Model* models, const Call* call, long long skipped,
                int rows) {
    const Span span = spans[blockIdx.x];
    Model model = models[span.model];
    if (!model.size) return;
    model.cursor = span.start + skipped, model.stop = min(span.stop, model.cursor + rows);
    const Feed feed(*call, model, span);
    const Vectors v(model);
    for (; model.cursor < model.stop; ++model.cursor) {
        project_sample(feed, v.k, v.z, v.a);
        covariance_times(model, v.a, v.c);
        store_deviations(feed, warp_dot<Real>(v.a, v.c, model.size), !model.omits_noise);
    }
}
