"""The bits that a trained KRLS model needs for its prediction, the dot product kᵀα."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpu_krls.data import gaps
from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.engines.kinds import KERNELS
from gpu_krls.fixed_point.arithmetic import (
    ACCUMULATOR_BITS,
    FEWEST_BITS,
    MOST_BITS,
    check_accumulator,
    check_bits,
    sum_bits,
    to_integers,
)
from gpu_krls.fixed_point.cost import product_cost
from gpu_krls.models.docstrings import documented
from gpu_krls.models.estimators import KRLS, Forecaster
from gpu_krls.models.locking import lock_of
from gpu_krls.models.series.windows import Windows
from gpu_krls.models.tables.dataset import check_targets
from gpu_krls.reference import reference_for
from gpu_krls.text import warn

_MOST_ROWS = 5000


def _step(largest: Any, bits: int) -> Any:
    """The largest value becomes the largest integer, so nothing saturates."""
    return np.where(largest > 0, largest, 1) / (2 ** (bits - 1) - 1)


def _integers(values: Floats, step: Any, bits: int) -> Integers:
    return to_integers(values / step / 2.0 ** (bits - 1), bits)


@dataclass(frozen=True)
class QuantisedKRLS:
    """A KRLS model's weights as integers, and the error that the rounding adds.

    `KernelProduct.quantise` and `KernelProduct.recommend` return it. For a kernel vector k, the
    prediction is the model's offset plus
    `kernel_step * weight_step * (round(k / kernel_step) @ weights)`.

    Attributes
    ----------
    kernel_bits, weight_bits : int
        The widths of the kernel values and of the weights.
    accumulator_bits : int
        The width of an accumulator that the sum cannot overflow.
    kernel_step : float
        The kernel value that the integer 1 stands for.
    weight_step : ndarray of shape (outputs,)
        The weight that the integer 1 stands for.
    weights : ndarray of int of shape (entries, outputs)
        The rounded weights, with a row for each entry of the dictionary.
    uniform_added_mse, predicted_added_mse : float
        The two estimates of the added error, from the methods of those names in `KernelProduct`.
    simulated_added_mse : float
        The mean squared difference between the integer and the floating-point predictions.
    float_rmse, fixed_rmse : float
        The error against the targets, in floating point and in integers.

    Examples
    --------
    >>> from gpu_krls import KRLS, datasets
    >>> from gpu_krls.fixed_point import KernelProduct
    >>> X, y = datasets.nonlinear_regression(200)
    >>> model = KRLS(0.7, 0.01, max_dictionary=32).fit(X, y)
    >>> found = KernelProduct.of(model, X, y).quantise(kernel_bits=10, weight_bits=12)
    >>> found.weights.shape, found.accumulator_bits
    ((32, 1), 27)
    """

    kernel_bits: int
    weight_bits: int
    accumulator_bits: int
    kernel_step: float
    weight_step: Floats
    weights: Integers
    uniform_added_mse: float
    predicted_added_mse: float
    simulated_added_mse: float
    float_rmse: float
    fixed_rmse: float


@documented
@dataclass(frozen=True)
class KernelProduct:
    """The dot product kᵀα by which a trained KRLS model predicts, on some rows.

    Make one with `KernelProduct.of`, and ask it how many bits the product needs. Only the product
    is simulated: the kernel vector k itself is computed in floating point.

    Attributes
    ----------
    K : ndarray of shape (rows, entries)
        The kernel vector of each row, with a value for each entry of the dictionary.
    alpha : ndarray of shape (entries, outputs)
        The weights α.
    Y : ndarray of shape (rows, outputs)
        The targets, less the model's offset.
    largest_k : float
        The largest kernel value. It is 1 for a bounded kernel, and otherwise the largest size in
        `K`.
    description : dict
        All else that a prediction needs: `kernel`, `degree`, `width`, `linear`, `center`,
        `dictionary` and `offset`, and for a `Forecaster` also `lags` and `difference`.
    {properties}

    References
    ----------
    The model of rounding noise is carried over from the SVM of:

    {sakr}

    Examples
    --------
    >>> from gpu_krls import KRLS, datasets
    >>> from gpu_krls.fixed_point import KernelProduct
    >>> X, y = datasets.nonlinear_regression(300)
    >>> model = KRLS(0.7, 0.01).fit(X[:200], y[:200])
    >>> found = KernelProduct.of(model, X[200:], y[200:]).recommend(loss=0.01)
    >>> found.fixed_rmse <= 1.01 * found.float_rmse
    True
    """

    K: Floats
    alpha: Floats
    Y: Floats
    largest_k: float
    description: dict[str, Any]

    @classmethod
    def of(cls, model: KRLS | Forecaster, first: Any, second: Any = None) -> Self:
        """Take a model's weights, and compute its kernel vectors on some data.

        Of more than 5,000 rows, at most that many are taken, at even distances.

        Parameters
        ----------
        model : KRLS or Forecaster
            A fitted model. A `Forecaster` must be of one series.
        first : array-like
            The features, of shape (rows, features), or for a `Forecaster` the series, of shape
            (times,).
        second : array-like, optional
            The targets, of shape (rows,) or (rows, outputs), or for a `Forecaster` any other
            inputs, of shape (times, inputs).

        Returns
        -------
        KernelProduct
            The product on those rows.
        """
        if not isinstance(model, KRLS | Forecaster):
            raise TypeError(f"model must be a KRLS or a Forecaster, not a {type(model).__name__}")
        if isinstance(model, Forecaster):
            X, Y = _series_rows(model, first, second)
        else:
            if model.local_models_:
                warn(
                    "The study and its export are of the global model alone, which is less "
                    "accurate than this model with its local models."
                )
            X = model.inputs_for(first)
            Y = check_targets(second, len(X)).reshape(len(X), -1)
        with lock_of(model):
            specs, state = model.specs_, model.state()
        columns = slice(specs.n_inputs[0])
        if (X.shape[1], Y.shape[1]) != (specs.n_inputs[0], specs.n_outputs):
            raise ValueError(
                f"the data has {X.shape[1]} inputs and {Y.shape[1]} outputs, but the model has "
                f"{specs.n_inputs[0]} and {specs.n_outputs}"
            )
        if state.failed or not len(state.theta):
            raise ValueError("the model has failed or is empty, so it has no weights to round")
        rows, kernel = (
            slice(None, None, math.ceil(len(X) / _MOST_ROWS)),
            reference_for(specs, 0).kernel,
        )
        K = np.array([kernel(state.dictionary, x) for x in specs.centred(0, X[rows])])
        is_bounded = KERNELS[kernel.name].is_radial and not kernel.linear
        description = {"kernel": kernel.name, "degree": kernel.degree, "width": kernel.width}
        description |= {
            "linear": kernel.linear,
            "center": specs.center[0, columns],
            "squash": specs.squash[0, columns],
            "dictionary": state.dictionary,
            "offset": specs.offset[0],
        }
        if isinstance(model, Forecaster):
            description |= {"lags": model.lags_, "difference": model.difference_}
        alpha = state.weights
        return cls(
            K,
            alpha,
            Y[rows] - specs.offset[0],
            1.0 if is_bounded else float(np.abs(K).max()),
            description,
        )

    @property
    def float_mse(self) -> float:
        """float: The mean squared error against the targets, in floating point."""
        return float(np.mean((self.K @ self.alpha - self.Y) ** 2))

    @documented
    def uniform_added_mse(self, kernel_bits: int, weight_bits: int) -> float:
        """Estimate the added error as if all rounding errors were uniform and independent.

        Parameters
        ----------
        {krls_bits}

        Returns
        -------
        float
            (δ_k² ‖α‖² + δ_α² E‖k‖²) / 12, where δ_k and δ_α are the steps of k and of α.
        """
        in_alpha = np.mean(self._weight_step(weight_bits) ** 2) * np.mean(np.sum(self.K**2, axis=1))
        return self._through_k(kernel_bits) + float(in_alpha) / 12

    @documented
    def predicted_added_mse(self, kernel_bits: int, weight_bits: int) -> float:
        """Estimate the added error from the weights' own rounding error q.

        k is rounded afresh for each row, so its errors average out. α is rounded once, and
        neighbouring k are so alike that the uniform model's term for it can be far off.

        Parameters
        ----------
        {krls_bits}

        Returns
        -------
        float
            δ_k² ‖α‖² / 12 + E[(kᵀq)²], where δ_k is the step of k.
        """
        return self._through_k(kernel_bits) + self._through_alpha[weight_bits]

    @documented
    def quantise(self, kernel_bits: int, weight_bits: int) -> QuantisedKRLS:
        """Round the model, and simulate its product on these rows in integers.

        Parameters
        ----------
        {krls_bits}

        Returns
        -------
        QuantisedKRLS
            The integer weights and their errors.

        Raises
        ------
        ValueError
            If the sum would need an accumulator of more than 64 bits.
        """
        needed = sum_bits(
            check_bits("kernel_bits", kernel_bits),
            check_bits("weight_bits", weight_bits),
            len(self.alpha),
        )
        check_accumulator(needed, f"{kernel_bits} × {weight_bits} bits")
        kernel_step = float(_step(self.largest_k, kernel_bits))
        weight_step = self._weight_step(weight_bits)
        weights = _integers(self.alpha, weight_step, weight_bits)
        fixed = (_integers(self.K, kernel_step, kernel_bits) @ weights) * (
            kernel_step * weight_step
        )
        return QuantisedKRLS(
            kernel_bits,
            weight_bits,
            needed,
            kernel_step,
            weight_step,
            weights,
            self.uniform_added_mse(kernel_bits, weight_bits),
            self.predicted_added_mse(kernel_bits, weight_bits),
            float(np.mean((fixed - self.K @ self.alpha) ** 2)),
            math.sqrt(self.float_mse),
            float(np.sqrt(np.mean((fixed - self.Y) ** 2))),
        )

    def recommend(self, loss: float = 0.01) -> QuantisedKRLS:
        """Find the widths with the fewest adders that keep the error within a limit.

        Both the estimate and the simulation must meet the limit.

        Parameters
        ----------
        loss : float, default=0.01
            The share by which the RMSE may rise.

        Returns
        -------
        QuantisedKRLS
            The model, rounded to those widths.

        Raises
        ------
        ValueError
            If no widths that fit an accumulator of 64 bits meet the limit.
        """
        if not 0 < loss < math.inf:
            raise ValueError(f"loss must be above 0, not {loss!r}")
        m, allowed = len(self.alpha), ((1 + loss) ** 2 - 1) * self.float_mse
        pairs = itertools.product(range(FEWEST_BITS, MOST_BITS + 1), repeat=2)
        for pair in sorted(pairs, key=lambda pair: product_cost(m, *pair).adders):
            if (
                sum_bits(pair[0], pair[1], m) <= ACCUMULATOR_BITS
                and self.predicted_added_mse(*pair) <= allowed
            ):
                found = self.quantise(*pair)
                if (
                    found.simulated_added_mse <= allowed
                    and found.fixed_rmse <= (1 + loss) * found.float_rmse
                ):
                    return found
        raise ValueError(
            f"a loss of {loss:g} has no solution: bit widths that meet it would overflow the "
            f"{ACCUMULATOR_BITS}-bit accumulator. The weights reach "
            f"{np.abs(self.alpha).max():.2g}; a larger ridge or threshold makes them smaller."
        )

    def _weight_step(self, bits: int) -> Floats:
        return _step(np.abs(self.alpha).max(axis=0), bits)

    def _through_k(self, bits: int) -> float:
        return float(_step(self.largest_k, bits) ** 2 * np.mean(np.sum(self.alpha**2, axis=0)) / 12)

    @functools.cached_property
    def _through_alpha(self) -> dict[int, float]:
        steps = {bits: self._weight_step(bits) for bits in range(FEWEST_BITS, MOST_BITS + 1)}
        errors = {
            b: _integers(self.alpha, step, b) * step - self.alpha for b, step in steps.items()
        }
        return {bits: float(np.mean((self.K @ q) ** 2)) for bits, q in errors.items()}


def _series_rows(model: Forecaster, y: Any, X: Any) -> tuple[Floats, Floats]:
    panel = model.read(y, X)
    if len(panel.names) > 1 or len(model.specs_) > 1:
        raise ValueError("bit widths are found for a model of one series, not of a table of them")
    (values,), difference = panel.grids, model.difference_
    if len(values):
        difference = difference[0] if isinstance(difference, list) else difference
        inputs = gaps.filled(values, panel.calendar.season)
        lags, n_steps = int(np.ravel(model.lags_)[0]), model.specs_.n_outputs
        windows = Windows(values, inputs, n_steps, difference)
        if len(origins := np.flatnonzero(windows.learnable_lags() >= lags)):
            return windows.at(origins, lags)[:2]
    raise ValueError("too few rows: the series has no whole window of lags and targets")
