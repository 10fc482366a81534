"""Inputs for the times after a series' last value."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from gpu_krls.data.columns import free_columns, is_label
from gpu_krls.data.frames import as_pandas
from gpu_krls.data.numbers import numbers_if_any, parse_flags
from gpu_krls.data.panel import Panel
from gpu_krls.data.schema import Schema
from gpu_krls.data.table import Table
from gpu_krls.engines.interface import Integers


def with_empty_targets(y: Any, X: Any, known: Schema | None) -> tuple[Any, Any]:
    """y with NaN for the rows by which X is longer, or with the column that such rows may lack."""
    y, X = as_pandas(y), as_pandas(X)
    if y is None and known and isinstance(X, pd.DataFrame):
        y, X = (X, None) if set(known.id + known.time) & set(map(str, X)) or known.id else (y, X)
    if X is not None and isinstance(y, pd.Series) and isinstance(X, pd.Series | pd.DataFrame):
        return y.reindex(X.index) if len(X) > len(y) and y.index.isin(X.index).all() else y, X
    if X is not None and y is None:
        index = X.index if isinstance(X, pd.Series | pd.DataFrame) else None
        return np.full(len(X), np.nan) if index is None else pd.Series(np.nan, index), X
    if X is not None and np.ndim(y) == 1 and not isinstance(y, pd.Series) and len(X) > len(y):
        return np.r_[y, np.full(len(X) - len(y), np.nan)], X
    if X is not None or known is None or not known.others:
        return y, X
    target = known.targets[0]
    if isinstance(y, Table) and y.find(target) is None and y.find(known.others[0]) is not None:
        return replace(
            y, labels=[*y.labels, target], columns=[*y.columns, np.full(len(y), np.nan)]
        ), X
    if isinstance(y, pd.DataFrame) and target not in y and known.others[0] in y:
        return y.assign(**{target: np.nan}), X
    return y, X


def rows_ahead(panel: Panel) -> Integers:
    """Those after the last value of their series."""
    return np.flatnonzero(panel.counted_ticks() >= panel.spans[1][panel.series])


def columns_known_ahead(table: Table, panel: Panel, horizon: int) -> dict[str, bool]:
    """Unused columns with numbers after a series' end, and if they cover the horizon."""
    schema, ahead = panel.schema, rows_ahead(panel)
    ahead = ahead[panel.counted_ticks()[ahead] < panel.spans[1][panel.series[ahead]] + horizon]
    if not len(ahead) or len(schema.targets) > 1 or schema.across or schema.folded:
        return {}
    assert panel.lines is not None
    rows, found = np.isin(table.lines, panel.lines[ahead]), {}
    has_all_rows = len(ahead) == horizon * len(panel.names)
    taken = table.positions(schema.targets + schema.time + schema.order + schema.id)
    for position in (p for p in free_columns(table, taken) if not is_label(table, p)):
        values: Any = parse_flags(table, position, np.arange(len(table)))
        if table.kind(position) != "text" or np.isnan(values).all():
            values = numbers_if_any(table, position)
        if values is not None and not np.isnan(values[rows]).all():
            found[table.key(position)] = has_all_rows and not np.isnan(values[rows]).any()
    return found
