"""The models as scikit-learn estimators.

To import scikit-learn takes longer than all the rest of a prediction from a saved model. So the
models are written without it, and `gpu-krls predict` and `update` use them as they are.
"""

from typing import Any

from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils.validation import validate_data

from gpu_krls.data.labels import check_labels
from gpu_krls.models.auto_forecaster import BaseAutoForecaster
from gpu_krls.models.classifier import BaseKRLSClassifier
from gpu_krls.models.docstrings import documented
from gpu_krls.models.forecaster import BaseForecaster
from gpu_krls.models.krls import BaseKRLS
from gpu_krls.models.tables.dataset import align_targets, check_weights, mean_score
from gpu_krls.training.arrays import on_host


class _TableInputMixin:
    """What both estimators of tables tell scikit-learn of X, and how it checks X's columns."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags

    def _check_columns(self, X: Any, reset: bool = False) -> None:
        validate_data(self, X, reset=reset, skip_check_array=True)


@documented
class KRLS(_TableInputMixin, MultiOutputMixin, RegressorMixin, BaseKRLS, BaseEstimator):
    """Kernel Recursive Least Squares regression, as a scikit-learn regressor that tunes itself.

    The model predicts a weighted sum of a row's likeness to the entries of its dictionary, which
    are some of the training rows. It can go on learning after `fit`. Its `score` is R².

    By default the model is adaptive. It learns its kernel, its penalty and a width for each
    feature, takes its first rows in a fixed random order, leaves out targets that must be mistakes,
    and calibrates again as a stream grows or moves. Giving both `width` and `penalty` ends the
    tuning. Setting `threshold`, `ridge` or another `method` makes it plain: it then also learns
    every row in order.

    Up to 16 targets are each tuned alone. More share their widths, and each picks its penalty.

    Parameters
    ----------
    width : float, array-like of shape (features,) or "auto", default="auto"
        {width}
        It is in the units of the scaled features. An adaptive model tunes "auto", and a plain one
        takes the root mean square distance between two calibration rows.
    threshold : float or "auto", default="auto"
        {threshold}
        In a plain model "auto" is 0.1. In an adaptive one it is 1e-4, unless `penalty` and `ridge`
        are "auto" too: it is then 0.03 times the tuned penalty, and at most 0.01.
    ridge : float or "auto", default="auto"
        {ridge}
        Where the threshold follows a tuned penalty, "auto" is a tenth of it.
    kernel : str, default="auto"
        {kernel}
        A model that tunes itself chooses among "gaussian", "matern52" and "manhattan". Otherwise
        "auto" is "matern52" in an adaptive model, and "gaussian" in a plain one.
    max_dictionary : int or "auto", default="auto"
        {max_dictionary}
        In an adaptive model "auto" is 1,000. If `threshold` and `calibration` have their defaults,
        later rows that are unlike the calibration rows may take it to 2,000.
    penalty : float or "auto", default="auto"
        {penalty}
        An adaptive model tunes "auto", and a plain one takes 0.
    linear : float or "auto", default="auto"
        {linear}
        In an adaptive model with `kernel="auto"` and `scale=True`, "auto" is tuned, or is 30 if
        nothing else is. Otherwise it is 0.
    degree : int, default=3
        {degree}
    method : str, default="ald"
        {method}
    forgetting : float or "auto", default="auto"
        {forgetting}
    transition : float or "auto", default="auto"
        {transition}
    drift : float or "auto", default="auto"
        {drift}
    step : float or "auto", default="auto"
        {step}
    coherence : float or "auto", default="auto"
        {coherence}
    radius : float or "auto", default="auto"
        {radius}
    adaptive : bool or "auto", default="auto"
        Whether the model is adaptive, which needs the method "ald". "auto" is True for that method,
        unless `threshold` or `ridge` is set.
    squash : bool or "auto", default="auto"
        Whether an adaptive model puts features with heavy tails through asinh, so that far values
        count for less. "auto" is tuned along with the widths, and is False if those are given.
    focus : bool or "auto", default="auto"
        Whether an adaptive model whose rows outnumber its dictionary draws the entries where a
        small model's errors are large. "auto" is True if the width or the penalty is tuned.
    local_models : int or "auto", default="auto"
        How many times the rows are partitioned into clusters that each get a tuned model. Those
        are blended with the global model. "auto" takes one partition if held-out rows show that it
        pays, from 5,000 rows and where `width`, `penalty` and `max_dictionary` are "auto" too.
        0 keeps the model small and its predictions fast.
    drop_outliers : bool, default=True
        Whether an adaptive model leaves out one or two targets that lie beyond all the others by
        ten times the others' range. An `OutlierWarning` names them.
    scale : bool, default=True
        Whether to standardise the features and centre the targets. An adaptive model divides a
        feature that has only two values by their difference.
    calibration : int, optional
        How many of the first rows fix the scaling and the automatic settings for good. Until they
        have all arrived, the model keeps them and starts afresh with each call. By default a plain
        model takes all the rows of `fit`, and at least 200, and an adaptive model has no such
        limit.
    id_col : str, int or list, optional
        A column of `X` whose every value gets a model of its own, or a list of columns. All are
        tuned and trained as one batch. A pooled model answers for an id that it has not met.
    series_settings : dict, optional
        For some ids, a dict of settings that take the place of those above.
    target_settings : list of dict, optional
        The same for each target. A target's dict may have its own `series_settings`.
    {precision}
    {solver}
    {device}
    {memory_limit}
    verbose : bool, default=False
        Whether `fit` shows a progress bar on standard error.

    Attributes
    ----------
    {properties}
    n_features_in_ : int
        The number of features.
    feature_names_in_ : ndarray of shape (features,)
        The names of the features, if `X` had columns named by strings.
    schema_ : Schema or None
        How its columns are read, if they came from a file or are not all numbers.
    {cell_hashes_}

    See Also
    --------
    SweepCV : Searches harder for the best settings.
    KRLSBatch : Trains many models at once, with no scaling or tuning.

    References
    ----------
    {engel}
    {lee}
    {method_papers}

    Examples
    --------
    >>> from gpu_krls import KRLS, datasets
    >>> X, y = datasets.nonlinear_regression(800)
    >>> model = KRLS().fit(X[:600], y[:600])
    >>> bool(model.score(X[700:], y[700:]) > 0.7)
    True
    >>> model.partial_fit(X[600:700], y[600:700]).samples_seen_
    700
    >>> mean, std = model.predict(X[700:], return_std=True)
    >>> mean.shape, std.shape
    ((100,), (100,))
    """

    @documented
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the R² of the predictions for these rows.

        Parameters
        ----------
        {rows}
        {targets}
        sample_weight : array-like of shape (rows,), optional
            The weight of each row.

        Returns
        -------
        float
            1 for exact predictions, and 0 for those of the targets' mean.
        """
        predictions = on_host(self.predict(X))
        y = align_targets(on_host(y), self._target_names)
        weights = check_weights(sample_weight, len(predictions))
        return mean_score(
            lambda rows, *pair: r2_score(*pair, sample_weight=weights[rows]), y, predictions
        )


@documented
class KRLSClassifier(_TableInputMixin, ClassifierMixin, BaseKRLSClassifier, BaseEstimator):
    """Kernel Recursive Least Squares classification, with calibrated probabilities.

    One adaptive `KRLS` model learns a score for each class, from one-hot targets. It tunes itself,
    and leave-one-out errors choose between a width for each feature and one for all. Those errors
    also calibrate the probabilities. It takes the tables that `KRLS` takes, and can go on learning
    after `fit`. Its `score` is the accuracy.

    Parameters
    ----------
    width : float, array-like of shape (features,) or "auto", default="auto"
        {width}
        It is in the units of the scaled features. "auto" is tuned.
    penalty : float or "auto", default="auto"
        The regulariser, which must be above 0. Larger is smoother, and "auto" is tuned.
    kernel : str, default="auto"
        {kernel}
    max_dictionary : int or "auto", default="auto"
        The most entries that the dictionary may hold. "auto" is 1,000, as in `KRLS`.
    threshold : float or "auto", default="auto"
        {threshold}
        Setting it does not end the tuning, as it does in a `KRLS`.
    ridge : float or "auto", default="auto"
        {ridge}
    linear : float or "auto", default="auto"
        {linear}
    degree : int, default=3
        {degree}
    squash : bool or "auto", default="auto"
        Whether features with heavy tails go through asinh. "auto" is tuned.
    focus : bool or "auto", default="auto"
        Whether the entries are drawn where a small model's errors are large, as in `KRLS`.
    local_models : int or "auto", default="auto"
        How many partitions into local models a large table gets, as in `KRLS`.
    class_weight : dict or "balanced", optional
        A weight for each label, or with "balanced" the inverse of its frequency. It multiplies the
        probabilities, which are then normalised, and so moves the decisions as weighted rows would.
    drop_outliers : bool, default=True
        Whether a far input that would spoil the fit is replaced. No label is ever left out.
    scale : bool, default=True
        Whether to standardise the features.
    id_col : str, int or list, optional
        A column of `X` whose every value gets a model of its own, or a list of columns.
    series_settings : dict, optional
        For some ids, a dict of settings that take the place of those above.
    {precision}
    {solver}
    {device}
    {memory_limit}
    verbose : bool, default=False
        Whether `fit` shows a progress bar on standard error.

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
        The labels, sorted.
    {properties}
    n_features_in_ : int
        The number of features.
    feature_names_in_ : ndarray of shape (features,)
        The names of the features, if `X` had columns named by strings.
    schema_ : Schema or None
        How its columns are read, if they came from a file or are not all numbers.
    {cell_hashes_}

    See Also
    --------
    KRLS : The regressor.
    SweepCV : Ranks settings on stratified folds.

    References
    ----------
    {engel}

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from gpu_krls import KRLSClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = KRLSClassifier().fit(X[::2], y[::2])
    >>> bool(model.score(X[1::2], y[1::2]) > 0.9)
    True
    >>> model.predict_proba(X[:4]).shape
    (4, 3)
    """

    @documented
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the fraction of these rows whose class is predicted.

        Parameters
        ----------
        {rows}
        {labels}
        sample_weight : array-like of shape (rows,), optional
            The weight of each row.

        Returns
        -------
        float
            The accuracy.
        """
        predictions = on_host(self.predict(X))
        weights = check_weights(sample_weight, len(predictions))
        return float(accuracy_score(check_labels(on_host(y)), predictions, sample_weight=weights))


@documented
class Forecaster(BaseForecaster, BaseEstimator):
    """Forecasts one series or many, with one KRLS model each that learns as values arrive.

    A model sees the last `lags` values of its series and of any other inputs, and has an output for
    each step of the horizon. Its memory does not grow with the length of the series. Gaps are
    filled where they are inputs, and are never learned as targets.

    Setting `threshold`, `ridge`, another `method` or `scale=False` makes the model plain, which
    changes what "auto" means for `lags`, `difference`, `penalty` and `calibration`.

    Parameters
    ----------
    lags : int or "auto", default="auto"
        How many of the latest values the model sees. "auto" is about two seasons, or 12 if there is
        no season, and at most 60 or a third of the series. In a plain model it is 12.
    {horizon}
    difference : int, tuple of int or "auto", default="auto"
        Which changes the model learns in place of the values: 0 for none, 1 for those from one step
        to the next, a season's length such as 12, or several such as (1, 12). "auto" is 1. In a
        plain model it is 1 only if `scale` is on and the first values trend or wander.
    recursive : bool, default=False
        Whether to learn one step ahead, and feed each forecast back for the next. That suits a
        series that follows a rule closely, and allows no other inputs. Unless the model is plain,
        "auto" then takes a narrower width, and differences only a series that wanders.
    width : float or "auto", default="auto"
        {width}
        It is in the units of the scaled values. "auto" is three times the root mean square distance
        of the windows from their mean. Unless the model is plain, it learns narrower widths where
        they clearly pay: one for each lag, which more than 16 series share.
    threshold : float or "auto", default="auto"
        {threshold}
        "auto" follows a learned penalty, up to 0.01. Otherwise it is 0.01.
    ridge : float or "auto", default="auto"
        {ridge}
    penalty : float or "auto", default="auto"
        {penalty}
        "auto" is learned from each series' noise. In a plain model it is 0.
    kernel : str, default="gaussian"
        {kernel}
    linear : float, default=0.0
        {linear}
    max_dictionary : int or "auto", default="auto"
        {max_dictionary}
    degree : int, default=3
        {degree}
    method : str, default="ald"
        {method}
    forgetting : float or "auto", default="auto"
        {forgetting}
    transition : float or "auto", default="auto"
        {transition}
    drift : float or "auto", default="auto"
        {drift}
    step : float or "auto", default="auto"
        {step}
    coherence : float or "auto", default="auto"
        {coherence}
    radius : float or "auto", default="auto"
        {radius}
    scale : bool, default=True
        Whether to standardise each series' windows and centre its targets.
    calibration : int or "auto", default="auto"
        How many values fix the scaling, counted from the series' first change. "auto" is all that
        `fit` is given, or a stream's first 200, and the model starts afresh if the changes then
        stay four times as large. In a plain model it is 200, for good.
    series_settings : dict, optional
        The settings that differ for some series, as `{name: {setting: value}}`. They cannot include
        `horizon`, `recursive`, or any of the arguments below.
    {reading_options}
    {precision}
    {solver}
    {device}
    {memory_limit}

    Attributes
    ----------
    {properties}
    {schema_}
    {cell_hashes_}

    See Also
    --------
    AutoForecaster : Is more accurate with no tuning, but learns afresh after an update.
    SweepCV : Tunes the settings.

    References
    ----------
    {engel}
    {lee}

    Examples
    --------
    >>> import numpy as np
    >>> import pandas as pd
    >>> from gpu_krls import Forecaster
    >>> days = pd.date_range("2024-01-01", periods=140)
    >>> sales = pd.Series(np.tile([10.0, 12, 15, 13, 18, 25, 20], 20), days)
    >>> model = Forecaster(horizon=3).fit(sales[:133])
    >>> model.update(sales[133:]).predict().round()
    2024-05-20    10.0
    2024-05-21    12.0
    2024-05-22    15.0
    Name: forecast, dtype: float64
    >>> list(model.predict_interval(0.9))
    ['forecast', 'lower', 'upper']
    """


@documented
class AutoForecaster(BaseAutoForecaster, BaseEstimator):
    """Forecasts one series or many, with no settings to choose.

    It takes out wild values, seasons, known effects and level shifts, and smooths what is left. A
    KRLS model that all series share then corrects that first guess. It keeps each series' last
    2,000 values, or more if five seasons or four horizons are longer, and learns them afresh for
    the first forecast after an update.

    Other inputs, such as prices or holidays, must be known in advance for the whole horizon.

    Parameters
    ----------
    {horizon}
    season : int, tuple of int, None or "auto", default="auto"
        The number of steps in a cycle, up to 10,080, or several such as (24, 168). None means
        that there is no season. "auto" takes the seasons from the dates, or else from the values.
    drop_outliers : bool, default=True
        Whether to set isolated spikes aside while the level and the seasons are found. Those that
        recur still count in the mean. An `OutlierWarning` names the others.
    point : {"mean", "median"}, default="mean"
        Which value is forecast. Means add up to the totals that are to be expected. Medians have
        the least absolute error, and are lower where the values are skewed.
    {reading_options}
    {device}
    {memory_limit}

    Attributes
    ----------
    {properties}
    device_ : str
        The device on which its models last ran. After a load it is "cpu" until they run again.
    {schema_}

    See Also
    --------
    Forecaster : Learns each value as it arrives, in constant memory.
    backtest : Shows how well it would have forecast in the past.

    References
    ----------
    {engel}
    - The first guess is the Theta method of Assimakopoulos and Nikolopoulos (2000).

    Examples
    --------
    >>> import numpy as np
    >>> import pandas as pd
    >>> from gpu_krls import AutoForecaster
    >>> week = np.tile([10.0, 12, 15, 13, 18, 25, 20], 12)
    >>> days = pd.date_range("2024-01-01", periods=len(week))
    >>> stores = pd.DataFrame({"north": week, "south": 2 * week}, days)
    >>> model = AutoForecaster(horizon=2).fit(stores)
    >>> model.seasons_
    (7,)
    >>> model.predict().round({"forecast": 0})
      unique_id         ds  forecast
    0     north 2024-03-25      10.0
    1     north 2024-03-26      12.0
    2     south 2024-03-25      20.0
    3     south 2024-03-26      24.0
    """
