"""What stays on the devices between the batches of one fit: uploaded arrays and an engine."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.arrays import download_array
from gpu_krls.engines.base import NO_INDEX, NO_TARGETS, NO_WEIGHTS, Engine
from gpu_krls.engines.choice import create_engine
from gpu_krls.engines.interface import Array, ModelSpecs, Precision, Samples
from gpu_krls.training.jobs import Data

MAX_CACHED_ARRAYS = 16  # per device. A batch uses up to four.


class ArrayCache:
    """Copies of arrays, by the identity of their sources. One thread may use it at a time.

    An entry is dropped when its source is garbage-collected, or when it is the least recently used
    of more than MAX_CACHED_ARRAYS.
    """

    def __init__(self) -> None:
        self._entries = OrderedDict[tuple[int, object], tuple[weakref.ref, Any]]()

    def get_copy(
        self, source: Array, create_copy: Callable[[Array], Any], tag: object = None
    ) -> Any:
        """Return `create_copy(source)`, which is called once for each `source` and `tag`."""
        key = id(source), tag
        entry = self._entries.get(key)
        if entry is not None:
            self._entries.move_to_end(key)
            return entry[1]
        try:
            result = create_copy(source)
        except MemoryError:
            self._entries.clear()
            result = create_copy(source)
        if not _is_alias(result, source):  # An entry that refers to its source would keep it alive.
            on_collection = partial(_drop_entry, weakref.ref(self._entries), key)
            self._entries[key] = weakref.ref(source, on_collection), result
            if len(self._entries) > MAX_CACHED_ARRAYS:
                self._entries.popitem(last=False)
        return result


def _is_alias(result: Any, source: Array) -> bool:
    if isinstance(result, np.ndarray) and isinstance(source, np.ndarray):
        return not source.size or np.may_share_memory(result, source)
    return result is source


def _drop_entry(entries_reference: weakref.ref, key: object, _: weakref.ref) -> None:
    """It holds the entries weakly, so that no reference cycle delays freeing device memory."""
    entries = entries_reference()
    if entries is not None:
        entries.pop(key, None)


class DeviceContext:
    """Arrays are recognized by identity, so one that has been loaded must not be modified.

    Several threads may use it at once, each for a different device.
    """

    def __init__(self) -> None:
        self._caches: dict[str, ArrayCache] = {}  # by device, or "host" or "cluster"
        self._engines: dict[tuple[str, Precision, int | None], Engine] = {}

    def load(
        self,
        engine: Engine,
        X: Array,
        Y: Array | None,
        index: Array | None = None,
        weights: Array | None = None,
    ) -> Samples:
        """As `Engine.load`, but an array that is already on `engine.device` is not sent again."""
        return Samples(
            self._upload(engine, X, np.float64),
            NO_TARGETS if Y is None else self._upload(engine, Y, np.float64),
            NO_INDEX if index is None else self._upload(engine, index, np.int64),
            NO_WEIGHTS if weights is None else self._upload(engine, weights, np.float64),
            NO_INDEX,
        )

    def download_data(self, data: Data) -> Data:
        """Return `data` with X and Y on the host."""
        return data._replace(X=self._download(data.X), Y=self._download(data.Y))

    def submit_data(self, client: Any, data: Data) -> list[Any]:
        """Return a Dask future for each field of `data`. A context serves only one `client`."""

        def submit(array: Array) -> Any:
            # The result of a task, and not scattered: the scheduler restores it if a worker dies.
            return client.submit(np.asarray, download_array(array), pure=False)

        cache = self._get_cache("cluster")
        return [cache.get_copy(array, submit) for array in data]

    def get_evidence_engine(
        self, specs: ModelSpecs, device: str, precision: Precision, memory_limit: int | None
    ) -> Engine:
        """Return the device's engine for `Engine.evidence`, reset to empty models of `specs`."""
        key = device, precision, memory_limit
        if key in self._engines:
            self._engines[key].reset(specs)
        else:
            self._engines[key] = create_engine(specs, device, precision, memory_limit)
        return self._engines[key]

    def _get_cache(self, location: str) -> ArrayCache:
        if location not in self._caches:
            self._caches[location] = ArrayCache()
        return self._caches[location]

    def _download(self, array: Array) -> NDArray:
        return self._get_cache("host").get_copy(array, download_array)

    def _upload(self, engine: Engine, array: Array, dtype: type[np.generic]) -> Array:
        if engine.device == "cpu" and not isinstance(array, np.ndarray):
            array = self._download(array)
        upload = partial(engine.upload, dtype=dtype)
        return self._get_cache(engine.device).get_copy(array, upload, dtype)
