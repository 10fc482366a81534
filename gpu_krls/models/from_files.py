"""A file's rows for a model that has learned already, read as its own data was."""

from dataclasses import asdict, dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from gpu_krls.data.codes import as_missing
from gpu_krls.data.columns import free_columns, numbers_rows
from gpu_krls.data.features import create_numeric_schema, read_features
from gpu_krls.data.files import read_table
from gpu_krls.data.files.total_rows import LABEL
from gpu_krls.data.ids import list_id_columns
from gpu_krls.data.panel import Panel
from gpu_krls.data.samples import LabelledRows, read_rows
from gpu_krls.data.schema import Reading, Schema, schema_again
from gpu_krls.data.seen_rows import UnsureError, cell_hashes, rows_back, unsure
from gpu_krls.data.table import FileOptions, Table, folded
from gpu_krls.engines.interface import Integers
from gpu_krls.models.classifier import BaseKRLSClassifier
from gpu_krls.models.forecaster import BaseForecaster
from gpu_krls.models.krls import BaseKRLS
from gpu_krls.models.series_model import SeriesModel
from gpu_krls.models.table_model import TableModel
from gpu_krls.text import counted, option, warn

SavedModel: TypeAlias = BaseKRLS | BaseKRLSClassifier | SeriesModel


@dataclass(frozen=True)
class Intake:
    n_learned: int  # samples
    understood: str
    wild_lines: Integers  # those left out as mistakes
    panel: Panel | None = None


def _given(options: Any) -> dict[str, Any]:
    return {name: value for name, value in asdict(options).items() if value is not None}


def read_file_for(model: TableModel | SeriesModel, file: str, options: FileOptions) -> Table:
    """With the options of the model's own file, unless others are given."""
    saved = (model.schema_ and model.schema_.file) or FileOptions()
    known = [*model.schema_.categories.values()] if model.schema_ else []
    known += [np.ravel(model.names_).tolist()] if isinstance(model, SeriesModel) else []
    names = [folded(str(name)) for own in known for name in own if LABEL.fullmatch(str(name))]
    table = read_table(file, replace(replace(saved, decimal=None, names=names), **_given(options)))
    columns = model.schema_.columns if model.schema_ else []
    if not table.has_header and len(columns) == len(table.names) and table.names != columns:
        table = replace(table, labels=list(columns), has_header=True)
    return replace(table, usual_decimal=table.usual_decimal or saved.decimal)


def _regression_schema(model: TableModel, table: Table, reading: Reading) -> Schema:
    if reading.id_col is not None and model.id_col is None:
        raise ValueError(f"the model was made without {option('id_col')}")
    id_count = len(list_id_columns(model.id_col))
    if reading.id_col is not None and len(table.positions(reading.id_col)) != id_count:
        raise ValueError(f"{option('id_col')} must name {counted(id_count, 'column')}, as at first")
    if reading.id_col is not None and isinstance(model.id_col, list):
        id_names = {table.key(position) for position in table.positions(reading.id_col)}
        if id_names == {*model.id_col}:  # The model's own columns are matched by name.
            reading = replace(reading, id_col=model.id_col)
    if model.schema_ and model.schema_.targets:
        schema = schema_again(table, reading, model.schema_)
        return replace(schema, targets=_order_targets(schema.targets, model.schema_.targets))
    # The model was made in Python, so the file has to say what its columns are.
    targets = [] if reading.target_col is None else table.positions(reading.target_col)
    rest = [p for p in free_columns(table, targets) if not numbers_rows(table, p)]
    names = list(getattr(model, "feature_names_in_", map(table.key, rest)))
    id_positions = _locate_ids(model)
    features = [name for position, name in enumerate(names) if position not in id_positions]
    ids = [names[position] for position in id_positions]
    if reading.id_col is not None:
        ids = [*map(table.key, table.positions(reading.id_col))]
    known = model.schema_ or create_numeric_schema(features)
    return replace(
        known,
        targets=_order_targets([*map(table.key, targets)], model._target_names),
        id=ids,
        missing=as_missing(reading.missing),
        date_format=reading.date_format,
    )


def _order_targets(names: list[str], fit_names: list[str]) -> list[str]:
    """Targets are matched by name. New names take the remaining outputs, in the order given."""
    by_text = {folded(name): name for name in names}
    matches = [name if name in names else by_text.get(folded(name)) for name in fit_names]
    renamed = [name for name in names if name not in matches]
    if matches.count(None) != len(renamed) or len(names) != len(fit_names):
        return names
    return [match or renamed.pop(0) for match in matches]


def _locate_ids(model: TableModel) -> list[int]:
    names = [*getattr(model, "feature_names_in_", range(model.n_features_in_))]
    return [*map(names.index, list_id_columns(model.id_col))]


def _as_model_takes(model: TableModel, X: pd.DataFrame) -> pd.DataFrame:
    """`X` has any id columns first."""
    if positions := _locate_ids(model):
        X = X.iloc[:, np.argsort(np.r_[positions, np.delete(np.arange(X.shape[1]), positions)])]
    return X.set_axis(getattr(model, "feature_names_in_", range(X.shape[1])), axis=1)


def rows_for(model: TableModel, table: Table, reading: Reading) -> LabelledRows:
    schema = _regression_schema(model, table, reading)
    if not schema.targets:
        raise ValueError(f"say which column the model predicts with {option('target_col')}")
    classes = getattr(model, "classes_", None)
    return read_rows(table, replace(schema, has_labels=classes is not None), classes)


def predictions_for(
    model: BaseKRLS | BaseKRLSClassifier, table: Table, reading: Reading, level: float | None
) -> pd.DataFrame:
    """A row for each of the table's, with its line. With a level it has bounds too."""
    schema = _regression_schema(model, table, reading)
    X = _as_model_takes(model, read_features(table, schema)[0])
    if isinstance(model, BaseKRLSClassifier):
        if level is not None:
            raise ValueError(f"{option('level')} is for a regression, and this model classifies")
        probabilities = model.predict_proba(X)
        result = pd.DataFrame(probabilities, columns=[f"probability {c}" for c in model.classes_])
        result.insert(0, "prediction", model.classes_[probabilities.argmax(axis=1)])
        result.insert(0, "line", table.lines)
        return result
    if level is None:
        found = {"prediction": model.predict(X)}
    else:
        if not model.specs_.has_deviations:
            raise ValueError(
                f"{option('level')} needs method tracker, extended, or ald with a penalty"
            )
        lower, upper = model.predict_interval(X, level)
        found = {"prediction": model.predict(X), "lower": lower, "upper": upper}
    n_outputs = found["prediction"].size // len(X)
    labels = schema.targets if len(schema.targets) == n_outputs else range(1, n_outputs + 1)
    columns = {"line": table.lines}
    for output, label in enumerate(labels):
        for name, values in found.items():
            columns[name + f" {label}" * (n_outputs > 1)] = values.reshape(len(X), -1)[:, output]
    return pd.DataFrame(columns)


def _count_seen_as_cells(model: TableModel | BaseForecaster, table: Table) -> int:
    """The first rows, that the model had learned when it was saved in format 1."""
    if not len(model.cell_hashes_):
        return 0
    try:
        back = rows_back(model.cell_hashes_, cell_hashes(table), n_cells=len(table.names))
    except UnsureError as error:
        raise _unsure(table, table.lines[error.args[0]]) from None
    return min(back, len(table))


def _unsure(table: Table, line: int) -> ValueError:
    return unsure(f"{table.source}, line {line}", option("all_new", True))


def _regression_intake(
    model: BaseKRLS | BaseKRLSClassifier, table: Table, reading: Reading, all_new: bool
) -> Intake:
    rows = rows_for(model, table, reading)
    understood = f"{table.source}: {counted(len(table), 'row')}"
    if rows.n_incomplete:
        warn(f"Rows that lack a target are left out ({rows.n_incomplete:,} in all).")
    if not all_new:
        rows = rows.take(~np.isin(rows.lines, table.lines[: _count_seen_as_cells(model, table)]))
        try:
            rows = rows.take(
                slice(
                    model.count_seen(_as_model_takes(model, rows.X), rows.y.to_numpy())
                    if len(rows.X)
                    else 0,
                    None,
                )
            )
        except UnsureError as error:
            raise _unsure(table, rows.lines[error.args[0]]) from None
    before = model.samples_seen_
    if len(rows.X):
        model._first_rows = None  # The file has been read by the schema as it stands.
        model.partial_fit(
            _as_model_takes(model, rows.X), rows.y.to_numpy(), sample_weight=rows.weights
        )
    date_format = model.schema_.date_format if model.schema_ else None  # An option is for one file.
    file = rows.schema.file or table.options
    model.schema_ = replace(rows.schema, file=file, date_format=date_format)
    wild = model.outliers_[model.outliers_ >= before] - before
    return Intake(len(rows.X) - len(wild), understood, rows.lines[wild])


def take_in(model: SavedModel, table: Table, reading: Reading, all_new: bool) -> Intake:
    """Learn the rows that the model has not seen."""
    if not isinstance(model, SeriesModel):
        return _regression_intake(model, table, reading, all_new)
    given, before = _given(reading), model.samples_seen_
    panel = model.read(table, **given)
    try:
        is_old = (
            isinstance(model, BaseForecaster)
            and not all_new
            and _count_seen_as_cells(model, table) == len(table)
        )
    except ValueError:  # The series' own values may tell.
        is_old = False
    if not is_old:
        model.update(panel, all_new=all_new, **given)
    n_learned = max(int(np.sum(model.samples_seen_) - np.sum(before)), 0)  # It may start afresh.
    return Intake(n_learned, f"{table.source}: {panel.describe()}", np.empty(0, np.int64), panel)
