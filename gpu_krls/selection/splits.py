"""The default splits: of a series into a past and a future, and of a table for a search."""

import numbers
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from sklearn.model_selection import BaseCrossValidator
from sklearn.utils import check_random_state

from gpu_krls.engines.interface import Integers
from gpu_krls.models.docstrings import documented
from gpu_krls.training.setting_table import check_count

_FOLDS, _MOST_ROWS, _ENOUGH_TEST_ROWS = 5, 4000, 600
_FEWEST_KINDS = 30


def _rows(name: str, setting: float, n: int) -> int:
    if not isinstance(setting, numbers.Integral) and isinstance(setting, float) and 0 < setting < 1:
        return max(1, int(setting * n))
    return check_count(f"{name}, if not a share between 0 and 1,", setting)


@documented
class MonteCarloSplit(BaseCrossValidator):
    """Cuts rows that are in order of time at random places, as a scikit-learn splitter.

    Each split trains on all the rows before its cut, and tests on those that follow it.

    Parameters
    ----------
    n_splits : int, default=20
        The number of cuts, which are all different.
    min_train : int or float, default=0.5
        The fewest rows before a cut, as a number or as a share of all rows.
    test_size : int or float, default=0.1
        The rows to test on after each cut, as a number or as a share of all rows.
    random_state : int, RandomState or None, default=0
        The seed. With None, each use draws other cuts.

    References
    ----------
    This is the Monte Carlo cross-validation that tunes the series of this paper:

    {lee}

    Examples
    --------
    >>> from gpu_krls import MonteCarloSplit
    >>> for train, test in MonteCarloSplit(2, min_train=4, test_size=2).split(range(10)):
    ...     print(train, test)
    [0 1 2 3] [4 5]
    [0 1 2 3 4 5] [6 7]
    """

    def __init__(
        self,
        n_splits: int = 20,
        min_train: float = 0.5,
        test_size: float = 0.1,
        random_state: Any = 0,
    ) -> None:
        self.n_splits = check_count("n_splits", n_splits)
        self.min_train = min_train
        self.test_size = test_size
        self.random_state = random_state

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the number of splits.

        Parameters
        ----------
        X, y, groups : optional
            They are ignored.

        Returns
        -------
        int
            `n_splits`.
        """
        return self.n_splits

    def split(
        self, X: Any, y: Any = None, groups: Any = None
    ) -> Iterator[tuple[Integers, Integers]]:
        """Give the splits, from the earliest cut to the latest.

        Parameters
        ----------
        X : array-like of shape (rows, ...)
            The data, of which only the length is used.
        y, groups : optional
            They are ignored.

        Yields
        ------
        train : ndarray of shape (cut,)
            The numbers of the rows before the cut.
        test : ndarray of shape (test rows,)
            The numbers of the rows to test on.
        """
        n = len(X)
        first, size = _rows("min_train", self.min_train, n), _rows("test_size", self.test_size, n)
        if (needed := first + size + self.n_splits - 1) > n:
            raise ValueError(
                f"too few rows: {self.n_splits} splits with at least {first} rows to train on and "
                f"{size} to test on need {needed}, and there are {n}"
            )
        random = check_random_state(self.random_state)
        for cut in np.sort(first + random.choice(n - size - first + 1, self.n_splits, False)):
            yield np.arange(cut), np.arange(cut, cut + size)


class ShuffledFolds(BaseCrossValidator):
    """A group stays in one fold. So do equal rows, or a model would gain by learning them by heart.

    With no count they are the first of five, until they have 600 test rows, each cut to 4,000 a
    side. More rows would cost a search far more than they tell. With `is_stratified`, `y` is
    one-hot, and the groups of each class are dealt evenly to the folds.
    """

    __metadata_request__split: ClassVar = {"groups": True}

    def __init__(
        self, n_splits: int | None, random_state: int = 0, is_stratified: bool = False
    ) -> None:
        self.n_splits = n_splits
        self.random_state = random_state
        self.is_stratified = is_stratified

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return len([*self.split(X, y, groups)])

    def split(
        self, X: Any, y: Any = None, groups: Any = None
    ) -> Iterator[tuple[Integers, Integers]]:
        group = _equal_rows(X, y) if groups is None else _numbered(groups)
        if len(group) < (least := 2 * (self.n_splits or _FOLDS)) or group.max() < 1:
            raise ValueError(f"the folds need at least {least} rows, in two or more groups")
        random, n_tested = np.random.default_rng(self.random_state), 0
        ranks = random.permutation(group.max() + 1)
        if self.is_stratified:
            first_rows = np.unique(group, return_index=True)[1]
            ranks = np.lexsort((ranks, y[first_rows].argmax(axis=1))).argsort()
        fold = ranks[group] % (self.n_splits or _FOLDS)
        for number in range(fold.max() + 1):
            parts = np.flatnonzero(fold != number), np.flatnonzero(fold == number)
            if len(parts[1]) < 2:  # R² needs two rows.
                continue
            most = None if self.n_splits else _MOST_ROWS
            train, test = (np.sort(random.permutation(rows)[:most]) for rows in parts)
            yield train, test
            if (n_tested := n_tested + len(test)) >= _ENOUGH_TEST_ROWS and most:
                return


def assign_parts(X: Any, y: Any, random_state: Any) -> Integers:
    """Return each row's part, of up to five. Equal rows are in the same part."""
    group = _equal_rows(X, y)
    return np.random.default_rng(random_state).permutation(group.max() + 1)[group] % _FOLDS


def _numbered(rows: Any) -> Integers:
    return pd.factorize(pd.util.hash_pandas_object(pd.DataFrame(rows), index=False))[0]


def _equal_rows(X: Any, y: Any) -> Integers:
    """As groups, unless the table has so few kinds of row that new ones will be the same again."""
    is_plain = isinstance(X, np.ndarray) and X.dtype.kind == "f" and y is not None
    if is_plain and (group := _numbered(np.c_[X, y])).max() >= _FEWEST_KINDS:
        return group
    return np.arange(np.shape(X)[0])


def untested(
    splits: Iterable[tuple[Integers, Integers]], rows: Integers
) -> list[tuple[Integers, Integers]]:
    """The splits, without these among their test rows. One wild target would decide every score."""
    kept = [(train, test, test[~np.isin(test, rows)]) for train, test in splits]
    # One row that is left alone has no R².
    return [(train, rest) for train, test, rest in kept if len(rest) >= min(len(test), 2)]
