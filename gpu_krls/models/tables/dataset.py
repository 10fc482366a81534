"""Check the arguments of a table's `fit` and `predict`, and read them as numbers."""

from collections.abc import Callable
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import scipy
from numpy.typing import ArrayLike

from gpu_krls.data.categories import level_codes
from gpu_krls.data.containers import (
    TEMPORAL_TYPES,
    as_feature_table,
    contains_types,
    has_named_fields,
)
from gpu_krls.data.feature_types import Inference
from gpu_krls.data.features import NUMBERS, create_feature_table, infer_frame_schema, read_frame
from gpu_krls.data.frames import as_pandas, is_numeric_dtype
from gpu_krls.data.ids import IdIndex, Ids, locate_id_columns
from gpu_krls.data.schema import Schema
from gpu_krls.data.table import Table
from gpu_krls.engines.arrays import move_like, select_device
from gpu_krls.engines.interface import Array, Floats, Integers
from gpu_krls.preprocessing.dataset import Dataset
from gpu_krls.preprocessing.encoding import Encoding
from gpu_krls.text import quoted_list, warn
from gpu_krls.training.arrays import (
    check_finite,
    gpu_of,
    is_finite,
    is_float_array,
    numbers,
    on_host,
)


def is_ready(values: Any, *shape: int) -> bool:
    """Whether it is an array of this shape that needs no conversion and has no fault."""
    return is_float_array(values) and values.shape == shape and is_finite(values)


def _holds_times(values: Any) -> bool:
    """A cast to float would give raw counts of their unit, and −9.2e18 for NaT."""
    if isinstance(values, pd.DataFrame):
        return any(_holds_times(values.iloc[:, n]) for n in _find_non_numeric(values))
    array = np.asarray(values)
    return array.dtype.kind in "mM" or contains_types(array, TEMPORAL_TYPES)


def _find_non_numeric(frame: pd.DataFrame) -> list[int]:
    return [position for position, dtype in enumerate(frame.dtypes) if not is_numeric_dtype(dtype)]


def _array(name: str, values: Any, **options: Any) -> Floats:
    from sklearn.utils.validation import check_array  # Plain arrays need not wait for its import.

    if scipy.sparse.issparse(values := on_host(values)):
        values = values.toarray()  # The dictionary is dense in any case.
    if _holds_times(values):
        raise ValueError(
            f"{name} holds dates or durations, and must hold numbers. Divide durations by a unit, "
            f"as in {name} / np.timedelta64(1, 'D')."
        )
    if np.ma.is_masked(values):
        values = np.ma.filled(np.ma.asarray(values, float), np.nan)
    return check_array(
        values, dtype=np.float64, ensure_all_finite=False, input_name=name, **options
    )


def finite_array(name: str, values: Any) -> Floats:
    array = _array(name, values, ensure_2d=False)
    check_finite(name, array.reshape(len(array), -1))
    return array


def split_ids(X: Any, id_col: Any, known: IdIndex) -> tuple[Any, Ids | None]:
    """Return the features and the ids of an `X` from `as_feature_table`."""
    if id_col is None:
        return X, None
    table = _read_device_table(X) if gpu_of(X) else None
    if table is None:
        table = pd.DataFrame(on_host(X))
    is_frame = isinstance(table, pd.DataFrame)
    labels = table.columns.tolist() if is_frame else [*range(table.shape[1])]
    positions = locate_id_columns(labels, id_col)
    others = np.delete(np.arange(len(labels)), positions)
    if is_frame:
        return table.iloc[:, others], known.look_up([table.iloc[:, p] for p in positions])
    with select_device(table):
        ids = known.look_up([on_host(table[:, position]) for position in positions])
        return table.take(move_like(others, table), axis=1), ids


def infer_inputs(X: Any, y: Any) -> tuple[Floats, Schema, Table | None, Inference]:
    """Decide how the columns of a fit's `X` are read, and read them.

    `X` is from `as_feature_table`. It gets a table, and a schema of its own, only if some column is
    empty or does not hold numbers.
    """
    is_frame = isinstance(X, pd.DataFrame) and len(X) > 0
    if not (is_frame and (_find_non_numeric(X) or X.loc[:, X.iloc[0].isna()].isna().all().any())):
        return *check_inputs(X, NUMBERS), None, Inference()
    table = create_feature_table(X)
    schema, inference = infer_frame_schema(X, table, check_targets(y, len(X)).reshape(len(X), -1))
    inference.emit_warnings()
    return *read_frame(X, table, schema), table, inference


def check_inputs(X: Any, schema: Schema) -> tuple[Floats, Schema]:
    """Read an `X` from `as_feature_table`. The schema gains any new levels."""
    is_mixed = isinstance(X, pd.DataFrame) and _find_non_numeric(X)
    if (is_mixed and len(X)) or schema.categories or schema.dates or schema.missing:
        frame = pd.DataFrame(on_host(X))
        return read_frame(frame, create_feature_table(frame), schema)
    inputs = _read_device_table(X) if gpu_of(X) else None
    inputs = np.ascontiguousarray(_array("X", X)) if inputs is None else inputs
    with select_device(inputs):
        if on_host(np.isinf(inputs).any()):
            row = on_host(np.isinf(inputs).any(axis=1)).argmax()
            raise ValueError(f"X has infinity in row {row}")
    return inputs, schema


def _read_device_table(X: Any) -> Array | None:
    """None if its shape is wrong, which the checks on the host then name."""
    table = numbers("X", X)
    return table if table.ndim == 2 and table.size else None


def warn_of_levels(
    encoding: Encoding, X: Floats, schema: Schema, owners: Integers | None = None
) -> None:
    for feature in categories_of(schema):
        if len(unknown := X[~encoding.is_known(feature, X[:, feature], owners), feature]):
            name = schema.others[feature]
            levels = schema.categories[name]
            is_unknown = np.isin(level_codes(levels, schema.respellings.get(name, ())), unknown)
            if named := [level for level in compress(levels, is_unknown) if level]:
                whose = "the model" if owners is None else "that id's model"
                warn(
                    f"Column {name!r} has {quoted_list(named)}, which {whose} was not made with. "
                    "Such a row counts as of no category."
                )


def categories_of(schema: Schema) -> tuple[int, ...]:
    return tuple(n for n, name in enumerate(schema.others) if name in schema.categories)


def check_targets(y: ArrayLike | None, n_rows: int) -> Floats:
    if y is None:
        raise ValueError("KRLS requires y to be passed, but the target y is None")
    y = as_feature_table(y, argument="y") if has_named_fields(y) else y
    try:
        targets = _array("y", [y] if np.isscalar(y) else y, ensure_2d=False)
    except ValueError as error:
        frame = as_pandas(y)
        if isinstance(frame, pd.DataFrame) and len(text := frame.select_dtypes(exclude="number").T):
            raise ValueError(f"target {text.index[0]!r} must hold numbers: {error}") from None
        raise
    columns = targets.reshape(len(targets), -1)
    # Among several targets, NaN is a gap.
    check_finite("y", np.where(np.isnan(columns), 0, columns) if columns.shape[1] > 1 else columns)
    if len(targets) != n_rows:
        raise ValueError(f"X has {n_rows} rows, but y has {len(targets)}")
    return targets


def get_target_names(y: Any) -> list[str]:
    """Return the names of the targets' columns or fields, if they have any."""
    y = as_feature_table(y, argument="y") if has_named_fields(y) else as_pandas(y)
    return [*map(str, y.columns)] if isinstance(y, pd.DataFrame) else []


def align_targets(y: Any, fit_names: list[str]) -> Any:
    """Put named targets in the order of the fit. Those without names go by position."""
    names = get_target_names(y)
    if names == fit_names or not (names and fit_names):
        return y
    if sorted(names) == sorted(set(fit_names)):
        return as_feature_table(y, argument="y").iloc[:, [*map(names.index, fit_names)]]
    if [*map(str, range(len(names)))] in (names, fit_names):  # as pandas numbers unnamed columns
        return y
    raise ValueError(
        f"y has the targets {quoted_list(names)}, but the model has {quoted_list(fit_names)}. "
        "Rename them, or give an array in the model's order."
    )


def mean_score(score: Callable[..., float], y: Any, predictions: Floats) -> float:
    """`score` takes some rows, their targets and their predictions. Gaps are left out."""
    truth = check_targets(y, len(predictions))
    if not (is_gap := np.isnan(truth)).any():
        return score(np.arange(len(truth)), truth, predictions)
    each = ((np.flatnonzero(~own), n) for n, own in enumerate(is_gap.T) if not own.all())
    return float(np.mean([score(rows, truth[rows, n], predictions[rows, n]) for rows, n in each]))


def check_weights(sample_weight: ArrayLike | None, n_rows: int) -> Floats:
    if sample_weight is None:
        return np.ones(n_rows)
    given = np.full(n_rows, sample_weight) if np.isscalar(sample_weight) else sample_weight
    weights = finite_array("sample_weight", given)
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight must have the shape ({n_rows},), not {weights.shape}")
    if (weights < 0).any():
        raise ValueError(f"sample_weight is negative in row {np.argmax(weights < 0)}")
    return weights


def labelled(
    inputs: Floats, schema: Schema, y: ArrayLike | None, sample_weight: ArrayLike | None = None
) -> tuple[Dataset, tuple[int, ...]]:
    """What `check_inputs` gave, with its targets. Also the shape of one row's target."""
    targets, weights = check_targets(y, len(inputs)), check_weights(sample_weight, len(inputs))
    data = Dataset(inputs, targets.reshape(len(targets), -1), weights, categories_of(schema))
    return data, targets.shape[1:]
