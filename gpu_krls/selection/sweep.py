"""SweepCV: GridSearchCV's interface, with all settings and splits trained together."""

import copy
import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone, is_classifier
from sklearn.utils import get_tags
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from gpu_krls.engines.cpu.threads import using_threads
from gpu_krls.engines.cuda.runtime import gpu_is_present
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.models.docstrings import documented
from gpu_krls.models.estimators import KRLS, Forecaster, KRLSClassifier
from gpu_krls.selection.grids import Swept
from gpu_krls.selection.predictions import predict_held_out
from gpu_krls.selection.problem import Problem
from gpu_krls.selection.results import cv_results, report_failures, report_scorer_errors
from gpu_krls.selection.routing import (
    RoutedParams,
    create_router,
    route_fit_params,
    route_score_params,
)
from gpu_krls.selection.scores import Scores
from gpu_krls.selection.scoring import Scoring
from gpu_krls.selection.series_problem import SeriesProblem
from gpu_krls.selection.table_problem import TableProblem
from gpu_krls.selection.verification import verify
from gpu_krls.training.arrays import device_for, on_host
from gpu_krls.training.runner import Runner, device_list

# A fit sets these only with some arguments, so it deletes those of an earlier fit.
_OPTIONAL_ATTRIBUTES = (
    "best_estimator_",
    "refit_time_",
    "n_features_in_",
    "feature_names_in_",
    "classes_",
    "series_params_",
    "target_params_",
)


@documented
@dataclass(eq=False, repr=False)
class SweepCV(MetaEstimatorMixin, BaseEstimator):
    """Ranks settings by cross-validation, training all settings and splits together.

    It has the interface of scikit-learn's GridSearchCV.

    Parameters
    ----------
    estimator : KRLS, KRLSClassifier, Pipeline, TransformedTargetRegressor or Forecaster
        The model to tune, which is not changed. A Pipeline must end in a `KRLS` or a
        `KRLSClassifier`, and a TransformedTargetRegressor must be around a regressor.
    param_grid : dict or list of dict, optional
        The values to try for each setting, by its name. Every combination within a dict is tried,
        unless `n_iter` are drawn. One of SciPy's distributions may stand for a list.
        With no grid, a `KRLS` gets its own tuner with a larger budget, whose finalists are ranked.
        A `Forecaster` gets its default model, and a grid of lags, differences, widths, thresholds
        and penalties. Both keep whatever the estimator sets. A `KRLSClassifier` is scored as it is.
    n_iter : int, optional
        How many settings to draw, as RandomizedSearchCV does. For distributions the default is 10.
    scoring : str, callable, list or dict, optional
        One or more scikit-learn scorers. A callable may return a dict of scores. One that does more
        than `predict` its own `X` makes the sweep fit each model singly. The default is R² for a
        `KRLS`, and the negative mean squared error for a `Forecaster` or with an `id_col`. For a
        `KRLSClassifier` it is the accuracy.
    refit : bool, str or callable, default=True
        Whether to train the winner on all the data, as `best_estimator_`. With several scorers it
        names the one that decides. A callable takes `cv_results_` and returns the winner's row.
    cv : int, splitter, iterable of (train, test) pairs or "loo", optional
        The splits. For a `KRLS` a number means that many folds, not shuffled. The default is five
        such folds with a grid, and a sample of shuffled folds without one, or five cuts in order of
        time if that search is `prequential`. For a `Forecaster` a number means that many cuts at
        even distances, and the default is up to ten at random times in the later half. "loo"
        leaves out each row of a table in turn, without training a model for each, and scores the
        rows together as one split. With an `id_col` each id is split on its own. A classifier's
        folds are stratified.
    prequential : bool, default=False
        Whether to learn the test rows too, and score the prediction made before each was learned. A
        `Forecaster` needs a horizon of 1 for this.
    per_series : bool, default=False
        Whether each series of a `Forecaster`, or each id of a `KRLS`, gets its own best settings,
        and not those that are best for all.
    per_target : bool, default=False
        The same for each target of a `KRLS`. With no grid, up to 16 always get theirs.
    max_series : int, None or "auto", default="auto"
        How many series or ids, drawn at random, the settings are tuned on. None means all. "auto"
        is 50 with no grid and no `per_series`, and otherwise all.
    random_state : int or None, default=0
        The seed for that draw, for `n_iter`, and for the default cuts and folds.
    scored_outputs : sequence of int, optional
        The outputs or forecast steps, from 0, that count in the score. By default all do.
    return_train_score : bool, default=False
        Whether to score a table's training rows too, which takes about as long again.
    error_score : float or "raise", default=np.nan
        The score of a model that breaks down numerically or whose scorer raises, or else an error.
    verbose : int, default=0
        From 1 it prints the size of the work, and from 2 each setting's score.
    device : str, optional
        Where the sweep runs: "cpu", "cuda", "cuda:N", "auto", or several GPUs, as in
        "cuda:0,cuda:1". By default it is the estimator's own.
    n_jobs : int, optional
        How many of this machine's cores to use. By default, or with -1, it uses all.
    client : dask.distributed.Client, optional
        A cluster to run on. Each of its workers uses its own GPU or CPU. A pickle leaves it out.
    checkpoint : str or path-like, optional
        A folder in which finished results are kept, and from which a second run resumes.
    progress : callable, optional
        It is called now and then with the share of the work that is done, from 0 to 1.

    Attributes
    ----------
    cv_results_ : dict of sequences of length (settings,)
        The results, which `pandas.DataFrame` takes as they are. It has GridSearchCV's `params`,
        `param_*`, `split*_test_score`, `mean_test_score`, `std_test_score` and `rank_test_score`,
        and an equal share of the time as `mean_fit_time`. It adds `rmse`, `rmse_by_output` with an
        array of shape (outputs,) in each row, the largest `dictionary_size` on any split, and the
        worst `status`.
    best_params_ : dict
        The winner's settings.
    best_score_ : float
        The winner's mean score over the splits.
    best_rmse_ : float
        The root of the winner's mean squared error over the splits. With many series, each one's
        errors are first divided by its typical change in one step.
    best_index_ : int
        The winner's row in `cv_results_`.
    best_estimator_ : KRLS, Pipeline or Forecaster
        The winner, trained on all the data. It is there only with `refit`.
    refit_time_ : float
        The seconds that its training took.
    n_features_in_ : int
        The number of features of `best_estimator_`, for a table.
    feature_names_in_ : ndarray of shape (features,)
        Their names, if they are strings.
    classes_ : ndarray of shape (classes,)
        The labels of a classifier.
    scorer_ : callable or dict
        The scorer, or the scorers by name.
    multimetric_ : bool
        Whether there are several named scores.
    series_params_ : dict
        Each series' best settings, by its name. It is there only with `per_series`.
    target_params_ : list of dict
        Each target's best settings, if they were chosen for each. With `per_series` too, each has
        its own `series_settings`.
    scores_ : Scores
        Every setting's scores by series and split, with the data. Reports are made from it.
    n_splits_ : int
        The number of splits.
    device_ : str
        The devices that did the work, or "the checkpoint" if none was left to do.
    {properties}

    See Also
    --------
    MonteCarloSplit : Cuts a series at random times.
    gpu_krls.report.write_report : Writes a page on the results.

    Examples
    --------
    >>> from gpu_krls import KRLS, SweepCV, datasets
    >>> X, y = datasets.nonlinear_regression(500)
    >>> grid = {"width": [0.05, 0.5, 5], "penalty": [0.01, 10]}
    >>> search = SweepCV(KRLS(), grid, cv=3).fit(X, y)
    >>> search.best_params_
    {'penalty': 0.01, 'width': 0.5}
    >>> search.cv_results_["rmse"].shape, search.predict(X[:5]).shape
    ((6,), (5,))
    """

    estimator: Any
    param_grid: Any = None
    _: KW_ONLY
    n_iter: int | None = None
    scoring: Any = None
    refit: Any = True
    cv: Any = None
    prequential: bool = False
    per_series: bool = False
    per_target: bool = False
    max_series: Any = "auto"
    random_state: Any = 0
    scored_outputs: Sequence[int] | None = None
    return_train_score: bool = False
    error_score: Any = np.nan
    verbose: int = 0
    device: str | None = None
    n_jobs: int | None = None
    client: Any = None
    checkpoint: str | os.PathLike[str] | None = None
    progress: Callable[[float], None] | None = None

    __metadata_request__fit: ClassVar = {"groups": UNUSED}  # The splitter requests them.

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"client": None}  # A connection cannot be pickled.

    def __sklearn_clone__(self) -> Self:
        """A clone shares the client and the callback, which stand for things outside the sweep."""
        detached = copy.copy(self)
        detached.progress = None
        cloned = BaseEstimator.__sklearn_clone__(detached)
        return cloned.set_params(client=self.client, progress=self.progress)

    def __sklearn_tags__(self) -> Any:
        return get_tags(self.estimator)

    @property
    def is_search(self) -> bool:
        """bool: Whether it learns the settings to try, as for a KRLS with no grid."""
        return self._problem_kind.is_search(self.param_grid, Swept.of(self.estimator).model)

    @documented
    def fit(self, X: Any, y: Any = None, groups: Any = None, **fit_params: Any) -> Self:
        """Score every setting on every split, and with `refit` train the winner on all the data.

        Parameters
        ----------
        X : array-like or DataFrame
            For a `KRLS`, the features, of shape (rows, features). For a `Forecaster`, the series,
            as its own `fit` takes them. Arrays on a GPU are copied to the host once, and "auto"
            then takes that GPU.
        y : array-like, optional
            For a `KRLS`, the targets, of shape (rows,) or (rows, outputs). For a `Forecaster`, any
            other inputs, of shape (times, inputs).
        groups : array-like of shape (rows,), optional
            For a `KRLS`, each row's group, which is passed to the splitter.
        **fit_params
            For a `KRLS`, `sample_weight` of shape (rows,), which weighs the training rows and the
            scores. In a Pipeline's own spelling, such as `krls__sample_weight`, an argument goes to
            that step alone. With metadata routing, each goes where it has been requested.

        Returns
        -------
        {self}

        Warns
        -----
        ModelFailedWarning
            If some settings of a grid break down numerically. They are ranked last.
        """
        if self.n_jobs is not None and not (isinstance(self.n_jobs, Integral) and self.n_jobs):
            raise ValueError(f"n_jobs must be None or a whole number but 0, not {self.n_jobs!r}")
        if self.n_iter is not None and self.param_grid is None:
            raise ValueError("n_iter needs a param_grid to draw from")
        started = time.perf_counter()
        swept = Swept.of(self.estimator)
        scoring = self._create_scoring()
        fit_params = {name: on_host(v) for name, v in (fit_params | {"groups": groups}).items()}
        params = route_fit_params(self, swept, scoring, fit_params)
        device = device_for(swept.model.device if self.device is None else self.device, X, y)
        limit = swept.model.memory_limit
        runner = Runner(device, limit, self.client, self.checkpoint, self.progress)
        with using_threads(self.n_jobs):
            problem = self._problem_kind(self, swept, on_host(X), on_host(y), params)
            runner.solver = problem.solver
            scores, train_scores = self._score_candidates(problem, scoring, params, runner)
            self._rank(scores, train_scores, time.perf_counter() - started)
            self._extra = self._own_settings(runner if self.refit else None)
            self.device_ = ", ".join(sorted(runner.used)) or "the checkpoint"
            self._local_device = runner.latest
            is_remote = self.client is not None and device != "cpu"
            self._refit_device = "auto" if is_remote else device_list(device)[0]
            if self.refit:
                self._refit_winner(params)
        return self

    def get_metadata_routing(self) -> MetadataRouter:
        """Return how scikit-learn's metadata routing reaches the estimator, splitter and scorers.

        Returns
        -------
        MetadataRouter
            It routes as GridSearchCV's does.
        """
        return create_router(self, self._create_scoring().scorers)

    def winning_params(self) -> dict[str, Any]:
        """Return the settings that `best_estimator_` is given.

        Returns
        -------
        dict
            `best_params_` and a device, and any settings of each series or target. After a search
            it also has `focus`, and the size of dictionary that was found to pay.
        """
        own = {"device": self._refit_device} | self._extra
        return self.best_params_ | self.scores_.problem.swept.prefixed(own)

    def out_of_fold(self) -> Floats:
        """Predict each row of a table with the winner as it was trained without that row.

        This suits stacking. The winners are trained again for it.

        Returns
        -------
        ndarray of shape (rows,) or (rows, outputs)
            Of the shape of `y`. A row that several splits test gets their mean. One that none tests
            gets NaN: give `cv`, since a search scores only some rows of a large table. A classifier
            gives each class's probability, as (rows, classes).
        """
        check_is_fitted(self)
        if not isinstance(problem := self.scores_.problem, TableProblem):
            raise TypeError(
                "out_of_fold is for a KRLS. For a Forecaster, see held_out and backtest"
            )
        totals, counts = np.zeros((2, *problem.Y.shape))
        for key, y_pred in predict_held_out(problem, self.scores_.best, self._runner()).items():
            np.add.at(totals, problem.test_rows[key], y_pred)
            np.add.at(counts, problem.test_rows[key], 1)
        means = totals / np.where(counts, counts, np.nan)
        return means.reshape(np.shape(problem.data[1])) if problem.classes is None else means

    def held_out(self) -> tuple[Floats, Floats]:
        """Return the last split's test targets beside the winner's predictions of them.

        Of many series, the first that was scored is used.

        Returns
        -------
        truth, predictions : ndarray of shape (rows, outputs)
            The predictions are those of the model that was trained on that split.
        """
        check_is_fitted(self)
        problem = self.scores_.problem
        cell = max(cell for cell in problem.test_rows if cell[0] == problem.scored[0])
        found = predict_held_out(problem, self.scores_.best, self._runner(), cell)
        return problem.truth(*cell), found[cell]

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """Predict with `best_estimator_`, which needs `refit`.

        Parameters
        ----------
        *args, **kwargs
            The arguments of its `predict`: `X`, of shape (rows, features), for a `KRLS`, and none
            for a `Forecaster`. Both take `return_std`, and a `KRLS` takes `return_cov`.

        Returns
        -------
        ndarray, Series or DataFrame
            What `KRLS.predict` or `Forecaster.predict` returns.
        """
        return self._call_refitted("predict", *args, **kwargs)

    @available_if(is_classifier)
    @documented
    def predict_proba(self, X: Any) -> Any:
        """Return a classifier's probabilities from `best_estimator_`, which needs `refit`.

        Parameters
        ----------
        {rows}

        Returns
        -------
        ndarray of shape (rows, classes)
            In the order of `classes_`.
        """
        return self._call_refitted("predict_proba", X)

    @available_if(is_classifier)
    @documented
    def decision_function(self, X: Any) -> Any:
        """Return a classifier's scores from `best_estimator_`, which needs `refit`.

        Parameters
        ----------
        {rows}

        Returns
        -------
        ndarray of shape (rows,) or (rows, classes)
            What `KRLSClassifier.decision_function` returns.
        """
        return self._call_refitted("decision_function", X)

    def predict_interval(self, *args: Any, **kwargs: Any) -> Any:
        """Return the bounds that `best_estimator_` gives, which needs `refit`.

        Parameters
        ----------
        *args, **kwargs
            The arguments of `KRLS.predict_interval` or `Forecaster.predict_interval`. A Pipeline
            has no such method.

        Returns
        -------
        tuple of ndarray, or DataFrame
            What that method returns.
        """
        return self._refitted().predict_interval(*args, **kwargs)

    def score(self, X: Any, y: Any = None, **params: Any) -> float:
        """Score `best_estimator_` on other data, with the scorer that chose it.

        A `Forecaster`'s values are scored against the forecasts made before each arrived. The model
        does not change. With `id_col` all rows are scored together, in the targets' own units,
        whereas `best_score_` has each id in its own.

        Parameters
        ----------
        X, y : array-like or DataFrame
            The data, as `fit` takes it. For a `Forecaster` these are later values.
        **params
            The scorer's keyword arguments, such as `sample_weight`.

        Returns
        -------
        float
            The score, which is higher for a better model.
        """
        model = self._refitted()
        scores = self.scores_
        score_params = route_score_params(self, scores.scoring.deciding_metric, params)
        return scores.problem.score_later(model, scores.scoring, scores.outputs, X, y, score_params)

    def verify(self, settings: Any = None) -> Any:
        """Train again with the float64 reference, and return how well it agrees with the sweep.

        The reference learns one sample at a time, and is slow. Of many series the first that was
        scored is used, and with `per_series` its own winner. So is the first of targets that have
        their own models. With `cv="loo"` it checks the model of all the rows.

        Parameters
        ----------
        settings : int, dict or list of them, optional
            The settings to check, as a row of `cv_results_` or as that row's `params`. By default
            it is the winner.

        Returns
        -------
        Verification or list of Verification
            Its `digits` says how closely the two agree, and `agrees` whether that is enough. A list
            of settings gives a list.
        """
        check_is_fitted(self)
        if isinstance(settings, list | tuple | range | np.ndarray):
            return [self.verify(one) for one in settings]
        grid = self.cv_results_["params"]
        if isinstance(settings, Mapping) and settings not in grid:
            raise ValueError(f"{settings} is not one of the settings that were swept")
        first = self.scores_.problem.scored[0]
        row = int(self.scores_.best[first, 0]) if settings is None else settings
        row = grid.index(row) if isinstance(row, Mapping) else range(len(grid))[row]
        return verify(self.scores_, row, first, self._runner())

    def baselines(self, season: int | None = None, by_output: bool = False) -> dict[str, Any]:
        """Score simple methods on the same splits, to set beside `best_rmse_`.

        Parameters
        ----------
        season : int, optional
            The number of steps in a series' cycle. By default it comes from the dates, or else is
            the strongest cycle in the values.
        by_output : bool, default=False
            Whether to give the RMSE of each target or forecast step, as `rmse_by_output` does.

        Returns
        -------
        dict of float, or of ndarray of shape (outputs,)
            The RMSE by method. A table has "mean" and "linear". A series has "last value",
            "linear", and for each season one such as "seasonal naive (7)".
        """
        check_is_fitted(self)
        methods = self.scores_.problem.baselines(self.best_index_, season)
        squared = self.scores_.evened(np.array([*methods.values()]))
        if by_output:
            return dict(zip(methods, self.scores_.rmse_by_output(squared), strict=True))
        return dict(zip(methods, self.scores_.rmse(squared).tolist(), strict=True))

    def _create_scoring(self) -> Scoring:
        model = Swept.of(self.estimator).model
        # The R² of an id's few test rows would be unstable.
        is_plain_table = isinstance(model, KRLS) and model.id_col is None
        default = "r2" if is_plain_table else "neg_mean_squared_error"
        default = "accuracy" if isinstance(model, KRLSClassifier) else default
        return Scoring(self.scoring, default, self.refit, self.error_score)

    def _score_candidates(
        self, problem: Problem, scoring: Scoring, params: RoutedParams, runner: Runner
    ) -> tuple[Scores, Scores | None]:
        """Return the test scores and, with `return_train_score`, the train scores."""
        is_by_target = self.per_target or (self.is_search and problem.is_apart)
        options = scoring, params.scorers, self.scored_outputs
        scores = Scores(problem, *options, is_by_target)
        train_scores = None
        if self.return_train_score:
            train_scores = Scores(problem.on_training_rows(), *options, False)
        fraction = problem.explore(runner) / (2 if train_scores else 1)
        if self.verbose:
            n_fits = len(problem.grid) * len(problem.test_rows)
            print(
                f"Fitting {problem.n_splits} folds for each of {len(problem.grid)} candidates, "
                f"totalling {n_fits} fits"
            )
        scores.evaluate(runner, fraction)
        if train_scores:
            train_scores.evaluate(runner, fraction)
        return scores, train_scores

    def _refit_winner(self, params: RoutedParams) -> None:
        started = time.perf_counter()
        settings = self.winning_params()
        # Only a grid's values may be estimators, and the others may be thousands.
        settings |= clone({name: settings[name] for name in self.best_params_}, safe=False)
        winner = clone(self.estimator).set_params(**settings)
        self.best_estimator_ = winner.fit(*self.scores_.problem.data, **params.estimator)
        self.refit_time_ = time.perf_counter() - started
        for name in "n_features_in_", "feature_names_in_", "classes_":
            if hasattr(winner, name):
                setattr(self, name, getattr(winner, name))

    @property
    def _problem_kind(self) -> Any:
        return SeriesProblem if isinstance(self.estimator, Forecaster) else TableProblem

    def _runner(self) -> Runner:
        # A pickle may have brought the sweep to a machine with no GPU.
        device = self._local_device if gpu_is_present() else "cpu"
        return Runner(device, solver=self.scores_.problem.solver)

    def _call_refitted(self, method: str, *args: Any, **kwargs: Any) -> Any:
        model = self._refitted()
        # The earlier steps of a Pipeline work on the host.
        has_steps = not isinstance(model, KRLS | KRLSClassifier | Forecaster)
        return getattr(model, method)(*(map(on_host, args) if has_steps else args), **kwargs)

    def _refitted(self) -> Any:
        check_is_fitted(self, "best_estimator_", msg="fit %(name)s first, with refit=True")
        return self.best_estimator_

    def _rank(self, scores: Scores, on_training: Scores | None, seconds: float) -> None:
        results, problem = cv_results(scores, on_training, seconds), scores.problem
        means, ranks = (results[f"{kind}_test_{scores.deciding}"] for kind in ("mean", "rank"))
        for point, mean in zip(problem.grid, means, strict=True) if self.verbose > 1 else ():
            print(f"[CV] END {point}; score={mean:.3f}")
        scoring = scores.scoring
        errors = scores.scorer_errors + (on_training.scorer_errors if on_training else [])
        report_scorer_errors(errors, means, scoring.error_score)
        # A search's settings are not the user's to mend.
        if not self.is_search or np.isnan(means).all():
            report_failures(results, means, self.per_series, scoring.raises)
        best = self.refit(results) if callable(self.refit) else ranks.argmin()
        if not (isinstance(best, Integral) and 0 <= int(best) < len(ranks)):
            raise ValueError(f"refit must return a row of cv_results_, not {best!r}")
        best = int(best)
        for name in _OPTIONAL_ATTRIBUTES:
            self.__dict__.pop(name, None)
        self.multimetric_ = scoring.is_multimetric
        self.scorer_ = scoring.get_public_scorer()
        self.scores_, self.cv_results_, self.n_splits_ = scores, results, problem.n_splits
        self.best_index_, self.best_params_ = best, problem.grid[best]
        self.best_score_, self.best_rmse_ = float(means[best]), float(results["rmse"][best])
        scores.best = scores.winners(best, self.per_series, scores.ranks_outputs)

    def _own_settings(self, runner: Runner | None) -> dict[str, Any]:
        """What the winner is given beside `best_params_`."""
        scores, problem, best = self.scores_, self.scores_.problem, self.best_index_
        # What a series' or a target's own winner leaves unsaid must not fall to the overall one's.
        swept, extra = problem.swept, dict[int, dict[str, Any]]()
        unsaid = {name: getattr(swept.model, name) for name in swept.unprefixed(self.best_params_)}

        @functools.cache
        def point(row: int) -> dict[str, Any]:
            return unsaid | swept.unprefixed(problem.grid[row])

        def by_series(rows: Integers) -> dict[Any, Any]:
            return {name: dict(point(row)) for name, row in zip(problem.names, rows, strict=True)}

        if self.per_series:
            self.series_params_ = by_series(scores.winners(best, True, False)[:, 0])
        if not scores.ranks_outputs:
            own = {"series_settings": self.series_params_} if self.per_series else {}
            return own | problem.for_the_winner(best, runner)
        self.target_params_, fixed = [], list[dict[str, Any]]()
        for output, row in enumerate(scores.winners(best, False, True)[0].tolist()):
            own = ((each := point(row).get("target_settings")) and each[output]) or point(row)
            series = (
                {"series_settings": by_series(self.scores_.best[:, output])}
                if self.per_series
                else {}
            )
            self.target_params_.append(own | series)
            if problem.is_apart or row not in extra:
                extra[row] = problem.for_the_winner(row, runner, output)
            fixed.append(own | series | extra[row])
        return {"target_settings": fixed}
