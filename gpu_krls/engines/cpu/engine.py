"""The host side of the CPU engine: which compiled loops it calls, and on which threads."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.base import ProgressCallback, Report, no_report
from gpu_krls.engines.cpu import filters, loops, team, variance
from gpu_krls.engines.cpu.evidence import find_terms
from gpu_krls.engines.cpu.scratch import LONGEST_BLOCK
from gpu_krls.engines.cpu.steps import ENTRIES_PER_THREAD
from gpu_krls.engines.cpu.store import NO_SCRATCH, CpuStore, aligned, scalars
from gpu_krls.engines.cpu.threads import helped_by, is_light, run_in_threads, thread_count
from gpu_krls.engines.interface import FIRST_WIDTH, Array, Floats, Integers, Rows, Samples, Stages
from gpu_krls.engines.table import FAILED, Records, round_up

Advance = Callable[[Integers], bool]
"""Advances these models for a moment, and returns whether all have ended well."""

_NO_SUMS = np.zeros((0, 2, 0))
_CACHED_MODELS = 16
_STAGED_TASK = 4  # times the usual work, since such a task takes the GIL more often


def _training_cost(n_rows: Any, size: Any) -> Any:
    guess = n_rows * 200 / (n_rows + 200)  # at the size of a model that has yet to start
    # A lone sample is bound by memory, and costs as much as several in a block.
    return (n_rows + 3) * (size + (size == 0) * guess + 50.0) ** 2


def _prediction_cost(n_rows: Any, size: Any) -> Any:
    return (size + 10.0) * (30 * n_rows + size)


class CpuEngine(CpuStore):
    _goes_backwards = False  # Each call starts with the models that the last left in the cache.

    def _full_of_nan(self, shape: tuple[int, int]) -> Floats:
        results = np.empty(shape)
        results.fill(np.nan)  # np.full takes twice as long for one row.
        return results

    def predict(self, samples: Samples, rows: Rows, results: Array) -> None:
        self._run(self._predicting(samples, results, _NO_SUMS), rows, _prediction_cost)

    def evidence(self, samples: Samples, rows: Rows) -> Floats:
        """A thread's models take turns in one piece of memory, which so stays in the cache."""
        table, specs, models = self.table, self.specs, self._every_model
        table["capacity"] = round_up(rows.counts, self.ROW_STEPS[0])
        self._largest_capacity, (offsets, sizes) = table["capacity"].max(), self._layout(table)
        terms = np.zeros((len(table), 2, FIRST_WIDTH + specs.n_columns))
        arrays, types = self._arrays(samples, self.new_results(0)), scalars("mixed", False)
        loops.assign(table, models, rows.spans, False)
        table["only_admits"] = True

        def work(group: Integers) -> Iterator[None]:
            memory, scratch = aligned(sizes[group].max(), np.empty), self._scratch()
            for name, offset in offsets.items():
                table[name][group] = self._address(memory) + offset[group]
            for model, one in zip(group.tolist(), group[:, None], strict=True):
                memory[: sizes[model]] = 0
                while table["status"][model] != FAILED:
                    if loops.train(table, one, arrays, scratch, 0, False, *types):
                        scale = self._transforms[0]
                        find_terms(table, model, scale, scratch, specs.n_outputs, terms[model])
                        break
                yield

        cost = _training_cost(table["capacity"], table["capacity"] // 2)
        run_in_threads(work, models, cost, lambda: None)
        terms[table["status"] == FAILED] = np.nan
        return terms

    def _to_device(self, array: Array, dtype: type[np.generic]) -> NDArray:
        # Numba would compile once for writable input and again for read-only input.
        view = np.ascontiguousarray(array, dtype).view()
        view.setflags(write=False)
        return view

    def _train(self, rows: Rows, samples: Samples, results: Array, report: Report) -> None:
        self._goes_backwards = not self._goes_backwards
        # Forgotten meanwhile, so that Ctrl-C cannot leave it out of date.
        failed, self._failed = self._failed, None
        if self._run(self._training(samples, results, rows), rows, _training_cost, True, report):
            self._failed = failed

    def _climb(self, rows: Rows) -> None:
        self._train(rows, self.load(np.empty((0, 0))), self.new_results(0), no_report)

    def _predict_std(self, samples: Samples, rows: Rows, results: Array) -> None:
        arrays = self._arrays(samples, results)
        step = functools.partial(self._advance, variance.predict_std, filters.predict_std, arrays)
        self._run(step, rows, _training_cost)

    def _admit(self, rows: Rows, samples: Samples, results: Array) -> None:
        """Several threads may call this at once, for different models."""
        models = self._get_models(rows)
        loops.assign(self.table, models, rows.spans, False)
        self._reserve_reachable(models)
        self.table["only_admits"][models] = True
        try:
            self._run(self._training(samples, results, rows), rows, _training_cost)
        finally:
            self.table["only_admits"][models] = False
            self._failed = None

    def error_sums(self, samples: Samples, rows: Rows) -> Floats:
        sums = np.zeros((len(self.table), 2, self.specs.n_outputs))
        self._run(self._predicting(samples, self.new_results(0), sums), rows, _prediction_cost)
        return sums

    def _run_stages(
        self,
        samples: Samples,
        stages: Stages,
        sums: Floats,
        records: Records,
        progress: ProgressCallback | None,
    ) -> None:
        """A thread takes its models through many stages, and does not wait for the others."""
        models, nowhere, self._failed = self._every_model, self.new_results(0), None
        train = self._training(samples, nowhere, stages.all_training)
        learned, tested = stages
        n_rows, reported = learned[..., 1] - learned[..., 0], self.table["samples_seen"].sum()

        def report() -> None:
            nonlocal reported
            if progress is not None:
                before, reported = reported, self.table["samples_seen"].sum()
                progress(int(reported - before))

        def work(chosen: range, group: Integers) -> Iterator[None]:
            own_learned, own_tested = learned.take(group, 1), tested.take(group, 1)
            for stage in chosen:
                loops.assign(self.table, group, own_learned[stage], True)
                yield from self._until_done(train, group)
                loops.assign(self.table, group, own_tested[stage], False)
                yield from self._until_done(self._predicting(samples, nowhere, sums[stage]), group)
                records[stage].put(group, self.table.take(group))
                yield

        total = reported + n_rows.sum()
        loops.assign(self.table, models, learned[0], True)
        self._resume_paused(models)
        # The first stage shows what each model costs.
        for chosen in filter(None, (range(1), range(1, len(learned)))):
            cost = _training_cost(n_rows[chosen].sum(axis=0), self.table["size"])
            run_in_threads(functools.partial(work, chosen), models, cost, report, _STAGED_TASK)
        if progress is not None:
            progress(int(total - reported))  # with the rows of the models that failed

    def _run(
        self,
        step: Advance,
        rows: Rows,
        cost: Callable[[Any, Any], Any],
        needs_room: bool = False,
        report: Report = no_report,
    ) -> bool:
        """Returns whether one step on this thread was enough, as it is for most short calls."""
        models = self._every_model if rows.models is None else rows.models
        if loops.assign(self.table, models, rows.spans, needs_room):
            self._resume_paused(models)
        is_for_one_thread = len(models) == 1 or is_light(
            len(models) * cost(rows.longest, self._largest_capacity)
        )
        if is_for_one_thread and step(models):
            return True
        models = self._unfinished(models)
        costs = cost(self._remaining(models), self.table["size"][models])
        run_in_threads(
            functools.partial(self._until_done, step), models, costs, lambda: report(models)
        )
        return False

    def _until_done(self, step: Advance, models: Integers) -> Iterator[None]:
        while len(models) and not step(models):
            models = self._unfinished(models)
            yield

    def _training(self, samples: Samples, results: Floats, rows: Rows) -> Advance:
        arrays = self._arrays(samples, results)
        is_lone = rows.longest >= LONGEST_BLOCK and self._n_models(rows) == 1

        def step(models: Integers) -> bool:
            if is_lone and (n_threads := self._team_size(models[0])) > 1:
                have_ended = self._train_in_team(models, arrays, n_threads)
            else:
                if self._goes_backwards and len(models) > _CACHED_MODELS:
                    models = models[::-1].copy()
                have_ended = self._advance(loops.train, filters.train, arrays, models)
            if not have_ended:
                self._resume_paused(models)
            return have_ended

        return step

    def _predicting(self, samples: Samples, results: Floats, sums: Floats) -> Advance:
        arrays, real = self._arrays(samples, results), scalars(self.precision, False)[0]
        return lambda models: loops.predict(self.table, models, arrays, self._scratch(), real, sums)

    def _advance(self, for_blocks: Any, for_filters: Any, arrays: tuple, models: Integers) -> bool:
        """Each compiled loop picks out its own among the models."""
        have_ended, scratch = True, self._scratch()
        for promoted in self._types:
            real, gain = scalars(self.precision, promoted)
            have_ended &= for_blocks(self.table, models, arrays, scratch, 0, promoted, real, gain)
        if self._has_filters:
            real = scalars(self.precision, True)[0]
            have_ended &= for_filters(self.table, models, arrays, scratch, real)
        return have_ended

    def _team_size(self, model: int) -> int:
        """How many threads a model may soon keep busy."""
        record = self.table[model]
        if not record["takes_blocks"] or record["size"] < ENTRIES_PER_THREAD * 3 // 2:
            return 1
        return min(int(record["capacity"]) // ENTRIES_PER_THREAD, thread_count(), team.MOST_THREADS)

    def _train_in_team(self, model: Integers, arrays: tuple, n_threads: int) -> bool:
        promoted, board = bool(self.table["promoted"][model[0]]), team.Board(n_threads)

        def train(scratch: NDArray) -> bool:
            types = promoted, *scalars(self.precision, promoted)
            return loops.train(self.table, model, arrays, scratch, board.address, *types)

        with helped_by(n_threads - 1, lambda: train(NO_SCRATCH), board.dismiss_helpers):
            return train(self._scratch(n_threads))

    def _arrays(self, samples: Samples, results: Floats) -> tuple[NDArray, ...]:
        """The fields of views.Call. Numba takes a plain tuple much faster than a named one."""
        return *samples, results, *self._transforms

    @functools.cached_property
    def _every_model(self) -> Integers:
        return np.arange(len(self.table))
