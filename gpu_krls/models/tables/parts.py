"""The models inside a KRLS: a part for each group of targets, which may have one for each id."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gpu_krls.data.categories import hash_texts
from gpu_krls.data.ids import Ids
from gpu_krls.data.seen_rows import (
    NO_HASHES,
    REMEMBERED_ROWS,
    Hashes,
    latest_hashes,
    row_hashes,
    rows_back,
)
from gpu_krls.engines.arrays import move_like
from gpu_krls.engines.choice import move_engine
from gpu_krls.engines.interface import Array, Floats, Integers
from gpu_krls.interruption import signals_held
from gpu_krls.models.base import portable
from gpu_krls.models.engine_arrays import require
from gpu_krls.models.tables import targets
from gpu_krls.models.tables.backlog import MOST_WAITING_ROWS
from gpu_krls.models.tables.by_id import ById
from gpu_krls.models.tables.defaults import table_settings
from gpu_krls.models.tables.group_updates import update_groups
from gpu_krls.models.tables.seen import count_seen
from gpu_krls.models.tables.single import Single
from gpu_krls.models.tables.uncertainty import combine_spreads, compute_bounds
from gpu_krls.preprocessing.dataset import Dataset
from gpu_krls.storage.migrations import Arrays, Header
from gpu_krls.training.changes import apply_changes, changes_to
from gpu_krls.training.runner import Runner
from gpu_krls.training.scaling import SAMPLE_ROWS
from gpu_krls.training.settings import Params, check_width_count, is_tuned


def _cells(data: Dataset, ids: Ids | None) -> Floats:
    if ids is None:
        return data.labelled_rows()
    present, each = np.unique(ids.indices, return_inverse=True)
    return np.c_[hash_texts([str(ids.names[n]) for n in present])[each], data.labelled_rows()]


@dataclass
class Parts:
    params: Params  # as they were when it started
    groups: list[targets.Group]
    models: list[Any]  # a Single or a ById for each group
    n_rows: int  # These two are not kept up for a lone Single, which has its own.
    hashes: Hashes
    held: Dataset | None = None  # all the rows, while many targets may yet be grouped anew
    n_grouped: int = 0
    unhashed: tuple[Dataset, Ids | None] | None = None  # a fit's last rows, until they are needed

    def __post_init__(self) -> None:
        is_lone = len(self.models) == 1 and self.params["id_col"] is None and self.held is None
        self.lone: Single | None = self.models[0] if is_lone else None

    @classmethod
    def started(
        cls, data: Dataset, ids: Ids | None, params: Params, runner: Runner, whole: bool
    ) -> Self:
        is_weighted = bool((data.weights != 1).any())
        default_settings = table_settings(params, is_weighted)
        feature_count = data.X.shape[1]
        check_width_count(default_settings["width"], feature_count)
        if params["series_settings"] and ids is None:
            raise ValueError("series_settings needs id_col")
        groups = targets.groups_of(data, params, runner)
        tables = [
            (outputs, table_settings({**params, **own}, is_weighted)) for outputs, own in groups
        ]
        for _, settings in tables:
            check_width_count(settings["width"], feature_count)
        models: list[Any] = []
        has_own_models = targets.has_own_models(data.Y.shape[1], params)
        if ids is not None:
            models = [ById({**params, **own}, data.categories) for _, own in groups]
            update_groups(models, [data.of_outputs(outputs) for outputs, _ in groups], ids, runner)
        elif has_own_models:
            models = Single.fit(data, tables, runner, whole)
        else:  # These groups differ in their number of outputs, so no engine can hold two.
            for outputs, settings in tables:
                rows = targets.filled(targets.rows_for(data, outputs, settings), settings, runner)
                models += Single.fit(rows, [(np.arange(len(outputs)), settings)], runner, whole)
        may_regroup = is_tuned(default_settings) and not has_own_models and len(data) < SAMPLE_ROWS
        held = data.take(np.arange(len(data))) if may_regroup else None
        latest = np.arange(len(data))[-REMEMBERED_ROWS:]
        unhashed = data.take(latest), ids and ids._replace(indices=ids.indices[latest])
        return cls(params, groups, models, len(data), NO_HASHES, held, len(data), unhashed)

    def download_rows(self) -> None:
        """Bring the rows that a fit has retained to the host, where updates and saves need them."""
        if self.unhashed is None:
            return
        data, ids = self.unhashed
        for model in self.models:
            model.download_rows()
        self.held = self.held and self.held.to_host()
        self.hashes = latest_hashes(NO_HASHES, _cells(data.to_host(), ids))
        if self.lone:
            self.lone.backlog = self.lone.backlog._replace(hashes=self.hashes)
        self.unhashed = None

    @property
    def samples_seen(self) -> int:
        return self.lone.n_rows if self.lone else self.n_rows

    @property
    def n_outputs(self) -> int:
        return sum(len(outputs) for outputs, _ in self.groups)

    @property
    def outliers(self) -> Integers:
        return np.unique(np.concatenate([one.outliers for one in self.models]))

    def learned_settings(self, *names: Any) -> dict[str, Any]:
        each = [one.learned_settings(*names) for one in self.models]
        if len(each) == 1:
            return each[0]
        by_target, first = [each[0]] * self.n_outputs, dict(each[0])
        first.pop("series_settings", None)
        for (outputs, _), own in zip(self.groups, each, strict=True):
            own.pop("id_col", None)
            for output in outputs:
                by_target[output] = own
        return first | {"target_settings": by_target}

    def follow(self, params: Params) -> None:
        """Take on the settings that have changed, or refuse them all."""
        owns = [self.params, *(own for _, own in self.groups)]
        by_id = (one for own in owns for one in (own.get("series_settings") or {}).values())
        if changes := changes_to(params, portable(self.params), [*owns[1:], *by_id]):
            table_settings(params)
            # Only the limit can be refused by an engine, and then by the fullest.
            for model in sorted(self.models, key=lambda one: -one.engine.dictionary_size.max()):
                apply_changes(model.engine, changes)
                model.note(changes)
            self.params = {**self.params, **{name: params[name] for name in changes}}

    def updated(self, data: Dataset, ids: Ids | None, runner: Runner) -> Self:
        """Several parts learn all the rows or none. So a long call is made on copies."""
        if self.lone:
            self.lone.go_on(targets.rows_for(data, slice(None), self.lone.settings), None, runner)
            return self
        held = self.held and self.held.followed_by(data)
        if held and len(held) >= min(2 * self.n_grouped, SAMPLE_ROWS):
            return self.started(held, None, self.params, runner, False)
        if ids is not None:
            earlier_count = self.models[0].n_rows
            tables = [data.of_outputs(outputs) for outputs, _ in self.groups]
            try:
                update_groups(self.models, tables, ids, runner)
            finally:
                if self.models[0].n_rows > earlier_count:
                    self._count_rows(data, ids)
            return self
        is_long = len(data) > MOST_WAITING_ROWS and len(self.models) > 1
        later = copy.deepcopy(self.exported()) if is_long else self
        with signals_held() if len(self.models) > 1 and not is_long else nullcontext():
            for (outputs, _), model in zip(later.groups, later.models, strict=True):
                if len(own := targets.rows_for(data, outputs, model.settings)):
                    is_plain = model.encoding.is_plain and (own.weights == 1).all()
                    is_finite = is_plain and not np.isnan(own.X.sum() + own.Y.sum())
                    if not (is_finite and model.learn_routine(own.X, own.Y)):
                        model.go_on(own, None, runner)
            later.held = held
            later._count_rows(data, None)
        return later

    def _count_rows(self, data: Dataset, ids: Ids | None) -> None:
        self.n_rows += len(data)
        self.hashes = latest_hashes(self.hashes, _cells(data, ids))

    def update_profiles(self) -> None:
        """A profile is fitted when it is first needed, but before its model learns further rows."""
        for model in self.models:
            model.update_profiles()

    def predict(
        self, X: Array, ids: Ids | None, with_std: bool, noise: bool, level: float | None = None
    ) -> list[Array]:
        """Return the predictions, and perhaps their standard deviations, where `X` lies.

        With `with_std` and a `level`, this returns the lower and the upper bounds instead.
        """
        results = []
        for model in self.models:
            arrays = model.predict(X, ids, with_std, noise)
            if with_std:
                mean, std = arrays
                models = model.locate_models(X, ids)
                profiles = model.update_profiles()
                spreads = model.uncertainty.compute_spreads(X, models, mean, std, profiles)
                arrays = [mean, combine_spreads(*spreads)]
                if level is not None:
                    arrays = compute_bounds(mean, spreads, profiles, models, level)
            results.append(arrays)
        if len(results) == 1:
            return results[0]
        order = np.argsort(np.concatenate([outputs for outputs, _ in self.groups]))
        by_kind = (np.concatenate(arrays, axis=1) for arrays in zip(*results, strict=True))
        return [values.take(move_like(order, values), axis=1) for values in by_kind]

    def select_ids(self, id_indices: Integers) -> Self:
        """Return a copy that has only these ids."""
        self.download_rows()
        self.update_profiles()
        return replace(self, models=[model.select_ids(id_indices) for model in self.models])

    def copy_to_cpu(self) -> Self:
        """Return a copy that can predict, whose engines are on the CPU."""
        models = [replace(model, engine=move_engine(model.engine, "cpu")) for model in self.models]
        for model in models:
            model.local = model.local and model.local.move_to_device("cpu")
        return replace(self, models=models)

    def count_seen(self, data: Dataset, ids: Ids | None, n_elsewhere: int) -> int:
        self.download_rows()
        if self.lone:
            stream, hashes, *_ = self.lone.caught_up()
            return count_seen(data, hashes, stream, self.lone.engine, n_elsewhere)
        cells, n_forgotten = _cells(data, ids), self.n_rows - len(self.hashes)
        back = rows_back(
            self.hashes, row_hashes(cells), n_forgotten=n_forgotten, n_cells=len(cells.T)
        )
        return min(back, len(data))

    def exported(self) -> Self:
        self.download_rows()
        return replace(self, models=[one.exported() for one in self.models])

    def contents(self) -> tuple[Header, Arrays]:
        """A lone model's are its own."""
        self.download_rows()
        if self.lone and not self.groups[0][1]:
            return self.lone.contents()
        headers, arrays = [], {"row_hashes": self.hashes}
        for number, ((outputs, own), model) in enumerate(
            zip(self.groups, self.models, strict=True)
        ):
            header, held = model.contents()
            headers.append(header | {"outputs": outputs, "own": own})
            arrays |= {f"part{number}/{name}": values for name, values in held.items()}
        if self.held is not None:
            arrays |= {f"held_{name}": getattr(self.held, name) for name in ("X", "Y", "weights")}
        return {"parts": headers, "n_rows": self.n_rows, "n_grouped": self.n_grouped}, arrays

    @classmethod
    def from_contents(
        cls, params: Params, header: Header, arrays: Arrays, machine: Header, categories: tuple
    ) -> Self:
        if "parts" not in header:
            lone = Single.from_contents(table_settings(params), header, arrays, machine, categories)
            return cls(params, [(np.arange(lone.engine.specs.n_outputs), {})], [lone], 0, NO_HASHES)
        groups, models, held = list[targets.Group](), list[Any](), None
        for number, part in enumerate(header["parts"]):
            prefix, own = f"part{number}/", {**params, **part["own"]}
            its = {n.removeprefix(prefix): a for n, a in arrays.items() if n.startswith(prefix)}
            if params["id_col"] is None:
                models.append(
                    Single.from_contents(table_settings(own), part, its, machine, categories)
                )
            else:
                models.append(ById.from_contents(own, part, its, machine, categories))
            groups.append((np.array(part["outputs"], np.int64), part["own"]))
            require(len(groups[-1][0]) == models[-1].engine.specs.n_outputs, "a part's outputs")
        outputs = np.sort(np.concatenate([outputs for outputs, _ in groups]))
        require((outputs == np.arange(len(outputs))).all(), "the parts' outputs")
        if "held_X" in arrays:
            held = Dataset(arrays["held_X"], arrays["held_Y"], arrays["held_weights"], categories)
        hashes = arrays["row_hashes"].astype(np.uint64)
        return cls(params, groups, models, header["n_rows"], hashes, held, header["n_grouped"])
