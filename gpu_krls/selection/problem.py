"""The data, splits and candidates of a sweep, which make the jobs for any of those candidates."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_krls.data.table import Name
from gpu_krls.engines.interface import STATUSES, Floats, Integers, Solver
from gpu_krls.selection.grids import Swept
from gpu_krls.selection.scoring import ScoredRows, Scoring
from gpu_krls.training.arrays import on_host
from gpu_krls.training.jobs import Jobs, Outcomes, Wanted, ranges
from gpu_krls.training.runner import Runner
from gpu_krls.training.setting_table import check
from gpu_krls.training.settings import Params, Settings
from gpu_krls.tuning.links import apply_links

Split = tuple[Integers, Integers]


class Cells(NamedTuple):
    """Some jobs, with each one's candidate, split and series."""

    jobs: Jobs
    candidate: Integers
    split: Integers
    series: Integers
    wave: int = 0  # The cells of a wave come together, and have all the jobs of their series.
    outputs: slice = slice(None)
    # For each job, the indices of the split's test rows that it predicts. None means all rows.
    test_indices: NDArray[np.object_] | None = None
    links: Floats | None = None  # by job, for a classifier
    base: Floats | None = None  # by row of the jobs' data: what differencing took from the targets

    @property
    def is_complete(self) -> bool:
        """Whether each job predicts all the test rows and outputs of its split."""
        return self.test_indices is None and self.outputs == slice(None)

    def get_test_index(self, job: int) -> tuple[Any, slice]:
        """Return the index of a job's predictions in its split's array of (test rows, outputs)."""
        rows = slice(None) if self.test_indices is None else self.test_indices[job]
        return rows, self.outputs

    def get_predictions(self, outcomes: Outcomes) -> list[Floats]:
        """Return each job's predictions or class probabilities. They are NaN if it has failed."""
        counts = outcomes.counts
        predictions = outcomes.predictions
        if self.base is not None:
            rows = self.jobs.data.rows[ranges(self.jobs.test_start, counts)]
            predictions = predictions + self.base[rows]
        if (has_failed := outcomes.status == STATUSES.index("failed")).any():
            predictions = np.where(has_failed.repeat(counts)[:, None], np.nan, predictions)
        by_job = np.split(predictions, counts.cumsum()[:-1])
        if self.links is None:
            return by_job
        return [np.exp(apply_links(*pair)) for pair in zip(self.links, by_job, strict=True)]

    def with_jobs(self, is_selected: Any) -> "Cells":
        """With only the models that have these jobs."""
        models = np.unique(self.jobs.model[is_selected])
        is_kept = np.isin(self.jobs.model, models)
        return self._replace(
            jobs=self.jobs.of_models(models),
            candidate=self.candidate[is_kept],
            split=self.split[is_kept],
            series=self.series[is_kept],
            test_indices=None if self.test_indices is None else self.test_indices[is_kept],
            links=None if self.links is None else self.links[is_kept],
        )


def families(
    settings: Sequence[Settings], key: Callable[[Settings], Hashable], chosen: Integers
) -> list[Integers]:
    """The chosen candidates, in groups that have the same key."""
    members: dict[Hashable, list[int]] = {}
    for number in chosen.tolist():
        members.setdefault(key(settings[number]), []).append(number)
    return [np.array(numbers) for numbers in members.values()]


def scaling_key(settings: Settings) -> Hashable:
    is_by_variance = not settings["scale"] and "width" in settings["open"]
    return settings["scale"], settings["calibration"], settings["adaptive"], is_by_variance


def make_splits(cv: Any, n: int, *data: Any, **split_params: Any) -> list[Split]:
    rows = np.arange(n)
    pairs = cv.split(*data, **split_params)
    splits = [(rows[on_host(train)], rows[on_host(test)]) for train, test in pairs]
    if not splits or not all(len(train) and len(test) for train, test in splits):
        raise ValueError("cv must give at least one split, each with rows to train and test on")
    return splits


class Problem(ABC):
    """It is made from a SweepCV's own arguments, and from those of its `fit`."""

    unit_in_words: str

    estimator: Any  # unfitted
    swept: Swept
    prequential: bool
    grid: list[dict[str, Any]]  # what each candidate sets
    settings: list[Settings]  # all that each has
    data: tuple[Any, Any]  # for the winner's `fit`
    names: list[Name]
    scored: list[int]  # the series that have a usable split
    n_splits: int
    n_outputs: int
    units: Floats  # (series, outputs or 1): what errors are divided by when series are pooled
    test_rows: dict[tuple[int, int], Integers]  # by series and split, for the usable splits
    feature_names: Any = None
    classes: Any = None  # a classifier's labels. Its outputs are their probabilities.
    wanted = Wanted()
    is_apart = False  # Each target has jobs of its own.
    has_missing_targets = False
    needs_predictions = False  # The engines' error sums are not those of the splits.
    wild = np.empty(0, np.int64)  # the rows that are left out of the scores as mistakes

    @property
    def solver(self) -> Solver:
        """A grid over `precision` compares the arithmetic of the recursion."""
        has_precision = any(self.swept.prefix + "precision" in point for point in self.grid)
        return "recursive" if has_precision else check("solver", self.swept.model.solver)

    @staticmethod
    def is_search(param_grid: Any, model: Any) -> bool:
        return False

    def explore(self, runner: Runner) -> float:
        """Find any further candidates. Returns the share of the sweep that is left."""
        return 1

    def for_the_winner(self, winner: int, runner: Runner | None, output: int = 0) -> dict[str, Any]:
        """Settings beside its own. With no runner it is not going to be refitted."""
        return {}

    def on_training_rows(self) -> "Problem":
        raise ValueError("return_train_score is for a KRLS, and not for a Forecaster")

    def relevance(self, candidate: int) -> Floats | None:
        """Each feature's spread over its width, if a search has learned that."""
        return None

    @abstractmethod
    def cells(
        self, chosen: Integers, runner: Runner, share: float = 0, series: int | None = None
    ) -> Iterator[Cells]:
        """For these candidates, on one series or all. The test rows do not depend on the choice."""

    @abstractmethod
    def truth(self, series: int, split: int) -> Floats:
        """The test targets, of (rows, outputs)."""

    def restore_targets(self, series: int, split: int, predictions: Floats) -> Floats:
        """Undo any transformer of the targets, on predictions of (..., test rows, outputs)."""
        return predictions

    def is_fitted_singly(self, candidate: int, series: int, split: int) -> bool:
        """Whether the jobs hold only a part of this model, so that `fit_split` must predict."""
        return False

    @abstractmethod
    def create_scored_rows(self, series: int, split: int) -> ScoredRows:
        """Return a split's test rows, as the scorers get them."""

    @abstractmethod
    def fit_split(self, candidate: int, series: int, split: int, device: str) -> Any:
        """Return the candidate's estimator, fitted on the split's training rows."""

    @abstractmethod
    def baselines(self, candidate: int, season: int | None) -> dict[str, Floats]:
        """The mean squared errors of simple methods, by series, split and output."""

    @abstractmethod
    def score_later(
        self, model: Any, scoring: Scoring, outputs: Integers, X: Any, y: Any, params: Params
    ) -> float:
        """Score a fitted estimator with the deciding metric, which is given `params`."""

    def _blank(self) -> Floats:
        return np.full((len(self.names), self.n_splits, self.n_outputs), np.nan)
