"""A regression's rows, from a table."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpu_krls.data.categories import read_levels
from gpu_krls.data.cells import MISSING_WORDS
from gpu_krls.data.codes import as_missing
from gpu_krls.data.columns import (
    feature_columns,
    free_columns,
    is_identifier,
    left_out,
    means,
    named_columns,
)
from gpu_krls.data.features import read_features
from gpu_krls.data.labels import read_labels
from gpu_krls.data.numbers import holds_numbers, read_numbers
from gpu_krls.data.quantities import read_quantity
from gpu_krls.data.schema import Reading, Schema
from gpu_krls.data.table import Table, folded
from gpu_krls.engines.interface import Floats, Integers

_QUANTILES = np.linspace(0, 1, 21)


@dataclass(frozen=True)
class LabelledRows:
    """Those that have a target."""

    X: pd.DataFrame
    y: Any  # a Series, or a frame of several targets
    lines: Integers
    n_incomplete: int
    schema: Schema
    weights: Floats | None = None

    def take(self, rows: Any) -> Self:
        weights = None if self.weights is None else self.weights[rows]
        X, y = self.X.iloc[rows], self.y.iloc[rows]
        return replace(self, X=X, y=y, lines=self.lines[rows], weights=weights)


def read_groups(table: Table, columns: Any, rows: LabelledRows) -> Integers:
    """Return the group of each of `rows`: an index for each combination of these columns' cells."""
    table = table.take(np.isin(table.lines, rows.lines))
    levels = {}
    for position in table.positions(columns):
        levels[position] = read_levels(table, position, rows.schema.missing)
        if (is_empty := table.text(position).to_numpy(zero_copy_only=False) == "").any():
            raise ValueError(f"{table.place(int(is_empty.argmax()), position)}: the group is empty")
    return pd.DataFrame(levels).groupby([*levels], observed=True).ngroup().to_numpy()


def _read_weights(table: Table, schema: Schema, name: str) -> Floats:
    if (position := table.find(name)) is None:
        raise ValueError(
            f"{table.source} has no column {name!r}, which holds the model's sample weights"
        )
    weights = read_quantity(table, schema, position, name)
    if (is_invalid := ~(weights >= 0)).any():
        place = table.place(int(is_invalid.argmax()), position)
        raise ValueError(f"{place}: a weight must be a number of at least 0")
    return weights


def read_rows(table: Table, schema: Schema, classes: NDArray | None = None) -> LabelledRows:
    """`classes` are those of a classifier that has been fitted."""
    targets = {
        name: read_labels(table, table.position(name), schema.missing, classes)
        if schema.has_labels
        else read_quantity(table, schema, table.position(name), name)
        for name in schema.targets
    }
    Y, (X, schema) = pd.DataFrame(targets), read_features(table, schema)
    complete = Y.notna().any(axis=1).to_numpy()
    X, Y = X[complete], Y[complete]
    for name in schema.id:
        if len(blank := X.index[X[name] == ""]):
            raise ValueError(f"{table.place(blank[0], table.position(name))}: the id is empty")
    if not schema.quantiles:
        both = pd.concat([X.select_dtypes(float), Y.select_dtypes(float)], axis=1).dropna(
            axis=1, how="all"
        )
        quantiles = {name: np.nanquantile(both[name], _QUANTILES).tolist() for name in both}
        schema = replace(schema, quantiles=quantiles)
    y = Y if len(schema.targets) > 1 else Y[schema.targets[0]]
    y = y.infer_objects()
    weights = None
    if schema.weights is not None and complete.any():
        weights = _read_weights(table.take(complete), schema, schema.weights)
    return LabelledRows(X, y, table.lines[complete], int((~complete).sum()), schema, weights)


def _classes(table: Table, position: int, missing: list[str]) -> tuple[NDArray, NDArray[np.bool_]]:
    """Each row's class, and whether it has one."""
    if holds_numbers(table, position):
        values = read_numbers(table, position, missing)
        return values, ~np.isnan(values)
    words = np.array([*map(folded, table.text(position).to_pylist())])
    return words, ~np.isin(words, [*MISSING_WORDS, *map(folded, missing)])


def read_classified(table: Table, reading: Reading) -> LabelledRows:
    """Features of numbers, by default all but identifiers, and a column of classes."""
    target, missing = table.position(reading.target_col), as_missing(reading.missing)
    if reading.features is None or means(table, reading.features, "all"):
        ids = [p for p in free_columns(table, [target]) if is_identifier(table, p)]
        left_out(table, ids, "looks like an identifier")
        columns = feature_columns(table, [target, *ids], with_categories=False)
    else:
        columns = named_columns(table, reading.features, [target])
    schema = Schema([table.key(target)], list(map(table.key, columns)), True, missing=missing)
    X, (y, known) = read_features(table, schema)[0], _classes(table, target, missing)
    complete = known & X.notna().all(axis=1).to_numpy()
    return LabelledRows(
        X[complete], y[complete], table.lines[complete], int((~complete).sum()), schema
    )
