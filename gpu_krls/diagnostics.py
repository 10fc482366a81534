"""How near a trained model is to the limits of its arithmetic."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.interface import ModelState
from gpu_krls.models.docstrings import documented

FLOAT32_ROUNDING, FLOAT64_ROUNDING = 2.0**-24, 2.0**-53


@documented
@dataclass(frozen=True)
class Diagnostics:
    """How near one model is to the limits of its arithmetic. `diagnose` returns it.

    Condition numbers are in the 2-norm. One is NaN if the model has no such matrix.

    Attributes
    ----------
    dictionary_size : int
        The number of entries in the dictionary.
    kernel_condition : float
        The condition number of the kernel matrix K with its ridge, and so of its inverse.
    covariance_condition : float
        The condition number of the matrix P, which only the method "ald" has.
    largest_norm : float
        The largest ‖a‖², with a = K⁻¹k, over the samples that updated P. With sample weights it is
        weighted. Above 1e5, a P in float32 becomes float64.
    state_bytes : int
        The bytes of the dictionary, θ, R and P, with the last two counted as triangles.
    {properties}

    References
    ----------
    {lee}

    Examples
    --------
    >>> from gpu_krls import KRLS, datasets, diagnose
    >>> found = diagnose(KRLS(threshold=0.01).fit(*datasets.nonlinear_regression(200)))
    >>> found.float32_is_safe(kernel_error=1e-3)
    True
    """

    dictionary_size: int
    kernel_condition: float
    covariance_condition: float
    largest_norm: float
    state_bytes: int

    @property
    def least_kernel_error(self) -> float:
        """float: The relative error in the kernel vector k above which float32 for P is harmless.

        This is property MP1 of Lee, Nikolopoulos and Vandierendonck, with their η₁ taken as 1: 2⁻²⁴
        cond(P) ≤ cond(K⁻¹) ‖δk‖ / ‖k‖.
        """
        return FLOAT32_ROUNDING * self.covariance_condition / self.kernel_condition

    def float32_is_safe(self, kernel_error: float = FLOAT64_ROUNDING) -> bool:
        """Say whether float32 for P adds nothing to the error that k already brings.

        Parameters
        ----------
        kernel_error : float, default=2**-53
            The relative error ‖δk‖ / ‖k‖. The default assumes exact inputs, so that k is off only
            by float64's rounding. That is the strictest reading. Inputs that are measured to a few
            digits put far more error into k.

        Returns
        -------
        bool
            Whether property MP1 holds, which is when `least_kernel_error` is at most this.
        """
        return bool(self.least_kernel_error <= kernel_error)


def _condition(matrix: NDArray) -> float:
    usable = matrix.size and np.isfinite(matrix).all()
    return float(np.linalg.cond(matrix.astype(float))) if usable else np.nan


@documented
def diagnose(model: Any, which: Any = None) -> Diagnostics:
    """Measure how near a trained model is to the limits of its arithmetic.

    Parameters
    ----------
    model : KRLS, KRLSBatch or Forecaster
        A model that has learned some data.
    which : int or str, optional
        The number of a model in a `KRLSBatch`, or the name of a series in a `Forecaster`. By
        default it is the first.

    Returns
    -------
    Diagnostics
        The condition numbers, the size, and the test for float32.

    References
    ----------
    {lee}

    Examples
    --------
    >>> from gpu_krls import KRLSBatch, datasets, diagnose
    >>> batch = KRLSBatch(width=4, max_dictionary=[10, 20])
    >>> predictions = batch.update(*datasets.nonlinear_regression(100))
    >>> diagnose(batch, 1).dictionary_size
    20
    """
    state: ModelState = model.state() if which is None else model.state(which)
    n_bytes = state.dictionary.nbytes + state.theta.nbytes + state.counts.nbytes
    n_bytes += sum((M.size + len(M)) // 2 * M.itemsize for M in (state.factor, state.covariance))
    has_P = state.total_weight > 0  # Only "ald" counts weight. A tracker keeps K − Σ in its place.
    return Diagnostics(
        dictionary_size=len(state.theta),
        kernel_condition=_condition(state.factor) ** 2,
        covariance_condition=_condition(state.covariance) if has_P else np.nan,
        largest_norm=state.largest_norm,
        state_bytes=n_bytes,
    )
