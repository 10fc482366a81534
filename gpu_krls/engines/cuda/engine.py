"""The host side of the CUDA engine: what it launches to train and to predict.

A call ends only when its kernels have, so the next may come from any thread or stream.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.accounting import FEW_ROWS
from gpu_krls.engines.base import Report, no_report
from gpu_krls.engines.cuda import programs
from gpu_krls.engines.cuda.blocks import (
    ADMIT,
    CLIMB,
    LEARN,
    LEARN_IN_DETAIL,
    PREDICT,
    SCORE,
    VARIANCE,
)
from gpu_krls.engines.cuda.evidence import compute_evidence, compute_layout
from gpu_krls.engines.cuda.programs import program, tasks
from gpu_krls.engines.cuda.runtime import address_of
from gpu_krls.engines.cuda.store import CudaStore, is_streaming
from gpu_krls.engines.interface import (
    FIRST_WIDTH,
    Array,
    Floats,
    Integers,
    ModelSpecs,
    Rows,
    Samples,
)
from gpu_krls.engines.table import RUNNING, divide_up, round_up
from gpu_krls.errors import NotEnoughMemoryError

_FIRST_ROUND, _LONGEST_ROUND = 2, 32  # blocks launched between two looks at the table

# A display's watchdog ends a launch after 2 s. These should take 0.2 s on a slow card.
ELEMENTS_PER_LAUNCH = 2e8  # of R and P, that one thread block reads
OPERATIONS_PER_LAUNCH = 2e10  # in predictions
_THREAD_BLOCKS_AT_FULL_SPEED = 32

_BLOCKS_PER_ALIAS = 4
_MAX_ALIAS_BYTES = 2**31  # of workspaces at once
_MAX_EVIDENCE_BYTES = 2**30  # likewise
# With fewer outputs or rows, the `predict` kernel is faster than a matrix product.
_MIN_PRODUCT_OUTPUTS = 9
_MIN_PRODUCT_ROWS = 17


class CudaEngine(CudaStore):
    _last_call: tuple[tuple[int, ...], Array] = (), None

    def _create_models(self, specs: ModelSpecs) -> None:
        super()._create_models(specs)
        # Streams give the same rows call after call, so their spans are kept on the device.
        self._last_rows: tuple[Rows, NDArray[np.void], Array] | None = None

    def _full_of_nan(self, shape: tuple[int, int]) -> Array:
        return self.gpu.full(shape, np.nan, np.float64)

    def predict(self, samples: Samples, rows: Rows, results: Array) -> None:
        product_spans, spans = self._split_by_prediction_method(rows)
        for aliases, _, alias_rows in self._create_aliases(product_spans):
            aliases._run_blocks(PREDICT, alias_rows, aliases._call(samples, results))
        self._launch_predict(spans, self._call(samples, results), False)
        self._wait()

    def evidence(self, samples: Samples, rows: Rows) -> Floats:
        """The models run in groups whose workspace fits, and hold no memory afterwards."""
        models = self._assign(rows)
        records = self.table[models]
        records["size"] = records["stop"] - records["cursor"]
        records["capacity"] = round_up(records["size"], self.ROW_STEPS[1])
        offsets, sizes = compute_layout(records, self.specs.n_outputs, self.ROW_STEPS[1])
        max_bytes = self._bytes_to_limit()
        if sizes.max(initial=0) > max_bytes:
            raise NotEnoughMemoryError(self._refusal(sizes.max(), max_bytes))
        max_bytes = min(max_bytes, _MAX_EVIDENCE_BYTES)
        transforms = self._get_host_transforms()
        terms = np.full((len(self.table), 2, FIRST_WIDTH + self.specs.n_columns), np.nan)
        start = 0
        while start < len(models):
            count = max(int(np.searchsorted(sizes[start:].cumsum(), max_bytes, "right")), 1)
            group = slice(start, start + count)
            group_transforms = [part[models[group]] if len(part) else part for part in transforms]
            layout = {name: offset[group] for name, offset in offsets.items()}, sizes[group]
            try:
                terms[models[group]] = compute_evidence(
                    self.gpu, samples, records[group], group_transforms, *layout
                )
            except MemoryError:
                if count == 1:
                    raise
                max_bytes = sizes[group].sum() // 2
            else:
                start += count
        return terms

    def learn(
        self,
        samples: Samples,
        rows: Rows,
        n_results: int,
        on_host: bool = True,
        check: Callable[[], None] | None = None,
        in_detail: bool = False,
    ) -> Array:
        if not (self._may_stream(rows) and (self._is_accounted_for or self.surely_fits(rows))):
            return super().learn(samples, rows, n_results, on_host, check, in_detail)
        # The flags follow the results, so that one copy brings both. Half of a NaN is a flag of 0.
        width = 2 * self.specs.n_outputs + 1 if in_detail else self.specs.n_outputs
        n_values, n_models = n_results * width, self._n_models(rows)
        both = self.gpu.full(n_values + n_models // 2 + 1, np.nan, np.float64)
        results = both[:n_values].reshape(n_results, width)
        flags = both[n_values:].view(np.int32)[: n_models + 1]
        call = self._call(samples, results)
        spans, span_list = self._begin(rows, call if check else None, flags)
        self._launch_samples(span_list, flags[1:], call)
        with self.gpu.phase("wait"):
            found = self.gpu.download(both if on_host else both[n_values:])
        fault, busy = np.split(found[n_values * on_host :].view(np.int32)[: n_models + 1], [1])
        if len(models := spans["model"][busy != 0]):
            with self._shortfall_named():
                self._fetch(models)
                self._finish(models, span_list, flags[1:], call, no_report, samples, results)
        self._is_mid_call = False
        if len(models):
            self._grow_ahead(rows, spans["model"])
        if check and fault[0]:
            check()
        if not on_host:
            return results
        return self.to_host(results) if len(models) else found[:n_values].reshape(results.shape)

    def _grow_ahead(self, rows: Rows, models: Integers) -> None:
        """Grow the nearly full together. Among many streams, some would fill up in every call."""
        self._usable_bytes(0)  # Models have grown, so a fresh figure is needed.
        if not self._is_accounted_for and self.surely_fits(rows):
            records = self._with_rows(models, FEW_ROWS)
            capacity = self._reachable_capacity(records)
            tight = capacity > records["capacity"]
            with suppress(MemoryError):  # The rows are learned, and this only saves time.
                self._relocate(models[tight], capacity[tight])

    def _may_stream(self, rows: Rows) -> bool:
        """Whether a first launch may end the call, with the table left on the device."""
        if not (0 < rows.longest <= programs.STREAM_ROWS and self._largest_capacity):
            return False
        # A table that is stale has been left so by such a call.
        is_known = self._is_stale or self._has_filters
        return is_known or bool(is_streaming(self._with_rows(rows.models, rows.counts)).any())

    def _to_device(self, array: Array, dtype: type[np.generic]) -> Array:
        if not len(array):
            return array  # Kernels are given a null address for it.
        with self.gpu.phase("upload"):
            return self.gpu.upload(array, dtype)

    def _begin(
        self, rows: Rows, unchecked: Array | None, flags: Array
    ) -> tuple[NDArray[np.void], Array]:
        """Give the device's table the rows. `flags` are one for a fault, and one for each span."""
        if self._is_mid_call:
            self._refresh()
        self._is_stale = self._is_mid_call = True
        if self._last_rows is None or self._last_rows[0] is not rows:
            spans = self._spans(rows)
            self._last_rows = rows, spans, self.gpu.upload_records(spans)
        _, spans, span_list = self._last_rows
        if unchecked is not None:
            self._launch_on_table("inspect", len(spans), span_list, unchecked, flags)
        self._launch_on_table("assign", len(spans), span_list, self._device_table, flags, flags[1:])
        return spans, span_list

    def _train(self, rows: Rows, samples: Samples, results: Array, report: Report) -> None:
        is_stale = self._is_stale and not self._is_mid_call
        call, flags = self._call(samples, results), self.gpu.full(self._n_models(rows) + 1, 0, "i4")
        span_list = self._begin(rows, None, flags)[1]
        if len(models := self._assign(rows)):
            if is_stale:
                self._fetch(models)
            self._finish(models, span_list, flags[1:], call, report, samples, results)
        self._is_stale, self._is_mid_call = is_stale, False

    def _finish(
        self,
        models: Integers,
        span_list: Array,
        busy: Array,
        call: Array,
        report: Report,
        samples: Samples,
        results: Array,
    ) -> None:
        """Launch in rounds, and between them give models the memory that they need."""
        by_samples = np.zeros(len(self.table), bool)
        records = self.table[models]
        by_samples[models] = is_streaming(records) | (records["takes_blocks"] == 0)
        self._resume_paused(models)
        blocks = self._blocks
        steps = LEARN_IN_DETAIL if results.shape[1] > self.specs.n_outputs else LEARN
        while len(models := self._unfinished(models)):
            # A young model's pace is hard to foresee, so a round at most doubles its rows.
            youngest = self.table["samples_seen"][models].min()
            n_blocks = int(np.clip(youngest // blocks.length, _FIRST_ROUND, _LONGEST_ROUND))
            self._reserve(models, n_blocks * blocks.length)
            if by_samples[models].any():
                self._launch_samples(span_list, busy, call)
            for group in self._by_type(models[~by_samples[models]]):
                arguments = n_blocks, self._device_table, call, len(samples.weights) > 0
                blocks.launch(steps, self.table, group, *arguments)
            self._fetch(models)
            self._resume_paused(models)
            report(models)

    def _reserve(self, models: Integers, n_rows: int) -> None:
        """Grow the models that may fill up in these rows. One that pauses wastes its round."""
        records = self.table[models]
        # The share of rows admitted falls as a dictionary grows, and the faster the lower it is.
        share = (records["size"] + 1) / (records["samples_seen"] + 1)
        gain = np.minimum(self._remaining(models), n_rows) * share * np.minimum(share + 0.3, 1)
        expected = np.minimum(records["size"] + gain + 1, self._reachable_capacity(records))
        tight = expected > records["capacity"]
        self._grow(models[tight], expected[tight].astype(np.int64))

    def _launch_samples(self, span_list: Array, busy: Array, call: Array) -> None:
        """The kernels that learn a sample at a time. Each picks out its own among the spans."""
        launch = functools.partial(self._launch_per_span, len(busy))
        arguments = span_list, self._device_table, call, busy
        for promoted in self._types:
            launch("stream", "stream", promoted, *arguments, np.int32(promoted))
        if self._has_filters:
            launch("filter", "filter", True, *arguments, np.int32(self._rows_per_launch(len(busy))))

    def _launch_per_span(
        self, count: int, program_name: str, kernel: str, promoted: bool, *arguments: Array
    ) -> None:
        code = program(program_name, self.precision, promoted)
        self.gpu.launch(code, kernel, count, programs.SAMPLE_THREADS, *arguments)

    def _rows_per_launch(self, n_models: int) -> int:
        """For models that take no blocks, each of which is one thread block."""
        m = min(self._largest_capacity, int(self.specs.max_dictionary[self._filters].max())) + 64
        per_row = m * ((m if self._has_matrices else 64) * (3 + 2 * self.specs.n_outputs))
        per_row += m * self.specs.n_columns
        turns = max(n_models / _THREAD_BLOCKS_AT_FULL_SPEED, 1)
        return max(int(ELEMENTS_PER_LAUNCH / per_row / turns), 1)

    @functools.cached_property
    def _filters(self) -> Integers:
        return np.flatnonzero(self.table["takes_blocks"] == 0)

    def _climb(self, rows: Rows) -> None:
        self._run_blocks(CLIMB, rows, self._call(self.load(np.empty(0)), self.new_results(0)))

    def _admit(self, rows: Rows, samples: Samples, results: Array) -> None:
        self._refresh()
        models = self._assign(rows)
        self._reserve_reachable(models)
        free_entries = (self.table["max_dictionary"] - self.table["size"])[models].max(initial=1)
        block_count = int(divide_up(free_entries, self._blocks.length))
        self._run_rounds(ADMIT, models, self._call(samples, results), block_count)

    def _run_blocks(self, steps: tuple[str, ...], rows: Rows, call: Array) -> None:
        """For blocks that admit nothing, from a host's table that is up to date."""
        models = self._assign(rows)
        self._run_rounds(steps, models[self.table["size"][models] > 0], call, _LONGEST_ROUND)

    def _run_rounds(
        self, steps: tuple[str, ...], models: Integers, call: Array, block_count: int
    ) -> None:
        """Run the rows in the host's table. The first round has up to `block_count` blocks."""
        self._publish_table()
        self._is_stale = self._is_mid_call = True
        while groups := self._by_type(models := self._unfinished(models)):
            block_count = min(block_count, _LONGEST_ROUND)
            for group in groups:
                self._blocks.launch(steps, self.table, group, block_count, self._device_table, call)
            self._fetch(models)
            self._resume_paused(models)
            block_count *= 2
        self._is_stale = self._is_mid_call = False

    def _create_aliases(
        self, spans: NDArray[np.void]
    ) -> Iterator[tuple["CudaEngine", Integers, Rows]]:
        """Cut long spans into pieces that run side by side, for steps that change no model.

        Each piece gets an alias: a record and a workspace of its own, on its model's memory. This
        yields engines of aliases, each with the aliases' models and their rows.
        """
        if not len(spans):
            return
        length = _BLOCKS_PER_ALIAS * self._blocks.length
        pieces = tasks(np.arange(len(spans)), divide_up(spans["stop"] - spans["start"], length))
        spans = spans[pieces["model"]]
        spans["start"] += pieces["tile"].astype(np.int64) * length
        spans["stop"] = np.minimum(spans["stop"], spans["start"] + length)
        totals = self._workspace_bytes(self.table)[spans["model"]].cumsum()
        max_bytes = min(self.available_bytes(min(totals[-1], _MAX_ALIAS_BYTES)), _MAX_ALIAS_BYTES)
        edges = np.flatnonzero(np.diff(totals // max(max_bytes, 1))) + 1
        for batch in np.split(spans, edges):
            models = batch["model"]
            aliases = self._sharing(self.specs.take(models), np.arange(len(models)), models)
            rows = Rows(batch["start"], batch["stop"], batch["first_row"], batch["destination"])
            yield aliases, models, rows

    def _split_by_prediction_method(self, rows: Rows) -> tuple[NDArray[np.void], NDArray[np.void]]:
        """Return the spans for a matrix product, with α up to date, and those for `predict`."""
        spans = self._spans_with_work(rows)
        if self.specs.n_outputs < _MIN_PRODUCT_OUTPUTS or rows.longest < _MIN_PRODUCT_ROWS:
            return spans[:0], spans
        self._refresh()
        is_product = self._takes_blocks(spans)
        is_product &= spans["stop"] - spans["start"] >= _MIN_PRODUCT_ROWS
        self._launch_weights(spans[is_product])
        self.table["alpha_is_current"][spans["model"][is_product]] = True
        self._publish_table()
        return spans[is_product], spans[~is_product]

    def _takes_blocks(self, spans: NDArray[np.void]) -> NDArray[np.bool_]:
        records = self.table[spans["model"]]
        return (records["takes_blocks"] > 0) & (records["size"] > 0)

    def _predict_std(self, samples: Samples, rows: Rows, results: Array) -> None:
        call = self._call(samples, results)
        spans = self._spans_with_work(rows)
        if rows.longest <= _BLOCKS_PER_ALIAS * self._blocks.length:
            self._run_blocks(VARIANCE, rows, call)
        else:
            for aliases, _, alias_rows in self._create_aliases(spans[self._takes_blocks(spans)]):
                aliases._run_blocks(VARIANCE, alias_rows, aliases._call(samples, results))
        if not len(spans := spans[self.table["takes_blocks"][spans["model"]] == 0]):
            return
        arguments = self.gpu.upload_records(spans), self._device_table, call
        step = self._rows_per_launch(len(spans))
        for skipped in range(0, (spans["stop"] - spans["start"]).max(initial=0), step):
            window = np.int64(skipped), np.int32(step)
            self._launch_per_span(len(spans), "filter", "predict_std", True, *arguments, *window)
        self._wait()

    def error_sums(self, samples: Samples, rows: Rows) -> Floats:
        product_spans, spans = self._split_by_prediction_method(rows)
        total = np.zeros((len(self.table), 2, self.specs.n_outputs))
        for aliases, models, alias_rows in self._create_aliases(product_spans):
            sums = self.gpu.full((2 * len(models), self.specs.n_outputs), 0, np.float64)
            alias_rows = replace(alias_rows, destination=2 * np.arange(len(models)))
            aliases._run_blocks(SCORE, alias_rows, aliases._call(samples, sums))
            np.add.at(total, models, self.to_host(sums).reshape(len(models), 2, -1))
        sums, tiles = self._launch_predict(spans, self._call(samples, self.new_results(0)), True)
        total[spans["model"]] = self._summed(sums, tiles)
        return total

    def _summed(self, shares: Array, counts: Integers) -> Floats:
        """For models that each have so many of the thread blocks' shares."""
        with self.gpu.phase("wait"):
            return np.add.reduceat(self.gpu.download(shares), counts.cumsum() - counts)

    def _launch_weights(self, spans: NDArray[np.void]) -> None:
        """Bring α up to date."""
        gpu, n_outputs, code = self.gpu, self.specs.n_outputs, program("predict", self.precision)
        capacity = self.table["capacity"][spans["model"]]
        work = tasks(spans["model"], divide_up(capacity, programs.WEIGHT_TILE))
        n_values = len(work) * programs.WEIGHT_TILE * n_outputs
        coordinates = gpu.empty(n_values, np.float32 if self.precision == "single" else np.float64)
        arguments = gpu.upload_records(work), self._device_table, coordinates, np.int32(n_outputs)
        for kernel in "coordinates", "weights":
            gpu.launch(code, kernel, len(work) * n_outputs, programs.WEIGHT_THREADS, *arguments)

    def _launch_predict(
        self, spans: NDArray[np.void], call: Array, scoring: bool
    ) -> tuple[Array, Integers]:
        """Returns the error sums of each thread block, and how many of those each span has."""
        gpu, n_outputs, code = self.gpu, self.specs.n_outputs, program("predict", self.precision)
        self._launch_weights(spans)
        tiles = divide_up(spans["stop"] - spans["start"], programs.PREDICT_ROWS)
        work = tasks(np.arange(len(spans)), tiles)
        sums = gpu.empty((len(work) if scoring else 0, 2, n_outputs), np.float64)
        # κ is found again for every four outputs.
        per_entry = (2 * self.specs.n_columns + 40) * -(-n_outputs // 4)
        per_task = programs.PREDICT_ROWS * (self._largest_capacity + 32) * per_entry
        step = max(int(OPERATIONS_PER_LAUNCH / per_task), 1)
        shared = gpu.upload_records(spans), self._device_table, call, np.int32(scoring)
        for first in range(0, len(work), step):
            part = work[first : first + step]
            span_list, out = gpu.upload_records(part), sums[first : first + step]
            gpu.launch(
                code, "predict", len(part), programs.PREDICT_THREADS, span_list, *shared, out
            )
        return sums, tiles

    def _assign(self, rows: Rows) -> Integers:
        """Write the rows into the host's table, and return the models that have work."""
        models = self._get_models(rows)
        self.table["cursor"][models], self.table["stop"][models] = rows.start, rows.stop
        self.table["first_row"][models] = rows.first_row
        self.table["destination"][models] = rows.destination
        models = self._unfinished(models)
        self.table["status"][models] = RUNNING  # An interrupted call may have left some paused.
        return models

    def _by_type(self, models: Integers) -> list[Integers]:
        """Those of the models that take blocks. Promoted ones run other kernels than the rest."""
        models = models[self.table["takes_blocks"][models] > 0]
        promoted = self.table["promoted"][models].astype(bool)
        return [group for group in (models[~promoted], models[promoted]) if len(group)]

    def _spans(self, rows: Rows) -> NDArray[np.void]:
        models = self._get_models(rows)
        spans = np.empty(len(models), programs.SPAN)
        spans["model"] = models
        spans["start"], spans["stop"], spans["first_row"], spans["destination"] = rows.spans.T
        return spans

    def _spans_with_work(self, rows: Rows) -> NDArray[np.void]:
        spans = self._spans(rows)
        return spans[(spans["start"] < spans["stop"]) & ~self.failed[spans["model"]]]

    def _call(self, samples: Samples, results: Array) -> Array:
        addresses = map(address_of, (*samples, results, *self._transforms))
        sizes = self.specs.n_columns, self.specs.n_outputs, results.shape[1], self._blocks.length
        # The pool mostly gives a stream's next call the same addresses.
        if (record := (*addresses, *sizes)) != self._last_call[0]:
            self._last_call = record, self.gpu.upload_records(np.array([record], programs.CALL))
        return self._last_call[1]
