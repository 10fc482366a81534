// Kernel normalised least mean squares (Richard, Bermudez and Honeine, 2009). θ holds α.

// Finds k, in the place of a. Returns the γ that the most coherent entry alone would leave.
__device__ Real project_on_closest(const Feed& feed, const Vectors& v) {
    const Model& model = feed.model;
    find_similarities(feed, v.a);
    Real explained = 0;
    for (int i = lane(); i < model.size; i += WARP) {
        const auto entry = column_of(model.dictionary, model.capacity, i);
        const Real own = model.is_radial && !model.linear ? 1 : similarity(feed, entry, entry);
        explained = fmax(explained, v.a[i] * v.a[i] / own);
    }
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        explained = fmax(explained, __shfl_xor_sync(ALL_LANES, explained, distance));
    return self_similarity(feed) - explained;
}

__device__ Status learn_by_gradient(const Feed& feed, Model& model, const Vectors& v, Real gamma) {
    const Real own = self_similarity(feed);
    Real* k = v.a;
    if (own > 0 && gamma >= own * (1 - model.coherence * model.coherence) &&
        model.size < model.max_dictionary) {
        if (model.size == model.capacity) return NEEDS_ROOM;
        append_inputs(feed);
        change_record([&] { k[model.size++] = own; });  // Its weight is still 0.
    }
    const int m = model.size;
    const Real rate = model.step / (model.ridge + warp_dot<Real>(k, k, m));
    for (int o = warp(); o < feed.call.n_outputs; o += n_warps()) {
        Real* alpha = in_global(model.theta) + (long long)o * model.capacity;
        const Real prediction = warp_dot<Real>(k, alpha, m);
        const Real change = rate * (feed.y(model.cursor, o) - prediction);
        for (int i = lane(); i < m; i += WARP) alpha[i] += change * k[i];
        if (lane() == 0) feed.store_prediction(model.cursor, o, prediction);
        if (lane() == 0 && !isfinite(change)) atomicExch(&model.status, FAILED);
    }
    __syncthreads();
    return Status(model.status);
}
