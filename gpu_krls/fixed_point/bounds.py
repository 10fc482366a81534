"""The three bounds of Sakr et al. (ICASSP 2017), and the simulation that tests them."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.interface import Floats
from gpu_krls.fixed_point.arithmetic import FEWEST_BITS, integer_scores, quantised
from gpu_krls.models.docstrings import documented


@documented
def training_bound(input_bits: int, step: float) -> int:
    """Find the fewest update bits at which the smallest update is not rounded away.

    Parameters
    ----------
    input_bits : int
        The width B_X of the inputs.
    step : float
        The learning rate γ.

    Returns
    -------
    int
        The width B_W, which is B_X − log₂ γ rounded up.

    References
    ----------
    {sakr}

    Examples
    --------
    >>> from gpu_krls.fixed_point import training_bound
    >>> training_bound(4, step=1 / 32)
    9
    """
    return math.ceil(input_bits - math.log2(step))


@documented
@dataclass(frozen=True)
class LinearModel:
    """A floating-point linear classifier and some rows, with bounds on what rounding does to it.

    Parameters
    ----------
    weights : ndarray of shape (inputs + 1,)
        The weights w, and then the bias b.
    X : ndarray of shape (rows, inputs)
        The rows to decide, with values from −1 to 3/4, as `SVMSGD.scaled` gives them.

    Attributes
    ----------
    {properties}

    References
    ----------
    {sakr}

    Examples
    --------
    >>> import numpy as np
    >>> from gpu_krls.fixed_point import LinearModel
    >>> model = LinearModel(np.array([0.5, -0.25, 0.1]), np.array([[0.6, 0.2], [-0.7, 0.3]]))
    >>> model.decisions(input_bits=4, weight_bits=6).tolist()
    [True, False]
    >>> model.mismatch(4, 6), round(model.probabilistic_bound(4, 6), 4)
    (0.0, 0.0023)
    """

    weights: Floats
    X: Floats

    @property
    def scores(self) -> Floats:
        """ndarray of shape (rows,): The score wᵀx + b of each row, in floating point."""
        return self.X @ self.weights[:-1] + self.weights[-1]

    def shrinkage(self, weight_bits: int) -> float:
        """Find the power of two that keeps the weights from saturating.

        Parameters
        ----------
        weight_bits : int
            The width B_F of the weights.

        Returns
        -------
        float
            The factor for the weights, which is at most 1. It changes no decision.
        """
        excess = max(self.weights.max() / (1 - 2.0**-weight_bits), -self.weights.min(), 1)
        return 2.0 ** -math.ceil(math.log2(excess))

    @documented
    def decisions(self, input_bits: int, weight_bits: int) -> NDArray[np.bool_]:
        """Decide each row in bit-true arithmetic.

        Parameters
        ----------
        {svm_bits}

        Returns
        -------
        ndarray of bool of shape (rows,)
            True where the score is 0 or more, which means the second class.
        """
        weights = self.weights * self.shrinkage(weight_bits)
        return integer_scores(self.X, weights, input_bits, weight_bits) >= 0

    @documented
    def mismatch(self, input_bits: int, weight_bits: int) -> float:
        """Measure how often bit-true arithmetic decides otherwise than floating point.

        Parameters
        ----------
        {svm_bits}

        Returns
        -------
        float
            The share of the rows whose decision changes.
        """
        return float(np.mean(self.decisions(input_bits, weight_bits) != (self.scores >= 0)))

    def geometric_bound(self, weight_bits: int) -> int:
        """Find the fewest input bits at which no row outside the margin can change class.

        The bound is B_X > log₂(√N ‖w‖ / (1 − (1 + √N ‖x‖) 2^−B_F)), for N inputs and the longest
        row x. The slides of Sakr et al. drop the product of the two roundings. To cover it, ‖w‖ is
        taken after rounding if that is larger.

        Parameters
        ----------
        weight_bits : int
            The width B_F of the weights.

        Returns
        -------
        int
            The width B_X, which is at least 2.

        Raises
        ------
        ValueError
            If rounding the weights alone can cross the margin.
        """
        margin, root = self.shrinkage(weight_bits), math.sqrt(self.X.shape[1])
        w = self.weights[:-1] * margin
        spread = 1 + root * np.linalg.norm(self.X, axis=1).max()
        if (room := margin - spread * 2.0**-weight_bits) <= 0:
            raise ValueError(
                f"the geometric bound has no solution at {weight_bits} weight bits, where rounding "
                "the weights alone can cross the margin. It needs "
                f"{math.floor(math.log2(spread / margin)) + 1} or more."
            )
        length = max(math.hypot(*w), math.hypot(*quantised(w, weight_bits)), 1e-300)
        return max(FEWEST_BITS, math.floor(math.log2(root * length / room)) + 1)

    @documented
    def probabilistic_bound(self, input_bits: int, weight_bits: int) -> float:
        """Bound the chance of a changed decision, if rounding errors are uniform and independent.

        The bound is (Δ_x² E[‖w‖² / s²] + Δ_f² E[(‖x‖² + 1) / s²]) / 24, where s is the score, and
        Δ_x and Δ_f are the steps of the inputs and of the weights.

        Parameters
        ----------
        {svm_bits}

        Returns
        -------
        float
            The bound, which may exceed 1.
        """
        input_step = 2.0 ** (1 - input_bits)
        weight_step = 2.0 ** (1 - weight_bits) / self.shrinkage(weight_bits)
        noise = input_step**2 * np.sum(self.weights[:-1] ** 2) + weight_step**2 * (
            np.sum(self.X**2, axis=1) + 1
        )
        with np.errstate(divide="ignore"):
            return float(np.mean(noise / self.scores**2) / 24)
