"""Where a batch's models lie: the table, their memory, and moves to more of it."""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpu_krls.engines import packing
from gpu_krls.engines.allocations import (
    Allocation,
    AllocationTable,
    group_models,
)
from gpu_krls.engines.interface import TOTALS, Array, Integers, ModelSpecs, ModelState, Precision
from gpu_krls.engines.table import (
    NEEDS_DOUBLE,
    NEEDS_ROOM,
    PROMOTION_NORM,
    RUNNING,
    Format,
    Offsets,
    Records,
    new_table,
    round_up,
    state_layout,
    write_settings,
)
from gpu_krls.interruption import signals_held

# While CPU threads train, no other model can move, so shared allocations may become almost vacant
# until the call ends. This bounds their total.
_MAX_HOST_SHARED_BYTES = 2**28
_MAX_PENDING_IMAGE_BYTES = 2**25  # that `restore` packs on the host before it allocates


@dataclass(frozen=True)
class Exported:
    """A batch as it was at one moment, on the host. A copy or a pickle of it is an engine again."""

    revive: Callable[..., object]
    arguments: tuple[object, ...]

    def __reduce__(self) -> tuple[object, ...]:
        return self.revive, self.arguments


def _types_of(records: Records) -> frozenset[bool]:
    """Whether the models among these that take blocks are promoted."""
    return frozenset(records["promoted"][records["takes_blocks"] > 0].astype(bool).tolist())


def _join_images(
    images: Sequence[NDArray[np.uint8]], starts: Integers, byte_count: int
) -> NDArray[np.uint8]:
    joined = np.zeros(byte_count, np.uint8)
    for image, start in zip(images, starts.tolist(), strict=True):
        joined[start : start + len(image)] = image
    return joined


@cache
def _get_cached_properties(store_class: type) -> list[str]:
    members = (member for base in store_class.__mro__ for member in vars(base).items())
    return [name for name, value in members if isinstance(value, cached_property)]


class ModelStore(ABC):
    """Only the host allocates. So a record's addresses, capacity and type are always current here,
    but what learning changes is so only after `_refresh`.
    """

    ROW_STEPS: ClassVar[tuple[int, int]]  # as in Format. A capacity is a multiple of the first.
    MIN_SHARING_MODELS: ClassVar[float] = 8  # Fewer that move together get an allocation each.
    MAX_ALLOCATION_BYTES: ClassVar[int] = 2**19  # of a shared allocation, to within one model

    device: str  # "cpu" or "cuda:N"

    def __init__(self, specs: ModelSpecs, precision: Precision, memory_limit: int | None) -> None:
        self.precision = precision
        self.memory_limit = memory_limit
        self._most_held_bytes = np.inf  # a move that would pass this raises MemoryError
        self._moving_bytes = 2**22  # about as much is held twice during a move
        self._totals_lock = threading.Lock()
        self._create_models(specs)

    def reset(self, specs: ModelSpecs) -> None:
        """Replace all models with empty ones of `specs`, and free their memory.

        An interruption leaves the engine invalid, so this is not for models that are kept.
        """
        if specs is self.specs and not self._largest_capacity:
            return
        for name in _get_cached_properties(type(self)):
            vars(self).pop(name, None)
        self._create_models(specs)

    def _create_models(self, specs: ModelSpecs) -> None:
        """Initialize every attribute that depends on the models."""
        self.specs = specs
        self.table = new_table(specs)
        self._format = Format(specs.n_outputs, self.precision, self.ROW_STEPS)
        self._allocations = AllocationTable(len(specs))
        # Kept until it has been copied from, or a GPU could give it to another stream before that.
        self._retired: list[Allocation | None] = []
        self._model_bytes = np.zeros(len(specs), np.int64)  # as `_bytes` gives them
        self._largest_capacity = self._held_bytes = 0
        # Kept to save passes over the table: the code that the models need, and which have failed.
        self._has_filters = not self.table["takes_blocks"].all()  # models that take no blocks
        self._types = _types_of(self.table)
        self._failed: NDArray[np.bool_] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        """The table holds addresses, so copies and pickles are rebuilt from exported states."""
        return self.exported().__reduce__()

    def exported(self) -> Exported:
        arguments = self.specs, self.precision, self.memory_limit, self.device, self.states()
        return Exported(type(self).revived, arguments)

    @classmethod
    def revived(
        cls,
        specs: ModelSpecs,
        precision: Precision,
        memory_limit: int | None,
        device: str,
        states: Iterable[ModelState],
    ) -> "ModelStore":
        """With the states that a batch exported on this device."""
        batch = cls(specs, precision, memory_limit)
        batch.restore(states)
        return batch

    def renewed(self, models: Integers, specs: ModelSpecs) -> Self:
        """This batch with empty models in these places, which may lie just past its end.

        The other models' memory is shared, so go on with only one of the two.
        """
        count = len(self.table)
        order = np.arange(max(count, models.max(initial=-1) + 1))
        order[models] = count + np.arange(len(models))
        specs = ModelSpecs.join([self.specs, specs]).take(order)
        return self._sharing(specs, kept := np.flatnonzero(order < count), kept)

    def change_settings(self, specs: ModelSpecs) -> None:
        """What the models have learned stays, so it must not depend on what changes."""
        self._refresh()
        if (is_over := self.table["size"] > specs.max_dictionary).any():
            size = self.table["size"][is_over].max()
            raise ValueError(f"max_dictionary cannot fall below the {size:,} entries of a model")
        with signals_held():
            self.specs = specs
            write_settings(self.table, specs)
            self._table_written()

    def clear_models(self, models: Integers) -> None:
        """Make these models empty, and free their memory."""
        self._refresh()
        with signals_held():
            self.table[models] = new_table(self.specs.take(models))
            self._model_bytes[models] = 0
            self._allocations.assign(models.tolist(), [None] * len(models), [0] * len(models))
            self._table_written()
        self.compact()

    def compact(self) -> None:
        """Move the models of the emptiest shared allocations, if too many bytes are vacant.

        No other thread may be using any model.
        """
        if not self._allocations.vacant_bytes:
            return
        max_vacant_bytes = self._get_max_vacant_bytes()
        if self._allocations.vacant_bytes > max_vacant_bytes:
            models = self._allocations.select_for_compaction(max_vacant_bytes / 2)
            self._refresh_models(models)
            with suppress(MemoryError):  # A model that has not moved stays valid.
                self._reallocate(models)

    def set_totals(self, models: Integers, totals: Mapping[str, ArrayLike]) -> None:
        """Set the TOTALS of models whose P and θ the caller is about to write.

        A model is promoted if its `largest_norm` requires it, and releases excess capacity.
        """
        self._refresh()
        for name in TOTALS:
            self.table[name][models] = totals[name]
        self.table["alpha_is_current"][models] = False
        self._publish_table()
        records = self.table[models]
        needs_double = (records["largest_norm"] > PROMOTION_NORM) & (self.precision == "mixed")
        capacity = round_up(records["size"] * 9 // 8 + 1, self.ROW_STEPS[0])
        capacity = np.minimum(capacity, records["capacity"])
        is_oversized = ~needs_double & (4 * capacity < 3 * records["capacity"])
        self._relocate(models[needs_double], capacity[needs_double], promote=True)
        self._relocate(models[is_oversized], capacity[is_oversized])

    def export(self, model: int) -> ModelState:
        self._refresh()
        allocation = self._allocations.by_model[model]
        if allocation is None:
            return self._unpack(model, np.zeros(8 * self.specs.n_outputs, np.uint8))
        return self._unpack(model, self.to_host(allocation.memory[self._get_byte_range(model)]))

    def export_all(self) -> Iterator[ModelState]:
        """Yield every model's state, with one download for each allocation."""
        self._refresh()
        remaining_counts = Counter(self._allocations.by_model)
        images: dict[Allocation, NDArray] = {}
        for model, allocation in enumerate(self._allocations.by_model):
            if allocation is None:
                yield self.export(model)
                continue
            if allocation not in images:
                images[allocation] = self.to_host(allocation.memory)
            yield self._unpack(model, images[allocation][self._get_byte_range(model)])
            remaining_counts[allocation] -= 1
            if not remaining_counts[allocation]:
                del images[allocation]

    def states(self) -> list[ModelState]:
        return list(self.export_all())

    def restore(self, states: Iterable[ModelState]) -> None:
        """Replace every model with one that some engine exported."""
        images: list[NDArray[np.uint8]] = []
        pending_bytes = 0
        for model, state in enumerate(states):
            record = self.table[model : model + 1]
            record["capacity"] = round_up(max(len(state.theta), 1), self.ROW_STEPS[0])
            images.append(packing.pack(record, state, self._format))
            pending_bytes += len(images[-1])
            if pending_bytes >= _MAX_PENDING_IMAGE_BYTES or model == len(self.table) - 1:
                self._upload_images(np.arange(model + 1 - len(images), model + 1), images)
                images = []
                pending_bytes = 0
        self._table_written()

    def _upload_images(self, models: Integers, images: Sequence[NDArray[np.uint8]]) -> None:
        offsets, sizes = self._layout(self.table[models])
        allocations, addresses = self._allocate_models(models, sizes, images)
        self._allocations.assign(models.tolist(), allocations, self._allocated(sizes).tolist())
        for name, offset in offsets.items():
            self.table[name][models] = addresses + offset

    def _get_byte_range(self, model: int) -> slice:
        """Within the model's allocation. R is the first of a model's arrays."""
        allocation = self._allocations.by_model[model]
        assert allocation is not None
        start = self.table["factor"].item(model) - allocation.address
        return slice(start, start + self._allocations.sizes[model])

    def _unpack(self, model: int, image: NDArray[np.uint8]) -> ModelState:
        return packing.unpack(self.table[model : model + 1], image, self._format)

    def _sharing(self, specs: ModelSpecs, places: Integers, models: Integers) -> Self:
        self._refresh()
        other = self._empty_like(specs)
        other.table[places] = self.table[models]
        allocations = [self._allocations.by_model[model] for model in models.tolist()]
        sizes = [self._allocations.sizes[model] for model in models.tolist()]
        other._allocations.assign(places.tolist(), allocations, sizes)
        other._table_written()
        return other

    def _table_written(self) -> None:
        """The host has set the whole table."""
        self._largest_capacity = int(self.table["capacity"].max())
        if self._largest_capacity:
            self._model_bytes = self._bytes(self.table)
        self._held_bytes = int(self._model_bytes.sum())
        self._types, self._failed = _types_of(self.table), None

    def _publish_table(self) -> None:  # noqa: B027
        """Copy the host's table, which is up to date, to a device that has its own."""

    def _resume_paused(self, models: Integers) -> None:
        """Give paused models what they need, so that they can replay their block."""
        status = self.table["status"][models]
        if status.any():
            self._grow(models[status == NEEDS_ROOM])
            promoting = models[status == NEEDS_DOUBLE]
            self._relocate(promoting, self.table["capacity"][promoting], promote=True)

    def _grow(self, models: Integers, at_least: ArrayLike = 0) -> None:
        if len(models):
            records = self.table[models]
            wanted = np.maximum(at_least, self._next_capacity(records))
            limit = self._reachable_capacity(records)
            # γ is at least about ridge / m, so such a model admits every row.
            wanted = np.where(records["threshold"] * limit < records["ridge"] / 10, limit, wanted)
            self._relocate(models, np.minimum(round_up(wanted, self.ROW_STEPS[0]), limit))

    def _reserve_reachable(self, models: Integers) -> None:
        """Grow these models so that all their remaining rows could be admitted with no pause."""
        records = self.table[models]
        reachable = self._reachable_capacity(records)
        must_grow = reachable > records["capacity"]
        # Geometric growth bounds the number of moves over many calls.
        geometric = np.minimum(records["capacity"] * 5 // 4, records["max_dictionary"])
        capacity = np.maximum(reachable, round_up(geometric, self.ROW_STEPS[0]))
        self._relocate(models[must_grow], capacity[must_grow])

    def _reachable_capacity(self, records: Records) -> Integers:
        """What they would need if every remaining row joined the dictionary."""
        reachable = records["size"] + records["stop"] - records["cursor"]
        # A budget adds an entry before it drops one.
        largest = records["max_dictionary"] + records["has_budget"]
        needed = round_up(np.minimum(reachable, largest), self.ROW_STEPS[0])
        return np.maximum(needed, records["capacity"])

    def _reallocate(self, models: Integers) -> None:
        """Copy models to new memory of the same capacity."""
        self._relocate(models, self.table["capacity"][models], may_compact=False)

    def _relocate(
        self, models: Integers, capacity: ArrayLike, promote: bool = False, may_compact: bool = True
    ) -> None:
        """Move models into new memory of the given capacity."""
        if not len(models):
            return
        new = self.table[models]
        new["capacity"] = capacity
        new["alpha_is_current"] = False
        new["status"][(new["status"] == NEEDS_ROOM) | (new["status"] == NEEDS_DOUBLE)] = RUNNING
        new["promoted"] |= promote
        offsets, sizes = self._layout(new)
        # A few at a time, since old and new memory both exist during a move.
        turns = np.cumsum(sizes) // self._moving_bytes
        edges = np.flatnonzero(turns[1:] != turns[:-1]) + 1
        for part in map(slice, [0, *edges], [*edges, None]):
            own_offsets = {name: offset[part] for name, offset in offsets.items()}
            with signals_held():
                self._move(models[part], new[part], own_offsets, sizes[part])
            if may_compact:
                self._compact_during_call()

    def _move(self, models: Integers, new: Records, offsets: Offsets, sizes: Integers) -> None:
        state_bytes = self._allocated(sizes)
        model_bytes = state_bytes + self._workspace_bytes(new)
        growth = int((model_bytes - self._model_bytes[models]).sum())
        with self._totals_lock:
            if self._held_bytes + growth > self._most_held_bytes:
                raise MemoryError
            allocations, addresses = self._allocate_models(models, sizes)
            self._held_bytes += growth
            self._model_bytes[models] = model_bytes
            self._largest_capacity = max(self._largest_capacity, int(new["capacity"].max()))
            self._types = self._types | _types_of(new)
        for name, offset in offsets.items():
            new[name] = addresses + offset
        self._copy_models(models, self.table[models], new)
        self.table[models] = new
        with self._totals_lock:
            self._retired += map(self._allocations.by_model.__getitem__, models.tolist())
            self._allocations.assign(models.tolist(), allocations, state_bytes.tolist())
        self._wait()
        self._retired.clear()

    def _allocate_models(
        self, models: Integers, sizes: Integers, images: Sequence[NDArray[np.uint8]] | None = None
    ) -> tuple[Sequence[Allocation], Integers]:
        """Return an allocation and an address for each model, filled from any `images`."""
        # Vacant bytes in a shared allocation could exceed a `memory_limit`.
        may_share = len(models) >= self.MIN_SHARING_MODELS and self.memory_limit is None
        if not (may_share and self._prefers_sharing(models, sizes)):
            contents = [None] * len(sizes) if images is None else images
            separate = list(map(self._create_allocation, sizes.tolist(), contents))
            return separate, np.array([allocation.address for allocation in separate])
        allocations = np.empty(len(sizes), object)
        addresses = np.empty(len(sizes), np.int64)
        strides = self._allocated(sizes)
        for group in group_models(strides, self.MAX_ALLOCATION_BYTES, self._allocated):
            starts = strides[group].cumsum() - strides[group]
            byte_count = int(strides[group].sum())
            image = None
            if images is not None:
                image = _join_images([images[index] for index in group], starts, byte_count)
            allocation = self._create_allocation(byte_count, image, len(group) > 1)
            allocations[group] = allocation
            addresses[group] = allocation.address + starts
        return allocations.tolist(), addresses

    def _create_allocation(
        self, byte_count: int, image: NDArray[np.uint8] | None, is_shared: bool = False
    ) -> Allocation:
        memory = self._allocate(byte_count) if image is None else self._allocate_copy(image)
        return Allocation(memory, self._address(memory), byte_count, is_shared)

    def _prefers_sharing(self, models: Integers, sizes: Integers) -> bool:
        """On the host only new models gain. Those that grow reuse blocks that others have freed."""
        shared_bytes = self._allocations.shared_bytes + int(sizes.sum())
        are_new = not self._model_bytes[models].any()
        return are_new and shared_bytes <= _MAX_HOST_SHARED_BYTES

    def _get_max_vacant_bytes(self) -> float:
        return self._allocations.used_bytes / 4

    def _compact_during_call(self) -> None:  # noqa: B027
        """Call `compact`, on a device where no model is in use while another moves."""

    def _refresh_models(self, models: Integers) -> None:  # noqa: B027
        """Bring these records up to date, on a device that has its own table."""

    def _layout(self, records: Records) -> tuple[Offsets, Integers]:
        return state_layout(records, self._format)

    def _bytes(self, records: Records) -> Integers:
        """The memory that each of these models takes while it trains."""
        return self._allocated(self._layout(records)[1]) + self._workspace_bytes(records)

    def _allocated(self, n_bytes: Integers) -> Integers:
        """What the device gives up for allocations of these sizes."""
        return n_bytes

    def _workspace_bytes(self, records: Records) -> Integers:
        """What each takes only while it learns a block, if that is worth counting."""
        return np.zeros(len(records), np.int64)

    @abstractmethod
    def to_host(self, array: Array) -> NDArray: ...

    @abstractmethod
    def _refresh(self) -> None:
        """Bring the whole of the host's table up to date."""

    @abstractmethod
    def _wait(self) -> None:
        """Until the device has done what was asked of it."""

    @abstractmethod
    def _empty_like(self, specs: ModelSpecs) -> Self: ...

    @abstractmethod
    def _next_capacity(self, records: Records) -> NDArray[np.integer]:
        """What a model grows to when it is full, or new."""

    @abstractmethod
    def _allocate(self, n_bytes: int) -> Array: ...

    @abstractmethod
    def _allocate_copy(self, image: NDArray[np.uint8]) -> Array: ...

    @abstractmethod
    def _address(self, memory: Array) -> int: ...

    @abstractmethod
    def _copy_models(self, models: Integers, old: Records, new: Records) -> None:
        """Copy each model's first `size` entries. The rest of its new memory must end as zero."""
