"""Run passes on one device, as many at a time as its memory holds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.arrays import download_rows
from gpu_krls.engines.base import Engine, ProgressCallback
from gpu_krls.engines.choice import create_engine
from gpu_krls.engines.direct.choice import Tasks, choose_direct
from gpu_krls.engines.direct.groups import count_workspace_bytes
from gpu_krls.engines.interface import (
    STATUSES,
    Floats,
    Integers,
    Rows,
    Samples,
    Solver,
    Stages,
)
from gpu_krls.training.context import DeviceContext
from gpu_krls.training.direct import run_direct
from gpu_krls.training.jobs import Data, Outcomes, Wanted, fed_back, ranges
from gpu_krls.training.passes import Passes
from gpu_krls.training.spectrum import count_columns, prefers_spectrum, requires_spectrum

# A GPU wants all the models that it can hold. A CPU gains nothing from more than its cores need.
_LARGEST_CPU_WAVE = 512


def run_passes(
    data: Data,
    passes: Passes,
    device: str,
    context: DeviceContext,
    wanted: Wanted,
    limit: int | None,
    solver: Solver,
    progress: ProgressCallback | None = None,
) -> Outcomes:
    parts: list[Outcomes] = []
    precisions = sorted(set(passes.precision.tolist()))
    for precision in precisions:
        selected = passes
        if len(precisions) > 1:
            selected = passes.take(np.flatnonzero(passes.precision == precision))
        if precision == "single" and requires_spectrum(wanted):
            precision = "double"  # The direct solver has no float32 form.
        get_engine = context.get_evidence_engine if wanted.kind == "evidence" else create_engine
        engine = get_engine(selected.specs, device, precision, limit)
        samples = context.load(engine, *data)
        if wanted.kind == "evidence" and limit is None:
            # `Engine.evidence` keeps no model, and bounds its own workspace.
            parts.append(_run_wave(data, samples, selected, engine, wanted, progress))
        else:
            parts += Waves(data, samples, selected, engine, wanted, progress).run_solvers(solver)
    return Outcomes.in_order(parts)


@dataclass(frozen=True)
class Waves:
    """Passes of one precision, and what every wave of them shares."""

    data: Data
    samples: Samples
    passes: Passes
    engine: Engine  # It is reset to estimate memory, and for each wave.
    request: Wanted
    progress: ProgressCallback | None

    def run_solvers(self, solver: Solver) -> list[Outcomes]:
        """Run every pass. The engine must have an empty model for each."""
        passes = self.passes
        engine = self.engine
        parts: list[Outcomes] = []
        is_direct, uses_spectrum = _choose_solvers(
            passes, engine, self.samples, self.request, solver
        )
        for has_spectrum in np.unique(uses_spectrum[is_direct]).tolist():
            # These models hold only D and R, so they need no memory for the outputs.
            engine.reset(replace(passes.specs, offset=passes.specs.offset[:, :1]))
            needs = _count_direct_bytes(passes, engine, has_spectrum)
            run_wave = partial(run_direct, uses_spectrum=has_spectrum)
            parts += self._run(run_wave, is_direct & (uses_spectrum == has_spectrum), needs)
        # The recursion also takes the passes that the direct solver has left out.
        is_pending = ~is_direct
        if is_direct.any():
            finished_jobs = np.concatenate([part.job for part in parts])
            is_pending = ~np.isin(passes.job[:, 0, 0], finished_jobs)
        if is_pending.any():
            engine.reset(passes.specs)
            needs = _count_recursion_bytes(passes, engine, self.request)
            parts += self._run(_run_wave, is_pending, needs)
        return parts

    def _run(
        self, run_wave: Callable[..., Outcomes], is_selected: NDArray[np.bool_], needs: Integers
    ) -> Iterator[Outcomes]:
        """The engine has an empty model for each pass, and `needs` has the bytes of each."""
        engine = self.engine
        specs = engine.specs
        waiting = np.flatnonzero(is_selected)
        max_count = _LARGEST_CPU_WAVE if engine.device == "cpu" else len(waiting)
        while len(waiting):
            engine.reset(engine.specs)  # Frees the memory of the previous wave.
            totals = np.cumsum(needs[waiting[:max_count]])
            available = engine.available_bytes(totals[-1])
            count = max(int(np.searchsorted(totals, available, "right")), 1)
            wave = self.passes
            if count < len(wave):
                wave = wave.take(waiting[:count])
                engine.reset(specs.take(waiting[:count]))
            try:
                yield run_wave(self.data, self.samples, wave, engine, self.request, self.progress)
            except MemoryError:
                if count == 1:
                    raise
                max_count = count // 2  # Something else holds memory that looked free.
            else:
                waiting = waiting[count:]


def _choose_solvers(
    passes: Passes, engine: Engine, samples: Samples, request: Wanted, solver: Solver
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return whether each pass takes the direct solver, and whether it uses G's spectrum."""
    if requires_spectrum(request):
        return np.ones(len(passes), bool), np.ones(len(passes), bool)
    is_eligible = (passes.is_online.sum(axis=1) == 0) & (request.kind in ("errors", "predictions"))
    if not is_eligible.any():
        return is_eligible, is_eligible
    is_job = passes.job >= 0
    stop = np.where(is_eligible, passes.stop[:, -1], passes.start)
    counts = is_job[:, :, 0].sum(axis=1), is_job[:, 0].sum(axis=1)
    tasks = Tasks(np.arange(len(passes)), passes.start, stop, *counts)
    uses_spectrum = prefers_spectrum(passes)
    return choose_direct(engine, samples, tasks, solver, uses_spectrum), uses_spectrum


def _count_recursion_bytes(passes: Passes, engine: Engine, request: Wanted) -> Integers:
    needs = engine.worst_case_bytes(passes.n_rows)
    if min(passes.job.shape[1:]) > 1:
        needs *= 2  # Ladders are climbed on copies.
    result_counts = sum(counts.sum(axis=(1, 2)) for counts in _result_counts(passes, request))
    return needs + 8 * passes.specs.n_outputs * result_counts


def _count_direct_bytes(passes: Passes, engine: Engine, uses_spectrum: bool) -> Integers:
    max_sizes = np.minimum(passes.specs.max_dictionary, passes.n_rows)
    workspace = count_workspace_bytes(engine, max_sizes, count_columns(passes, uses_spectrum))
    return engine.worst_case_bytes(passes.n_rows) + workspace


def row_predictor(engine: Engine, models: Integers) -> Callable[[Floats], Floats]:
    """Each of these models is to predict its own row of X."""
    rows = Rows(np.arange(len(models)), np.arange(len(models)) + 1, models=models)
    return lambda X: engine.answers(engine.load(X), rows, (len(X), engine.specs.n_outputs))


def _result_counts(passes: Passes, wanted: Wanted) -> tuple[Integers, Integers]:
    """The predictions made while each pass learns, and those made for each stage and rung."""
    is_online = passes.is_online.any()
    counts = (passes.test_stop - passes.test_start)[:, :, None] * (passes.job >= 0)
    counts *= wanted.n_steps * (wanted.kind != "errors" or is_online)
    return passes.n_rows[:, None, None] * is_online, counts * ~passes.is_online[:, :, None]


def _run_wave(
    data: Data,
    samples: Samples,
    passes: Passes,
    engine: Engine,
    wanted: Wanted,
    progress: ProgressCallback | None,
) -> Outcomes:
    if wanted.kind == "evidence":
        terms = engine.evidence(samples, Rows(passes.start, passes.stop[:, 0]))
        if progress:
            progress(int(passes.n_rows.sum()))
        none = np.zeros(len(passes), int)
        own = passes.job[:, 0, 0], none * np.nan, none * np.nan, passes.n_rows, none, none + 2
        return Outcomes(*own, terms.reshape(2 * len(passes), -1))
    is_job, (n_online, counts) = passes.job >= 0, _result_counts(passes, wanted)
    # The results are each pass's online predictions, and then those of the other jobs.
    online_shift = n_online.cumsum() - n_online.ravel() - passes.start
    places = n_online.sum() + counts.cumsum().reshape(counts.shape) - counts
    results = engine.new_results(n_online.sum() + counts.sum())
    fed = np.empty((counts.sum() * (wanted.kind == "fed back"), 1))
    sums = np.zeros((*is_job.shape, 2, passes.specs.n_outputs))
    size, status = np.zeros((2, *is_job.shape), np.int64)

    def test(tested: Engine, stage: int, rung: int) -> None:
        cell, start = (slice(None), stage, rung), passes.test_start[:, stage]
        size[cell], status[cell] = tested.dictionary_size, tested.status_codes
        is_due = is_job[cell] & ~passes.is_online[:, stage]
        stop = np.where(is_due, passes.test_stop[:, stage], start)
        rows = Rows(start, stop, 0, places[cell] - start)
        if not len(results):
            sums[cell] = tested.error_sums(samples, rows)
        elif wanted.kind == "fed back":
            predict = row_predictor(tested, np.flatnonzero(is_due))
            X = download_rows(data.X, data.rows[start[is_due]])
            found = fed_back(predict, X, wanted.n_steps)
            fed[ranges(places[cell], counts[cell]), 0] = found.ravel()
        elif rows.longest:
            tested.predict(samples, rows, results)

    starts, (_, n_stages, n_rungs) = np.c_[passes.start, passes.stop[:, :-1]], is_job.shape
    if n_rungs == 1 and not len(results):
        stages = Stages.of(starts.T, passes.stop.T, passes.test_start.T, passes.test_stop.T)
        found = engine.train_and_score(samples, stages, progress)
        sums[:, :, 0], size[:, :, 0], status[:, :, 0] = (part.swapaxes(0, 1) for part in found)
    else:
        for stage in range(n_stages):
            learned = Rows(starts[:, stage], passes.stop[:, stage], 0, online_shift)
            engine.train(samples, learned, results if n_online.any() else None, progress)
            test(engine, stage, 0)
            ladder = engine if stage == n_stages - 1 or n_rungs == 1 else engine.copy()
            for rung in range(1, n_rungs):
                is_due, now = is_job[:, stage, rung], ladder.specs.penalty
                ladder.raise_penalties(np.where(is_due, passes.penalty[:, rung], now))
                test(ladder, stage, rung)

    number, stage_of, _ = np.nonzero(is_job)
    first, is_online = passes.test_start[number, stage_of], passes.is_online[number, stage_of]
    n_tested, sums, predictions = passes.test_stop[number, stage_of] - first, sums[is_job], fed
    if len(results) and not len(fed):
        starts = np.where(is_online, online_shift[number] + first, places[is_job])
        predictions = engine.to_host(results)[ranges(starts, n_tested)]
        targets = download_rows(data.Y, data.rows[ranges(first, n_tested)])
        sums = _error_sums(targets - predictions, n_tested)
    is_scored = (n_tested > 0) & (status[is_job] != STATUSES.index("failed"))
    squared, absolute = sums.swapaxes(0, 1) / np.where(is_scored, n_tested, np.nan)[:, None]
    n_kept = n_tested * wanted.n_steps * (wanted.kind != "errors")
    kept = predictions[: n_kept.sum()].reshape(-1, passes.specs.n_outputs)
    per_job = passes.job[is_job], squared, absolute, size[is_job], status[is_job]
    return Outcomes(*per_job, n_kept, kept)


def _error_sums(errors: Floats, counts: Integers) -> Floats:
    """As `Engine.error_sums`, for one job's errors after another's."""
    with np.errstate(over="ignore"):  # as on the device
        both = np.pad(np.stack([errors**2, np.abs(errors)], axis=1), [(0, 1), (0, 0), (0, 0)])
        return np.add.reduceat(both, counts.cumsum() - counts)
