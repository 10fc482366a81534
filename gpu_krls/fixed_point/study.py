"""From a two-class table to recommended bit widths, confirmed by bit-true simulation."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.stats import fisher_exact
from sklearn.base import clone
from sklearn.model_selection import train_test_split

from gpu_krls.engines.interface import Floats
from gpu_krls.fixed_point.arithmetic import FEWEST_BITS, Bits, integer_scores
from gpu_krls.fixed_point.bounds import LinearModel, training_bound
from gpu_krls.fixed_point.cost import Cost, svm_cost
from gpu_krls.fixed_point.svm import SVMSGD, two_classes
from gpu_krls.fixed_point.sweep import DEFAULT_REGULARIZATION, DEFAULT_STEP, Design, train_designs
from gpu_krls.models.docstrings import documented

_MOST_BITS_SEARCHED = 24
_SEEDS = 20
_CURVE_POINTS = 20
_LEAST_ROWS_PER_CLASS = 4


@dataclass(frozen=True)
class SvmStudy:
    """The bit widths that `study_svm` recommends, and the evidence for them.

    Errors and mismatches are shares of the held-out rows. A mismatch is a decision that differs
    from the one in floating point.

    Attributes
    ----------
    bits : Bits
        The recommended widths.
    mismatch_bound : float
        The probabilistic bound on the mismatch at those widths, found on the training rows.
    mismatch : float
        The mismatch in a bit-true simulation.
    geometric_input_bits : int or None
        The input bits that the geometric bound asks for, or None if it has no solution.
    float_error, fixed_error : float
        The error of the floating-point model, and of that model once rounded to `bits`.
    by_input_bits : list of dict
        A row for each input width from 2 on, at the recommended weight bits. Each has `input_bits`,
        `error`, `mismatch` and `mismatch_bound`.
    steps : list of int
        The numbers of training samples at which the learning curves are measured.
    learning_curves : dict of list of float
        The error after each of `steps`, averaged over 20 seeds. The keys are "float" and a few
        update widths, as text.
    costs : dict of dict of Cost
        What `svm_cost` gives for the "recommended", "8-bit", "16-bit" and "32-bit" designs.
    remarks : list of str
        Any reasons for doubt, as sentences.

    Examples
    --------
    >>> from sklearn.datasets import make_blobs
    >>> from gpu_krls.fixed_point import study_svm
    >>> study = study_svm(*make_blobs(200, centers=[[-3, 0], [3, 0]], random_state=0))
    >>> list(study.costs)
    ['recommended', '8-bit', '16-bit', '32-bit']
    """

    bits: Bits
    mismatch_bound: float
    mismatch: float
    geometric_input_bits: int | None
    float_error: float
    fixed_error: float
    by_input_bits: list[dict[str, Any]]
    steps: list[int]
    learning_curves: dict[str, list[float]]
    costs: dict[str, dict[str, Cost]]
    remarks: list[str]


def cheapest_bits(fitted: LinearModel, held_out: LinearModel, mismatch: float, step: float) -> Bits:
    """The fewest adders at which the bound, and then the simulation, meet the mismatch."""
    widths = range(FEWEST_BITS, _MOST_BITS_SEARCHED + 1)
    choices = (
        Bits(x, f, max(f, training_bound(x, step))) for x, f in itertools.product(widths, widths)
    )

    def price(bits: Bits) -> tuple[int, int]:
        costs = svm_cost(fitted.X.shape[1], bits)
        return costs["classify"].adders, costs["train"].adders

    for bits in sorted(choices, key=price):
        if (
            fitted.probabilistic_bound(*bits[:2]) <= mismatch
            and held_out.mismatch(*bits[:2]) <= mismatch
        ):
            return bits
    raise ValueError(
        f"the probabilistic bound has no solution: up to {_MOST_BITS_SEARCHED} bits, it never "
        f"falls to a mismatch of {mismatch:g}. Some rows lie on the decision boundary, or nearly."
    )


def learning_curves(
    model: SVMSGD,
    train: tuple[Floats, NDArray],
    test: tuple[Floats, NDArray],
    designs: list[Bits],
    steps: list[int],
) -> dict[str, list[float]]:
    """The test error after each count of steps, averaged over seeds. Rows are already scaled."""
    seeds, (X, labels) = range(model.random_state, model.random_state + _SEEDS), test

    def errors(scores: NDArray) -> list[float]:
        """`scores` is (rows, snapshots × seeds)."""
        wrong = (scores >= 0) != (labels[:, None] > 0)
        return wrong.reshape(len(X), len(steps), -1).mean(axis=(0, 2)).tolist()

    runs = [
        clone(model).set_params(random_state=seed).weights_after(*train, steps) for seed in seeds
    ]
    floats = np.stack(runs, axis=1).reshape(-1, X.shape[1] + 1).T
    curves = {"float": errors(X @ floats[:-1] + floats[-1])}
    batch = [
        Design(bits, model.step, model.regularization, seed) for bits in designs for seed in seeds
    ]
    integers = train_designs(*train, batch, model.epochs, steps, model.device)
    for bits, part in zip(designs, np.split(integers, len(designs), axis=1), strict=True):
        weights = part.reshape(-1, X.shape[1] + 1).T / 2.0 ** (bits.update - 1)
        curves[str(bits.update)] = errors(integer_scores(X, weights, bits.input, bits.weight))
    return curves


def _by_input_bits(model: LinearModel, labels: NDArray, bits: Bits) -> list[dict[str, Any]]:
    return [
        {
            "input_bits": input_bits,
            "error": float(np.mean(model.decisions(input_bits, bits.weight) != (labels > 0))),
            "mismatch": model.mismatch(input_bits, bits.weight),
            "mismatch_bound": model.probabilistic_bound(input_bits, bits.weight),
        }
        for input_bits in range(FEWEST_BITS, max(12, bits.input + 2) + 1)
    ]


def _require_learning(decisions: NDArray, truth: NDArray) -> None:
    """Any few bits would copy a classifier that is no better than a constant."""
    error, constant = np.mean(decisions != truth), min(truth.mean(), 1 - truth.mean())
    # A test of independence, since with a rare class a useful model can have the larger error.
    counts = [
        [np.sum((decisions == d) & (truth == t)) for t in (True, False)] for d in (True, False)
    ]
    if error >= constant * 0.9 and not fisher_exact(counts, "greater").pvalue < 0.05:
        raise ValueError(
            f"the floating-point SVM learned nothing, so no bit widths are recommended: its test "
            f"error is {error:.2%}, and always naming the commoner class gives {constant:.2%}. "
            "Try a smaller regularization or step, other features, or classes of more equal size."
        )


@documented
def study_svm(
    X: ArrayLike,
    y: ArrayLike,
    mismatch: float = 0.01,
    step: float = DEFAULT_STEP,
    regularization: float = DEFAULT_REGULARIZATION,
    seed: int = 0,
    device: str = "auto",
) -> SvmStudy:
    """Recommend bit widths for a linear SVM on a table with two classes.

    Half of the rows train a floating-point model. The result has the widths with the fewest adders
    at which the probabilistic bound meets the mismatch on that half, and a bit-true simulation
    meets it on the other.

    Parameters
    ----------
    {svm_rows}
    {svm_classes}
    mismatch : float, default=0.01
        The largest share of decisions that may differ from those in floating point.
    {svm_step}
    seed : int, default=0
        The seed of the split, and of the order in which rows are learned.
    {device}

    Returns
    -------
    SvmStudy
        The widths, as `bits`, with their errors, learning curves and costs.

    Raises
    ------
    ValueError
        If a class has fewer than four rows, the floating-point model learns nothing, or no widths
        of up to 24 bits meet the mismatch.

    References
    ----------
    {sakr}

    Examples
    --------
    >>> from sklearn.datasets import make_blobs
    >>> from gpu_krls.fixed_point import study_svm
    >>> X, y = make_blobs(200, centers=[[-3, 0], [3, 0]], random_state=0)
    >>> study_svm(X, y, mismatch=0.01).mismatch <= 0.01
    True
    """
    labels = two_classes(y)[1]
    if not 0 < mismatch < 1:
        raise ValueError(f"mismatch must be above 0 and below 1, not {mismatch!r}")
    if min(np.sum(labels > 0), np.sum(labels < 0)) < _LEAST_ROWS_PER_CLASS:
        raise ValueError(f"too few rows: each class needs {_LEAST_ROWS_PER_CLASS}")
    train_X, test_X, train_y, test_y = train_test_split(
        X, labels, test_size=0.5, stratify=labels, random_state=seed
    )
    model = SVMSGD(step, regularization, random_state=seed, device=device).fit(train_X, train_y)
    weights = np.r_[model.coef_[0], model.intercept_]
    fitted, held_out = (LinearModel(weights, model.scaled(rows)) for rows in (train_X, test_X))
    _require_learning(held_out.scores >= 0, test_y > 0)
    bits, remarks = cheapest_bits(fitted, held_out, mismatch, step), []

    try:
        geometric = LinearModel(weights, model.scaled(X)).geometric_bound(bits.weight)
    except ValueError as error:
        geometric = None
        remarks.append(f"T{str(error)[1:]}")
    if (shrinkage := fitted.shrinkage(bits.weight)) < 1:
        remarks.append(f"The weights are divided by {1 / shrinkage:g} to fit in [−1, 1).")
    table = _by_input_bits(held_out, test_y, bits)
    if above := [
        str(row["input_bits"]) for row in table if not row["mismatch"] <= row["mismatch_bound"]
    ]:
        remarks.append(
            f"At {', '.join(above)} input bits the mismatch is above its bound, which assumes "
            "uniform noise."
        )

    steps = np.unique(
        np.geomspace(1, model.epochs * len(train_y), _CURVE_POINTS).round().astype(int)
    ).tolist()
    # At the second of these, even the largest update rounds to nothing.
    widths = sorted(
        {
            bits.update,
            max(FEWEST_BITS, training_bound(0, step) - 1),
            max(FEWEST_BITS, training_bound(2, step)),
        },
        reverse=True,
    )
    curves = learning_curves(
        model,
        (fitted.X, train_y),
        (held_out.X, test_y),
        [bits._replace(update=w) for w in widths],
        steps,
    )
    if (excess := curves[str(bits.update)][-1] - curves["float"][-1]) > 0.01:
        remarks.append(
            f"Training in fixed point is {100 * excess:.1f} points worse than in floating point."
        )
    designs = {"recommended": bits} | {f"{b}-bit": Bits(b, b, b) for b in (8, 16, 32)}
    return SvmStudy(
        bits=bits,
        mismatch_bound=fitted.probabilistic_bound(*bits[:2]),
        mismatch=held_out.mismatch(*bits[:2]),
        geometric_input_bits=geometric,
        float_error=float(np.mean((held_out.scores >= 0) != (test_y > 0))),
        fixed_error=table[bits.input - FEWEST_BITS]["error"],
        by_input_bits=table,
        steps=steps,
        learning_curves=curves,
        costs={name: svm_cost(held_out.X.shape[1], design) for name, design in designs.items()},
        remarks=remarks,
    )
