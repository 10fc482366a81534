"""Which allocation holds each model. Small models that move together share an allocation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gpu_krls.engines.interface import Array, Integers

_MAX_SHARING_MODEL_BYTES = 2**20  # A larger model takes much longer to fill than to allocate.
_MAX_PADDING_FRACTION = 1 / 16  # that the device may add to a shared allocation


@dataclass(eq=False, slots=True)
class Allocation:
    """It is freed when no engine has a model in it."""

    memory: Array
    address: int
    byte_count: int
    is_shared: bool


def group_models(
    sizes: Integers, max_bytes: int, round_size: Callable[[Integers], Integers]
) -> Iterator[Integers]:
    """Yield the indices into `sizes` of the models of each allocation.

    `round_size` gives the bytes that the device takes for an allocation, and has been applied to
    `sizes`.
    """
    is_small = sizes <= _MAX_SHARING_MODEL_BYTES
    yield from np.flatnonzero(~is_small)[:, None]
    small = np.flatnonzero(is_small)
    if not len(small):
        return
    group_indices = (sizes[small].cumsum() - 1) // max_bytes
    pending = np.split(small, np.flatnonzero(np.diff(group_indices)) + 1)[::-1]
    while pending:
        group = pending.pop()
        total = sizes[group].sum(keepdims=True)
        if round_size(total)[0] > total[0] * (1 + _MAX_PADDING_FRACTION):
            pending += np.array_split(group, 2)[::-1]
        else:
            yield group


class AllocationTable:
    """The allocations of one engine's models."""

    def __init__(self, model_count: int) -> None:
        self.by_model: list[Allocation | None] = [None] * model_count
        self.sizes = [0] * model_count  # the bytes of each model within its allocation
        self.used_bytes = 0  # the sum of `sizes`
        self.shared_bytes = 0  # of all shared allocations
        self.vacant_bytes = 0  # the part of `shared_bytes` that none of the models occupies
        self._occupied_bytes: dict[Allocation, int] = {}  # by shared allocation

    def assign(
        self, models: Sequence[int], allocations: Sequence[Allocation | None], sizes: Sequence[int]
    ) -> None:
        """Record that each of `models` now has that many bytes of that allocation."""
        changes: dict[Allocation | None, int] = {}
        for model, allocation, size in zip(models, allocations, sizes, strict=True):
            previous = self.by_model[model]
            changes[previous] = changes.get(previous, 0) - self.sizes[model]
            changes[allocation] = changes.get(allocation, 0) + size
            self.by_model[model] = allocation
            self.sizes[model] = size
        for allocation, change in changes.items():
            self.used_bytes += change
            if allocation is not None and allocation.is_shared:
                self._change_occupancy(allocation, change)

    def select_for_compaction(self, max_vacant_bytes: float) -> Integers:
        """Return the models that must move so that at most `max_vacant_bytes` stay vacant.

        They are ordered by allocation, so that each is freed before the next is copied.
        """
        occupied = self._occupied_bytes
        vacant_bytes = self.vacant_bytes
        selected: dict[Allocation | None, list[int]] = {}
        for allocation in sorted(occupied, key=lambda key: occupied[key] / key.byte_count):
            if vacant_bytes <= max_vacant_bytes:
                break
            selected[allocation] = []
            vacant_bytes -= allocation.byte_count - occupied[allocation]
        for model, model_allocation in enumerate(self.by_model):
            if model_allocation in selected:
                selected[model_allocation].append(model)
        return np.concatenate(list(selected.values()))

    def _change_occupancy(self, allocation: Allocation, change: int) -> None:
        before = self._occupied_bytes.pop(allocation, 0)
        after = before + change
        if after:
            self._occupied_bytes[allocation] = after
        allocated_change = allocation.byte_count * (bool(after) - bool(before))
        self.shared_bytes += allocated_change
        self.vacant_bytes += allocated_change - change
