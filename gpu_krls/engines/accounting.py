"""Keep models within the memory that there is, and lose nothing when they would pass it."""

import math
import sys
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from gpu_krls.engines.interface import Integers, ModelSpecs, Rows
from gpu_krls.engines.store import ModelStore
from gpu_krls.engines.table import Records
from gpu_krls.errors import NotEnoughMemoryError

FEW_ROWS = 8  # `surely_fits` allows for at least so many
_USABLE_SHARE = 0.9  # of free memory. The rest is for moves, and for what the allocator wastes.


def in_units(n_bytes: float) -> str:
    return f"{n_bytes / 2**20:,.1f} MiB" if n_bytes >= 2**20 else f"{n_bytes / 2**10:,.0f} KiB"


class AccountedStore(ModelStore):
    def _create_models(self, specs: ModelSpecs) -> None:
        super()._create_models(specs)
        self._is_accounted_for = False  # within all_or_nothing
        self._known_bound = (0, 0), 0, 0
        self._has_matrices = bool(self.table["has_factor"].any())

    def worst_case_bytes(self, n_rows: ArrayLike, models: Integers | None = None) -> Integers:
        """The most memory that each model can need once it has learned `n_rows` more."""
        return self._bytes(self._fully_grown(self._with_rows(models, n_rows)))

    def available_bytes(self, wanted: float = np.inf) -> int:
        """How much more the models may take. What is beyond `wanted` may be left out."""
        return min(self._usable_bytes(wanted), self._bytes_to_limit())

    def copy(self, models: Integers | None = None) -> Self:
        """A batch of these models, or of all, with memory of their own."""
        models = np.arange(len(self.table)) if models is None else models
        other = self._sharing(self.specs.take(models), np.arange(len(models)), models)
        other._reallocate(np.flatnonzero(other.table["capacity"]))
        return other

    @contextmanager
    def all_or_nothing(self, rows: Rows, prefer_copies: bool = False) -> Iterator[Self]:
        """Yields the batch on which to train these models, for up to as many rows each.

        That is this one if the rows are sure to fit, and otherwise a copy, to be kept if they do.
        With `prefer_copies` it is a copy whenever there is room for one.
        """
        if self._is_accounted_for:
            yield self
            return
        growth, on_copies = 0, False
        if prefer_copies or not self.surely_fits(rows):
            growth, on_copies = self._needs(rows.models, rows.counts, prefer_copies)
        trial = self
        try:
            if on_copies:
                available = self.available_bytes()
                trial = self._copy(rows.models, available)
            trial._is_accounted_for = True
            yield trial
        except MemoryError as error:
            if not on_copies:
                raise self._shortfall() from error
            raise NotEnoughMemoryError(self._refusal(growth, available)) from None
        finally:
            trial._is_accounted_for, trial._most_held_bytes = False, np.inf

    def _n_models(self, rows: Rows) -> int:
        return len(self.table if rows.models is None else rows.models)

    @contextmanager
    def _shortfall_named(self) -> Iterator[None]:
        """For rows that are learned in place. Within `all_or_nothing` that names it."""
        try:
            yield
        except MemoryError as error:
            if self._is_accounted_for:
                raise
            raise self._shortfall() from error

    def _shortfall(self) -> MemoryError:
        return MemoryError(
            f"{self.device} ran out of memory that had looked free, perhaps to another program. "
            "Only some of the rows were learned."
        )

    def _refusal(self, growth: int, available: int) -> str:
        remedies = "Lower max_dictionary, raise threshold, or train fewer models at once."
        if available == self._bytes_to_limit():
            remedies += " Or raise memory_limit."
        elif self.device != "cpu":
            remedies += " Or use the CPU, or raise CUPY_GPU_MEMORY_LIMIT if that is set."
        return (
            f"The models need up to {in_units(growth)} more for these rows, and "
            f"{in_units(available)} are available on {self.device}. Nothing was learned. {remedies}"
        )

    def surely_fits(self, rows: Rows) -> bool:
        """From a bound that takes no pass over the table, which would slow a short call."""
        if not self._largest_capacity:
            return False
        n_rows = max(rows.longest, FEW_ROWS)  # so that short calls share one bound
        key = self._largest_capacity, n_rows
        if self._known_bound[0] != key:
            # No model can grow by more than a full one of the largest capacity, or an empty one.
            extremes = np.zeros(2, self.table.dtype)
            extremes["size"] = extremes["capacity"] = self._largest_capacity, 0
            extremes["stop"], extremes["max_dictionary"] = n_rows, self._largest_capacity + n_rows
            extremes["takes_blocks"] = extremes["has_counts"] = self._has_matrices
            extremes["has_factor"] = extremes["has_covariance"] = self._has_matrices
            extremes["n_inputs"] = self.specs.n_columns
            grown = self._fully_grown(extremes)
            whole = int(self._bytes(grown).max())
            if self.memory_limit is None and n_rows == FEW_ROWS:
                # Few streams are promoted in any one call, and they need no workspace.
                grown["promoted"] = grown["takes_blocks"] = False
                now = self._allocated(self._layout(extremes)[1])
            else:
                now = self._bytes(extremes)
            most = self._bytes(grown) - now + self._working_bytes(extremes)
            self._known_bound = key, int(most.max()), whole
        # Also for a model that exists twice while it moves.
        wanted = self._n_models(rows) * self._known_bound[1] + 2 * self._known_bound[2]
        if n_rows == FEW_ROWS and wanted <= min(self._lately_usable(), self._bytes_to_limit()):
            return True
        return self.available_bytes(wanted) >= wanted

    def _needs(
        self, models: Integers | None, n_rows: ArrayLike, prefer_copies: bool
    ) -> tuple[int, bool]:
        """The most that these models can grow, in bytes, and whether to train copies of them."""
        records = self._with_rows(models, n_rows)
        now = self._model_bytes if models is None else self._model_bytes[models]
        copies, working = int(now.sum()), int(self._working_bytes(records).sum())

        def fits(later: Integers, more: int = 0) -> bool:
            growth = more + int((later - now).sum())
            # The device also holds workspaces, and a moving model's old place.
            peak = growth + working + int(later[later > now].max(initial=0))
            return self._usable_bytes(peak) >= peak and self._bytes_to_limit() >= growth

        grown = self._fully_grown(records)
        most = self._bytes(grown)
        growth = int(most.sum()) - copies + working
        if fits(most):
            return growth, prefer_copies and fits(most, copies)
        # Most dictionaries stay far below their worst case, so try on copies that can be dropped.
        if fits(now, copies) or self.memory_limit is not None:
            return growth, True
        # Promotion is rare, and is no reason to refuse every update of a batch that fills a device.
        grown["promoted"] = records["promoted"]
        return growth, not fits(self._bytes(grown))

    def _usable_bytes(self, wanted: float) -> int:
        return math.ceil(_USABLE_SHARE * self._free_bytes(wanted / _USABLE_SHARE))

    def _lately_usable(self) -> float:
        """As `_usable_bytes`, without asking the device."""
        return 0

    def _bytes_to_limit(self) -> int:
        limit = sys.maxsize if self.memory_limit is None else self.memory_limit
        return max(limit - self._held_bytes, 0)

    def _copy(self, models: Integers | None, available: int) -> Self:
        """A batch in which these models have memory of their own, up to `available` in all."""
        every = np.arange(len(self.table))
        trial = self._sharing(self.specs, every, every)
        models = every if models is None else models
        started = models[self.table["capacity"][models] > 0]
        copied = int(self._model_bytes[started].sum())
        trial._most_held_bytes = self._held_bytes + available - copied
        trial._reallocate(started)
        return trial

    def _with_rows(self, models: Integers | None, n_rows: ArrayLike) -> Records:
        self._refresh()
        records = self.table.copy() if models is None else self.table[models]
        records["cursor"], records["stop"] = 0, n_rows
        return records

    def _fully_grown(self, records: Records) -> Records:
        grown = records.copy()
        grown["capacity"] = self._reachable_capacity(records)
        grown["promoted"] |= self.precision == "mixed"
        return grown

    def _working_bytes(self, records: Records) -> Integers:
        """The part of `_bytes` that these models' rows need, and that is given back after them."""
        return np.zeros(len(records), np.int64)

    @abstractmethod
    def _free_bytes(self, wanted: float) -> float:
        """On the device. What is beyond `wanted` may be left out."""
