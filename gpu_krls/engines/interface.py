"""The values that pass between an engine and its callers."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpu_krls.engines.kinds import KERNELS, METHODS, KernelKind

Floats: TypeAlias = NDArray[np.float64]
Integers: TypeAlias = NDArray[np.int64]
Array: TypeAlias = Any
"""A NumPy array, or a CuPy array on the engine's device."""
Precision: TypeAlias = Literal["mixed", "double", "single"]
Solver: TypeAlias = Literal["auto", "direct", "recursive"]

STATUSES = ("ok", "promoted", "failed")
TRACKER_ERRORS = 700
"""About as many of its latest errors scale a tracker's variance."""
FIRST_WIDTH = 3
"""Where the inputs start, in a row of `Engine.evidence`."""
LIGHTEST_WEIGHT = 1e-9
"""Over the heaviest. A lighter row counts for nothing, and would cost P all its digits."""
QUESTION = -1.0
"""The weight of a row that is predicted in its turn, and does not count as a sample."""


@functools.cache
def _traits_by_id(name: str) -> NDArray[np.bool_]:
    kinds: dict[str, Any] = KERNELS if name in KernelKind._fields else METHODS
    traits = np.zeros(max(kind.id for kind in kinds.values()) + 1, bool)
    traits[[kind.id for kind in kinds.values() if getattr(kind, name)]] = True
    return traits


def squashed(X: Floats, squash: Floats) -> Floats:
    return np.divide(np.arcsinh(X * squash), squash, X.copy(), where=squash > 0)


@dataclass(frozen=True)
class ModelSpecs:
    """Validated settings, one row per model.

    A model reads the first `n_inputs` columns of X, and sees (x − center) · inverse_width and
    y − offset. Where `squash` is some s above 0, asinh(s · (x − center)) / s stands for x − center.
    """

    inverse_width: Floats  # (models, inputs): 1 / β, times any standardisation
    inverse_spread: Floats  # (models, inputs): the standardisation alone, for `radius`
    center: Floats  # (models, inputs)
    squash: Floats  # (models, inputs)
    offset: Floats  # (models, outputs)
    method: Integers  # an id of kinds.METHODS
    # kinds.METHODS says which methods take these.
    threshold: Floats  # ν. Below 0 it admits every row
    ridge: Floats  # ε, or a tracker's noise
    penalty: Floats  # λ
    forgetting: Floats
    transition: Floats
    drift: Floats
    step: Floats
    coherence: Floats
    radius: Floats
    kernel: Integers  # an id of kinds.KERNELS
    linear: Floats  # the weight of the linear kernel that is added to it
    degree: Integers
    n_inputs: Integers
    max_dictionary: Integers

    def __len__(self) -> int:
        return len(self.threshold)

    @property
    def n_columns(self) -> int:
        return self.inverse_width.shape[1]

    @property
    def n_outputs(self) -> int:
        return self.offset.shape[1]

    @property
    def has_deviations(self) -> bool:
        """Whether every model can give standard deviations."""
        is_penalised = self.trait("takes_blocks") & (self.penalty > 0)
        return bool((self.trait("has_variance") | is_penalised).all())

    def trait(self, name: str) -> NDArray[np.bool_]:
        """Per model, this field of its KernelKind or MethodKind."""
        return _traits_by_id(name)[self.kernel if name in KernelKind._fields else self.method]

    def centred(self, model: int, X: Floats) -> Floats:
        """These rows as the model's dictionary would hold them."""
        own = slice(self.n_inputs[model])
        return squashed(X[:, own] - self.center[model, own], self.squash[model, own])

    def take(self, models: ArrayLike) -> Self:
        chosen = np.asarray(models)
        return type(self)(**{f.name: getattr(self, f.name)[chosen] for f in fields(self)})

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Those with fewer inputs or outputs are padded with columns that no model reads."""

        def joined(each: list[NDArray]) -> NDArray:
            if each[0].ndim == 2 and len(widths := {one.shape[1] for one in each}) > 1:
                ones = np.ones((max(map(len, each)), most := max(widths)))
                each = [np.hstack([one, ones[: len(one), : most - one.shape[1]]]) for one in each]
            return np.concatenate(each)

        return cls(**{f.name: joined([getattr(one, f.name) for one in parts]) for f in fields(cls)})


class Samples(NamedTuple):
    """Data on an engine's device, made by `Engine.load`. All models share it."""

    X: Array  # (rows, inputs)
    Y: Array  # (rows, outputs); no rows if there are no targets
    index: Array  # row numbers; none if positions are row numbers
    weights: Array  # by position; none if all are 1. Without blocks only QUESTION counts
    places: Array  # by position, the rows of the results; none if positions are those rows


@dataclass(frozen=True)
class Rows:
    """Which samples each model takes. Each field is one value, or one per model.

    For each position p from `start` up to `stop`, a model reads sample `first_row` + index[p] and
    writes result row `destination` + places[p]. Masks, folds and series of uneven length are all
    said this way, so no data is copied per model. The arrays must not change once an engine has
    seen them.
    """

    start: ArrayLike
    stop: ArrayLike
    first_row: ArrayLike = 0
    destination: ArrayLike = 0
    models: Integers | None = None  # if given, the others are idle and the fields are for these

    spans: Integers = field(init=False)  # the first four as columns: one row, or one per model
    longest: int = field(init=False)  # the most rows that a model takes

    def __post_init__(self) -> None:
        columns = self.start, self.stop, self.first_row, self.destination
        spans = np.empty((np.broadcast(*columns).size, 4), np.int64)
        spans[:, 0], spans[:, 1], spans[:, 2], spans[:, 3] = columns
        longest = np.maximum.reduce(spans[:, 1] - spans[:, 0], initial=0)
        vars(self).update(spans=spans, longest=int(longest))

    @property
    def counts(self) -> Integers:
        """How many rows all take, or each takes."""
        return np.maximum(np.subtract(self.stop, self.start), 0)


@functools.lru_cache(8)
def all_rows(n_models: int, n_rows: int, has_own_data: bool = False) -> Rows:
    """The same object for calls of the same shape, so that what is worked out from it is kept."""
    first_rows = np.arange(n_models) * n_rows
    return Rows(0, n_rows, first_rows if has_own_data else 0, first_rows)


class Stages(NamedTuple):
    """Each model learns some more rows at each stage, and is then scored on others."""

    learned: Integers  # (stages, models, 4): each stage's `Rows.spans`
    tested: Integers

    @classmethod
    def of(cls, start: Integers, stop: Integers, test_start: Integers, test_stop: Integers) -> Self:
        spans = np.zeros((2, *start.shape, 4), np.int64)
        spans[..., 0], spans[..., 1] = (start, test_start), (stop, test_stop)
        return cls(*spans)

    @property
    def all_training(self) -> Rows:
        return Rows(self.learned[0, :, 0], self.learned[-1, :, 1])


@dataclass(frozen=True)
class ModelState:
    """All that one model has learned, on the host. It is the same from every engine.

    The letters are those of the page on the algorithm, and m is the size of the dictionary.

    Attributes
    ----------
    dictionary : ndarray of shape (m, inputs)
        D, the inputs that it keeps, less the centre of the data, and after any squashing.
    factor : ndarray of shape (m, m) or (0, 0)
        R, which is lower triangular, with RᵀR = (K + εI)⁻¹. For "quantized" each entry's ε is the
        penalty over its count. It is empty for "knlms".
    covariance : ndarray of shape (m, m) or (0, 0)
        P for "ald", K − Σ for "tracker" and "extended", and empty for the other methods.
    theta : ndarray of shape (m, outputs)
        θ, with α = RᵀRθ. For "knlms" it is α itself.
    counts : ndarray of shape (m,) or (0,)
        How many samples each entry stands for. Only "quantized" has them.
    energy : ndarray of shape (outputs,)
        The sum of the squared errors, each divided by its variance.
    samples_seen : int
        How many samples it has learned.
    total_weight : float
        The sum of their weights. This and the next three are 0 except for "ald".
    total_residual : float
        The weighted sum of γ, over the samples that did not join the dictionary.
    largest_diagonal : float
        The largest that P has had, which is 1 / the weight of the lightest entry.
    largest_norm : float
        The largest weight · ‖a‖² · `largest_diagonal`, over the samples that updated P.
    promoted : bool
        Whether P has had to become float64.
    failed : bool
        Whether the model has broken down numerically.
    weights : ndarray of shape (m, outputs)
        α, the weights of the entries.
    """

    dictionary: NDArray[np.floating]
    factor: NDArray[np.floating]
    covariance: NDArray[np.floating]
    theta: NDArray[np.floating]
    counts: NDArray[np.floating]
    energy: NDArray[np.floating]
    samples_seen: int
    total_weight: float
    total_residual: float
    largest_diagonal: float
    largest_norm: float
    promoted: bool
    failed: bool

    @property
    def weights(self) -> Floats:
        """ndarray of shape (m, outputs): α, the weights of the entries."""
        R, theta = self.factor, self.theta.astype(float)
        return R.T @ (R @ theta) if R.size else theta


TOTALS = ("samples_seen", "total_weight", "total_residual", "largest_diagonal", "largest_norm")
"""The numbers of a ModelState that a record of the table holds under the same names."""
