"""Jobs done by the float64 reference, to check what an engine made of them."""

from functools import partial

import numpy as np

from gpu_krls.engines.direct.blas import limit_blas_threads
from gpu_krls.engines.interface import Floats, ModelSpecs
from gpu_krls.reference import Reference, reference_for
from gpu_krls.training.jobs import Jobs, Outcomes, Wanted, fed_back


def _predict(reference: Reference, specs: ModelSpecs, model: int, X: Floats) -> Floats:
    offset = specs.offset[model]
    if not (reference.dictionary_size and len(X)):
        return np.tile(offset, (len(X), 1))
    return reference.predict(specs.centred(model, X)).reshape(len(X), -1) + offset


def run_on_reference(jobs: Jobs, wanted: Wanted) -> Outcomes:
    """Only the predictions and the sizes are found."""
    (X, Y, index, _), specs, parts = jobs.data, jobs.specs, []
    for model, start in enumerate(jobs.start.tolist()):
        reference, offset = reference_for(specs, model), specs.offset[model]
        predict, online = partial(_predict, reference, specs, model), Y[:0]
        own = np.flatnonzero(jobs.model == model)
        for job in own[np.argsort(jobs.stop[own], kind="stable")].tolist():
            span = start + len(online), jobs.stop[job]
            if len(rows := index[slice(*span)]):
                weights = [jobs.data.weights_at(*span)] * bool(specs.trait("takes_blocks")[model])
                inputs = specs.centred(model, X[rows])
                # Each sample calls NumPy's BLAS and SciPy's, whose thread pools would contend.
                with limit_blas_threads(1):
                    before = reference.update(inputs, Y[rows] - offset, *weights)
                online = np.vstack([online, before + offset])
            if jobs.is_online[job]:
                found = online[jobs.test_start[job] - start : jobs.test_stop[job] - start]
            elif wanted.kind == "fed back":
                found = fed_back(predict, X[jobs.test_rows(job)], wanted.n_steps).reshape(-1, 1)
            else:
                found = predict(X[jobs.test_rows(job)])
            per_job = job, np.nan, np.nan, reference.dictionary_size, 0, len(found)
            parts.append(Outcomes._make([*(np.array([one]) for one in per_job), found]))
    return Outcomes.in_order(parts)
