"""What callers ask of every engine."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpu_krls.engines.accounting import AccountedStore
from gpu_krls.engines.interface import (
    STATUSES,
    Array,
    Floats,
    Integers,
    ModelSpecs,
    Rows,
    Samples,
    Stages,
)
from gpu_krls.engines.table import FAILED, Records, statuses

ProgressCallback = Callable[[int], None]
"""Called now and then, on the caller's thread, with the rows learned since the last call."""

Report = Callable[[Integers], None]
"""Takes the models that may have rows left, whose records are up to date."""


def no_report(models: Integers) -> None:
    pass


NO_INDEX = np.empty(0, np.int64)
NO_WEIGHTS = np.empty(0)
NO_TARGETS = np.empty((0, 0))
for _array in NO_INDEX, NO_WEIGHTS, NO_TARGETS:
    _array.flags.writeable = False


class Engine(AccountedStore):
    """A batch of models on one device. Callers validate the arguments, and call one at a time."""

    _known_to_have_deviations: ModelSpecs | None = None

    @property
    def dictionary_size(self) -> Integers:
        self._refresh()
        return self.table["size"].astype(np.int64)

    @property
    def samples_seen(self) -> Integers:
        self._refresh()
        return self.table["samples_seen"].copy()

    def counts(self, model: int) -> tuple[int, int]:
        """One model's samples seen, and the size of its dictionary."""
        self._refresh()
        return self.table["samples_seen"].item(model), self.table["size"].item(model)

    @property
    def failed(self) -> NDArray[np.bool_]:
        """The same array for as long as it is known that no other model has failed."""
        if self._failed is None:
            self._failed = self.table["status"] == FAILED
        return self._failed

    @property
    def status(self) -> NDArray[np.str_]:
        """Per model "ok", "promoted" (P had to become float64) or "failed"."""
        return np.array(STATUSES)[self.status_codes]

    @property
    def status_codes(self) -> Integers:
        """Positions in STATUSES."""
        self._refresh()
        return statuses(self.table)

    def upload(self, array: Array, dtype: type[np.generic]) -> Array:
        """Return `array` on the device, as a field of `Samples`. It is copied only if necessary."""
        return self._to_device(array, dtype)

    def load(
        self,
        X: Array,
        Y: Array | None = None,
        index: ArrayLike | None = None,
        weights: Array | None = None,
        places: ArrayLike | None = None,
    ) -> Samples:
        """Put data on the device, for any number of calls and any engine on that device."""
        return Samples(
            self._to_device(X, np.float64),
            NO_TARGETS if Y is None else self._to_device(Y, np.float64),
            NO_INDEX if index is None else self._to_device(index, np.int64),
            NO_WEIGHTS if weights is None else self._to_device(weights, np.float64),
            NO_INDEX if places is None else self._to_device(places, np.int64),
        )

    def train(
        self,
        samples: Samples,
        rows: Rows,
        results: Array | None = None,
        progress: ProgressCallback | None = None,
    ) -> None:
        """Learn the rows in order. `results` takes the prediction made before each was learned.

        Raises NotEnoughMemoryError, with every model as it was, if they outgrow the memory limit.
        """
        if not rows.longest:
            return
        results = self.new_results(0) if results is None else results
        if progress is None and (self._is_accounted_for or self.surely_fits(rows)):
            try:
                self._train(rows, samples, results, no_report)
            except MemoryError:
                with self._shortfall_named():  # Entered only now, since that takes a microsecond.
                    raise
            self.compact()
            return
        rows_left = int(np.broadcast_to(rows.counts, self._n_models(rows)).sum()) if progress else 0

        def report(models: Integers) -> None:
            nonlocal rows_left
            if progress is not None:
                before = rows_left
                rows_left = int(trial._remaining(trial._unfinished(models)).sum())
                progress(before - rows_left)

        with self.all_or_nothing(rows) as trial:
            trial._train(rows, samples, results, report)
        self._adopt(trial)
        self.compact()
        report(NO_INDEX)

    def learn(
        self,
        samples: Samples,
        rows: Rows,
        n_results: int,
        on_host: bool = True,
        check: Callable[[], None] | None = None,
        in_detail: bool = False,
    ) -> Array:
        """As `train`, but it returns the results, and waits only once for a few rows on a GPU.

        `check` raises an error if the samples are not finite. An engine may skip it if they are.
        `in_detail` adds columns from before each row was learned: each output's standard deviation,
        if the model has one, and then γ.
        """
        if check:
            check()
        self.train(samples, rows, results := self.new_results(n_results, in_detail))
        return self.to_host(results) if on_host else results

    def raise_penalties(self, penalties: Floats) -> None:
        """Make each model the one that this penalty, no lower than its own, would have given.

        If this is interrupted the models are spoiled, so it is for those that a sweep discards.
        """
        self._refresh()
        self.table["rise"], self.table["penalty"] = penalties - self.specs.penalty, penalties
        self.specs = replace(self.specs, penalty=penalties)
        self._climb(Rows(0, self.table["size"] * (self.table["rise"] > 0)))
        self.table["rise"] = 0
        self._table_written()

    def admit_only_novelties(self, factor: float, max_dictionary: int) -> None:
        """Raise each threshold to this many times the mean γ so far, and set a new limit."""
        self._refresh()
        usual = self.table["total_residual"] / self.table["total_weight"]
        threshold = np.maximum(self.specs.threshold, np.minimum(factor * usual, 0.9))
        limits = np.full(len(usual), max_dictionary)
        self.change_settings(replace(self.specs, threshold=threshold, max_dictionary=limits))

    @abstractmethod
    def predict(self, samples: Samples, rows: Rows, results: Array) -> None:
        """Write predictions into `results`. A failed model leaves its rows as they are."""

    def answers(
        self,
        samples: Samples,
        rows: Rows,
        shape: tuple[int, ...],
        with_std: bool = False,
        on_host: bool = True,
        noise: bool = True,
    ) -> Array:
        """The predictions in this shape, or those and their standard deviations."""
        count = prod(shape) // self._format.n_outputs
        self.predict(samples, rows, results := self.new_results(count))
        mean = (self.to_host(results) if on_host else results).reshape(shape)
        if not with_std:
            return mean
        self.predict_std(samples, rows, results := self.new_results(count), noise)
        return mean, (self.to_host(results) if on_host else results).reshape(shape)

    def require_deviations(self, request: str = "return_std") -> None:
        if self.specs is not self._known_to_have_deviations and not self.specs.has_deviations:
            raise ValueError(
                f"{request} needs a penalty above 0 or method='tracker' or 'extended': other "
                "models, and those of method 'quantized', keep no variance"
            )
        self._known_to_have_deviations = self.specs

    def predict_std(self, samples: Samples, rows: Rows, results: Array, noise: bool = True) -> None:
        """Write the standard deviation of a new observation at each row, or of the function."""
        self.require_deviations()
        self._refresh()
        self.table["omits_noise"] = not noise
        self._predict_std(samples, rows, results)

    def admit_rows(self, samples: Samples, rows: Rows, row_count: int) -> NDArray[np.bool_]:
        """Extend D and R as `train` would, and return which of the `row_count` rows were admitted.

        The models must take blocks. P and θ are not valid afterwards, and the caller accounts for
        the memory.
        """
        results = self._full_of_nan((row_count, 1))
        self._admit(rows, samples, results)
        return self.to_host(results)[:, 0] == 1

    @abstractmethod
    def evidence(self, samples: Samples, rows: Rows) -> Floats:
        """(models, 2, 3 + inputs): log|C| and Σ yᵀC⁻¹y over the outputs, with C = K + εI of each
        model's rows. Each is followed by its derivatives in the logs of ε, of `linear` and of each
        inverse width. They are NaN for a model that fails.

        The models must be new, admit every row and have no penalty. They are spoiled afterwards.
        """

    @abstractmethod
    def error_sums(self, samples: Samples, rows: Rows) -> Floats:
        """(all models, 2, outputs): the sums of squared and of absolute errors."""

    def train_and_score(
        self, samples: Samples, stages: Stages, progress: ProgressCallback | None = None
    ) -> tuple[Floats, Integers, Integers]:
        """By stage and model: the error sums, the dictionary's size, and a position in STATUSES."""
        records = np.zeros(stages.learned.shape[:2], self.table.dtype)
        sums = np.zeros((*records.shape, 2, self.specs.n_outputs))
        with self.all_or_nothing(stages.all_training) as trial:
            trial._run_stages(samples, stages, sums, records, progress)
        self._adopt(trial)
        return sums, records["size"].astype(np.int64), statuses(records)

    def _run_stages(
        self,
        samples: Samples,
        stages: Stages,
        sums: Floats,
        records: Records,
        progress: ProgressCallback | None,
    ) -> None:
        """Fill in each stage's error sums, and the table as it then was."""
        for stage, (learned, tested) in enumerate(zip(*stages, strict=True)):
            self.train(samples, Rows(*learned.T), None, progress)
            sums[stage] = self.error_sums(samples, Rows(*tested.T))
            self._refresh()
            records[stage] = self.table

    def new_results(self, n_rows: int, in_detail: bool = False) -> Array:
        """An array on the device, full of NaN. It has a column per output, or those of `learn`."""
        n_outputs = self._format.n_outputs
        return self._full_of_nan((n_rows, 2 * n_outputs + 1 if in_detail else n_outputs))

    @cached_property
    def _transforms(self) -> tuple[Array, ...]:
        return tuple(self._to_device(part, np.float64) for part in self._get_host_transforms())

    def _get_host_transforms(self) -> tuple[Floats, ...]:
        """Each has a row per model, or no rows if no model needs it."""
        specs = self.specs
        squash = specs.squash if specs.squash.any() else specs.squash[:0]
        spread = specs.inverse_spread[: None if self.table["has_counts"].any() else 0]
        transforms = specs.inverse_width, spread, specs.center, squash, specs.offset
        return tuple(np.asarray(part, np.float64) for part in transforms)

    def _adopt(self, trial: Self) -> None:
        if trial is not self:
            vars(self).update(vars(trial))

    def _get_models(self, rows: Rows) -> Integers:
        return np.arange(len(self.table)) if rows.models is None else rows.models

    def _remaining(self, models: Integers) -> Integers:
        return self.table["stop"][models] - self.table["cursor"][models]

    def _unfinished(self, models: Integers) -> Integers:
        return models[(self._remaining(models) > 0) & (self.table["status"][models] != FAILED)]

    @abstractmethod
    def _full_of_nan(self, shape: tuple[int, int]) -> Array: ...

    @abstractmethod
    def _to_device(self, array: Array, dtype: type[np.generic]) -> Array: ...

    @abstractmethod
    def _train(self, rows: Rows, samples: Samples, results: Array, report: Report) -> None: ...

    @abstractmethod
    def _climb(self, rows: Rows) -> None:
        """Learn these rows of R as samples of target 0 and weight `rise`."""

    @abstractmethod
    def _predict_std(self, samples: Samples, rows: Rows, results: Array) -> None: ...

    @abstractmethod
    def _admit(self, rows: Rows, samples: Samples, results: Array) -> None: ...
