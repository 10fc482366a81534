"""KRLS: a regression on a table or a stream."""

from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Self

from numpy.typing import ArrayLike

from gpu_krls.engines.interface import (
    all_rows,
)
from gpu_krls.models.docstrings import documented
from gpu_krls.models.locking import locked
from gpu_krls.models.table_model import TableModel
from gpu_krls.models.tables.covariance import JointPrediction, create_generator
from gpu_krls.models.tables.learning import raise_if_failed
from gpu_krls.training.arrays import gpu_of, on_host
from gpu_krls.training.setting_table import check_count


@dataclass(eq=False, repr=False)
class BaseKRLS(TableModel):
    """All of `estimators.KRLS` that needs no scikit-learn."""

    KIND = "KRLS"

    width: Any = "auto"
    threshold: Any = "auto"
    ridge: Any = "auto"
    kernel: str = "auto"
    max_dictionary: Any = "auto"
    _: KW_ONLY
    penalty: Any = "auto"
    linear: Any = "auto"
    degree: int = 3
    method: str = "ald"
    forgetting: Any = "auto"
    transition: Any = "auto"
    drift: Any = "auto"
    step: Any = "auto"
    coherence: Any = "auto"
    radius: Any = "auto"
    adaptive: Any = "auto"
    squash: Any = "auto"
    focus: Any = "auto"
    local_models: Any = "auto"
    drop_outliers: bool = True
    scale: bool = True
    calibration: int | None = None
    id_col: Any = None
    series_settings: Any = None
    target_settings: Any = None
    precision: str = "mixed"
    solver: Any = "auto"
    device: str = "auto"
    memory_limit: int | None = None
    verbose: bool = False

    @documented
    @locked
    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Forget any earlier rows, and learn these.

        Parameters
        ----------
        {rows}
        {targets}
        {sample_weight}

        Returns
        -------
        {self}

        Raises
        ------
        ModelFailedError
            If the model breaks down numerically.
        """
        self._start(X, y, sample_weight, self._parameters(), whole=True)
        return self

    @documented
    @locked
    def partial_fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Learn further rows, or the first ones.

        How the rows are divided among calls changes only rounding, unless some lie far from the
        rest. A call that makes the model calibrate again takes as long as a `fit`.

        A setting that only decides how further rows are learned, such as `forgetting`, takes the
        value that `set_params` has given it. A change of any other is refused. If the model
        calibrates again, it learns all the rows that it has kept with the new value.

        Parameters
        ----------
        {rows}
        {targets}
        {sample_weight}

        Returns
        -------
        {self}

        Raises
        ------
        ModelFailedError
            If the model breaks down numerically.
        """
        if self.__sklearn_is_fitted__():
            self._learn_further_rows(X, y, sample_weight)
        else:
            self._start(X, y, sample_weight, self._parameters(), whole=False)
        return self

    @documented
    @locked
    def predict(
        self, X: ArrayLike, return_std: bool = False, noise: bool = True, return_cov: bool = False
    ) -> Any:
        """Predict the targets of these rows, without learning them.

        Parameters
        ----------
        {rows}
        return_std : bool, default=False
            Whether to return standard deviations too. That needs a penalty above 0, as the default
            model has, or the method "tracker" or "extended".
        noise : bool, default=True
            Whether those are of a new observation, or else of the function that underlies it.
        return_cov : bool, default=False
            Whether to return the covariance between the rows, in place of `return_std`. It needs
            the same kind of model, and `noise` adds the noise to its diagonal.

        Returns
        -------
        mean : ndarray of shape (rows,) or (rows, outputs)
            The predictions. They have an axis of outputs if the training targets had one. If `X`
            lies on a GPU they are a CuPy array on it.
        std : ndarray of the same shape
            The standard deviation at each row. It is returned only with `return_std`.
        cov : ndarray of shape (rows, rows) or (rows, rows, outputs)
            The covariance, whose diagonal is the square of `std`. It is returned only with
            `return_cov`. Rows of different ids are uncorrelated, unless the pooled model answers
            both.
        """
        if return_cov:
            if return_std:
                raise ValueError("return_std and return_cov cannot both be True")
            joint = self._predict_jointly(X, noise, "return_cov")
            return joint.mean, joint.compute_covariance()
        self._require_fitted()
        lone = self._parts.lone
        inputs = self._ready_inputs(X) if lone and not (return_std or lone.local) else None
        if inputs is not None:
            engine = self._get_serving_parts(len(inputs)).lone.engine
            raise_if_failed(engine)
            shape = len(inputs), *self._output_shape
            return engine.answers(engine.load(inputs), all_rows(1, len(inputs)), shape)
        results = self._predict_rows(X, bool(return_std), noise)
        return tuple(results) if return_std else results[0]

    @documented
    @locked
    def predict_interval(self, X: ArrayLike, level: float = 0.9) -> tuple[Any, Any]:
        """Return bounds between which a new observation falls with this probability.

        An adaptive model takes each side from its leave-one-out errors, so skewed targets get
        skewed bounds. It needs what `return_std` needs.

        Parameters
        ----------
        {rows}
        level : float, default=0.9
            The probability, between 0 and 1. The rest is divided evenly between the two sides.

        Returns
        -------
        lower, upper : ndarray of shape (rows,) or (rows, outputs)
            The bounds. If `X` lies on a GPU they are CuPy arrays on it.
        """
        for engine in self._engines:
            engine.require_deviations("predict_interval")
        if not (isinstance(level, Real) and 0 < float(level) < 1):
            raise ValueError(f"level must be between 0 and 1, such as 0.9, not {level!r}")
        lower, upper = self._predict_rows(X, True, True, float(level))
        return lower, upper

    @documented
    @locked
    def sample_y(self, X: ArrayLike, n_samples: int = 1, random_state: Any = 0) -> Any:
        """Draw functions from the Gaussian process's posterior, and evaluate them at these rows.

        The draws have the mean and the covariance of `predict(X, noise=False, return_cov=True)`.
        The time is cubic in the number of rows, or with `id_col` in the rows of each id.

        Parameters
        ----------
        {rows}
        n_samples : int, default=1
            The number of draws.
        random_state : int, Generator, RandomState or None, default=0
            A seed gives the same draws on every device, to rounding. None gives new draws in
            every call.

        Returns
        -------
        ndarray of shape (rows, n_samples) or (rows, outputs, n_samples)
            Outputs are independent. If `X` lies on a GPU this is a CuPy array on it.
        """
        sample_count = check_count("n_samples", n_samples)
        generator = create_generator(random_state)
        return self._predict_jointly(X, False, "sample_y").draw_samples(sample_count, generator)

    @documented
    @locked
    def count_seen(self, X: ArrayLike, y: ArrayLike) -> int:
        """Count how many of the first of these rows the model has already learned.

        `partial_fit` learns whatever it is given, so ask this first where rows may come again.

        Parameters
        ----------
        {rows}
        {targets}

        Returns
        -------
        int
            The number of leading rows to skip.

        Raises
        ------
        ValueError
            If the rows look familiar, but it cannot tell where the new ones start.
        """
        return self._count_seen(X, y)

    def _predict_jointly(self, X: Any, noise: bool, request: str) -> JointPrediction:
        for engine in self._engines:
            engine.require_deviations(request)
        prediction = self.predict(X, return_std=True, noise=noise)
        features, ids, _ = self._features(on_host(X))
        gpu = gpu_of(X)
        parts = self._parts if gpu else self._get_serving_parts(len(features))
        function_std = parts.predict(features, ids, with_std=True, noise=False)[1]
        return JointPrediction(parts, features, ids, prediction, function_std, gpu)
