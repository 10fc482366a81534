"""SVMSGD: a linear SVM trained by SGD, in floating or fixed point, as a scikit-learn classifier."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.preprocessing import MinMaxScaler
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from gpu_krls.engines.interface import Floats
from gpu_krls.fixed_point.arithmetic import Bits, check_bits, integer_scores, quantised
from gpu_krls.fixed_point.loops import train_floats
from gpu_krls.fixed_point.sweep import (
    DEFAULT_EPOCHS,
    DEFAULT_REGULARIZATION,
    DEFAULT_STEP,
    Design,
    sample_order,
    train_designs,
)
from gpu_krls.models.docstrings import documented
from gpu_krls.models.locking import locked

INPUT_RANGE = (-1, 0.75)
"""The widest range that never saturates, even at 2 bits. The bounds assume that nothing does."""


def two_classes(y: ArrayLike) -> tuple[NDArray, NDArray[np.int32]]:
    """The classes in order, and −1 or 1 for each row."""
    classes, positions = np.unique(y, return_inverse=True)
    if len(classes) != 2:
        found = "1 class" if len(classes) == 1 else f"{len(classes):,} classes"
        raise ValueError(f"Only binary classification is supported, and the target has {found}")
    return classes, (2 * positions - 1).astype(np.int32)


@documented
class SVMSGD(ClassifierMixin, BaseEstimator):
    """A linear SVM trained by stochastic gradient descent, in floating or fixed point.

    It is a scikit-learn classifier for two classes, whose `score` is the accuracy. Each sample does
    w ← (1 − γλ) w + γ y x, with the last term only where y (wᵀx + b) ≤ 1. The bias b is one more
    weight, whose input is 1, so it decays too. With all three widths set, training is in integers,
    as hardware would do it. Otherwise it is on the CPU, whatever `device` says.

    Parameters
    ----------
    {svm_step}
    input_bits : int, optional
        The width B_X of the inputs, from 2 to 48. By default they stay in floating point.
    weight_bits : int, optional
        The width B_F of the weights that classify, likewise.
    update_bits : int, optional
        The width B_W of the accumulators that training updates, likewise.
    {epochs}
    random_state : int, default=0
        The seed of those orders.
    {device}

    Attributes
    ----------
    coef_ : ndarray of shape (1, features)
        The weights that classify. They apply to the inputs that `scaled` gives.
    intercept_ : ndarray of shape (1,)
        The bias.
    classes_ : ndarray of shape (2,)
        The two classes, in sorted order.
    scaler_ : MinMaxScaler
        The scaling that `scaled` applies.
    n_features_in_ : int
        The number of features.

    References
    ----------
    {sakr}

    Examples
    --------
    >>> from gpu_krls.fixed_point import SVMSGD
    >>> X, y = [[0, 1], [1, 0], [8, 9], [9, 8]], ["low", "low", "high", "high"]
    >>> model = SVMSGD(input_bits=4, weight_bits=6, update_bits=9).fit(X, y)
    >>> model.predict([[1, 1], [9, 9]]).tolist()
    ['low', 'high']
    """

    def __init__(
        self,
        step: float = DEFAULT_STEP,
        regularization: float = DEFAULT_REGULARIZATION,
        input_bits: int | None = None,
        weight_bits: int | None = None,
        update_bits: int | None = None,
        epochs: int = DEFAULT_EPOCHS,
        random_state: int = 0,
        device: str = "auto",
    ) -> None:
        self.step = step
        self.regularization = regularization
        self.input_bits = input_bits
        self.weight_bits = weight_bits
        self.update_bits = update_bits
        self.epochs = epochs
        self.random_state = random_state
        self.device = device

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    @documented
    @locked
    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Scale the rows, and train on them from weights of zero.

        Parameters
        ----------
        {svm_rows}
        {svm_classes}

        Returns
        -------
        {self}
        """
        inputs, targets = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(targets)
        classes, labels = two_classes(targets)
        scaler = MinMaxScaler(INPUT_RANGE, clip=True).fit(inputs)
        weights = quantised(
            self.weights_after(scaler.transform(inputs), labels)[0], self.weight_bits
        )
        self.classes_, self.scaler_ = classes, scaler
        self.coef_, self.intercept_ = weights[None, :-1], weights[-1:]
        return self

    def weights_after(self, X: Floats, labels: NDArray, steps: list[int] | None = None) -> Floats:
        """Train afresh on rows that are already scaled, without changing the estimator.

        Parameters
        ----------
        X : ndarray of shape (rows, features)
            The rows, with values from −1 to 1.
        labels : ndarray of shape (rows,)
            The class of each row, as −1 or 1.
        steps : list of int, optional
            The rising numbers of samples after which to take a snapshot. By default there is one,
            at the end.

        Returns
        -------
        ndarray of shape (snapshots, features + 1)
            The values of the accumulators, with the bias last.
        """
        if not (0 < self.step <= 1 and 0 <= self.step * self.regularization <= 1):
            raise ValueError(
                "step must be above 0 and at most 1, and regularization from 0 to 1 / step"
            )
        widths = {
            name: getattr(self, name) for name in ("input_bits", "weight_bits", "update_bits")
        }
        bits = Bits(
            *(0 if value is None else check_bits(name, value) for name, value in widths.items())
        )
        if all(bits):
            design = Design(bits, self.step, self.regularization, self.random_state)
            integers = train_designs(X, labels, [design], self.epochs, steps, self.device)
            return integers[:, 0] / 2.0 ** (bits.update - 1)

        order = sample_order(len(X), self.epochs, self.random_state)
        rows = np.ascontiguousarray(np.c_[quantised(X, self.input_bits), np.ones(len(X))])
        weights, snapshots = np.zeros(rows.shape[1]), []
        for part in np.split(order, steps or [len(order)])[:-1]:
            train_floats(
                rows, labels, part, weights, float(self.step), float(self.regularization), *bits[1:]
            )
            snapshots.append(weights.copy())
        return np.array(snapshots)

    @documented
    @locked
    def scaled(self, X: ArrayLike) -> Floats:
        """Scale rows as the model sees them.

        Parameters
        ----------
        {svm_rows}

        Returns
        -------
        ndarray of shape (rows, features)
            The training rows' range becomes [−1, 3/4], and other rows are clipped to that.
        """
        check_is_fitted(self, "coef_")
        return self.scaler_.transform(validate_data(self, X, dtype=np.float64, reset=False))

    @documented
    @locked
    def decision_function(self, X: ArrayLike) -> Floats:
        """Compute the score wᵀx + b of each row, with the inputs and the weights rounded.

        Parameters
        ----------
        {svm_rows}

        Returns
        -------
        ndarray of shape (rows,)
            The scores. One of 0 or more means the second class.
        """
        inputs, weights = self.scaled(X), np.r_[self.coef_[0], self.intercept_]
        if self.input_bits is None or self.weight_bits is None:
            return quantised(inputs, self.input_bits) @ weights[:-1] + weights[-1]
        unit = 2.0 ** (self.input_bits + self.weight_bits - 2)
        return integer_scores(inputs, weights, self.input_bits, self.weight_bits) / unit

    @documented
    @locked
    def predict(self, X: ArrayLike) -> NDArray:
        """Predict the class of each row.

        Parameters
        ----------
        {svm_rows}

        Returns
        -------
        ndarray of shape (rows,)
            The classes. A score of exactly 0 gives the second, as in hardware that reads the sign
            bit.
        """
        is_second = self.decision_function(X) >= 0
        return self.classes_[is_second.astype(int)]
