"""Which columns play which part: found once, saved with the model, and used to read again."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from gpu_krls.data import across
from gpu_krls.data.cells import names_an_id
from gpu_krls.data.codes import as_missing
from gpu_krls.data.columns import (
    feature_columns,
    free_columns,
    means,
    named_columns,
    series_columns,
)
from gpu_krls.data.dates import is_spreadsheet_date
from gpu_krls.data.feature_types import infer_feature_types
from gpu_krls.data.labels import encode_labels, find_classes, read_labels
from gpu_krls.data.numbers import (
    NumberFormat,
    holds_numbers,
    infer_number_format,
    numbers_if_any,
    parse_numbers,
    table_mark,
)
from gpu_krls.data.row_order import backward_labels
from gpu_krls.data.table import FileOptions, Table
from gpu_krls.data.time_columns import find_time_columns, gives_only_order, holds_dates
from gpu_krls.engines.interface import Floats
from gpu_krls.text import option, quoted_list

_FEW_CLASSES = 20


@dataclass(frozen=True)
class Reading:
    """What the user says of the data. None is found from it. A column may be a list of them."""

    target_col: Any = None
    time_col: Any = None
    id_col: Any = None
    inputs: Any = None
    features: Any = None  # With these it is a regression.
    categories: Any = None
    groups: Any = None
    weights: Any = None
    classify: bool | None = None  # A target of text implies it.
    missing: Any = None
    date_format: str | None = None
    freq: Any = None
    repeats: str | None = None
    absent: str | None = None
    max_gap: int | None = None

    def __post_init__(self) -> None:
        for name, choices in ("repeats", ("sum", "mean", "last")), ("absent", ("zero", "missing")):
            if (value := getattr(self, name)) is not None and value not in choices:
                raise ValueError(f"{option(name)} is one of {quoted_list(choices)}, not {value!r}")


@dataclass(frozen=True)
class Schema:
    """Columns are given by name, or by number where a name is not their own."""

    targets: list[str]
    others: list[str] = field(default_factory=list)  # features, or a forecast's inputs
    is_regression: bool = False
    time: list[str] = field(default_factory=list)
    order: list[str] = field(default_factory=list)  # times that give an order, but no spacing
    id: list[str] = field(default_factory=list)
    across: bool = False  # The times are across the top, and each row is a series.
    folded: bool = False  # Months or hours are across the top, and all rows are one series.
    missing: list[str] = field(default_factory=list)
    categories: dict[str, list[str]] = field(default_factory=dict)  # a feature's levels
    respellings: dict[str, list[str]] = field(default_factory=dict)  # see `level_codes`
    declared: list[str] = field(default_factory=list)  # features that had a categorical dtype
    dates: dict[str, str | None] = field(default_factory=dict)  # a feature's format, if any
    first_years: dict[str, int | None] = field(default_factory=dict)  # see `DateFormat`
    units: dict[str, str] = field(default_factory=dict)  # These two are a `NumberFormat`.
    decimals: dict[str, str | None] = field(default_factory=dict)
    text_columns: list[str] = field(default_factory=list)  # features that were text or empty
    has_labels: bool = False  # Its one target holds classes.
    weights: str | None = None  # the column of a regression's sample weights
    date_format: str | None = None  # preferred, where two would fit
    date_parts: list[str] = field(default_factory=list)
    quantiles: dict[str, list[float]] = field(default_factory=dict)  # of a regression's columns
    file: FileOptions | None = None  # if it was read from one
    columns: list[str] = field(default_factory=list)  # that file's, for later ones with no header

    def record(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        file = record.get("file")
        return replace(cls(**record), file=None if file is None else FileOptions(**file))


def _keys(table: Table, positions: Sequence[int]) -> list[str]:
    return [table.key(position) for position in positions]


def _has(table: Table, names: Sequence[str]) -> bool:
    return bool(names) and all(table.find(name) is not None for name in names)


def _named_targets(table: Table, reading: Reading) -> list[int]:
    if reading.target_col is None or means(table, reading.target_col, "all"):
        return []
    return named_columns(table, reading.target_col, [])


def _only_target(table: Table, taken: Sequence[int]) -> list[int]:
    found = table.find("y")
    if found is not None and found not in taken:
        return [found]
    targets = series_columns(table, taken, is_told=False)
    if len(targets) > 1:
        raise ValueError(
            f"say which column to predict with {option('target_col')}: "
            f"{quoted_list(table.names, 30)}"
        )
    return targets


def _regression_schema(table: Table, reading: Reading) -> Schema:
    takes_all = means(table, reading.features, "all")
    ids = table.positions(reading.id_col) if reading.id_col else []
    groups = table.positions(reading.groups) if reading.groups else []
    weights = named_columns(table, reading.weights, ids + groups) if reading.weights else []
    if len(weights) > 1:
        raise ValueError("--weights is one column")
    named_targets = _named_targets(table, reading)
    if weights and weights[0] in named_targets:
        raise ValueError(f"column {table.names[weights[0]]!r} is named twice")
    features = [] if takes_all else named_columns(table, reading.features, ids + named_targets)
    taken = ids + groups + weights
    if means(table, reading.target_col, "all"):
        targets = series_columns(table, taken + features)
    else:
        targets = named_targets or _only_target(table, taken + features)
    named = table.positions(reading.categories) if reading.categories else []
    if takes_all:
        rest = feature_columns(table, taken + targets + named, True, bool(named))
        features = sorted([*named, *rest])
    if strangers := [table.names[p] for p in named if p not in features or p in targets]:
        raise ValueError(f"--categories names {quoted_list(strangers)}, which --features does not")
    missing = as_missing(reading.missing)
    has_labels = bool(reading.classify) or (len(targets) == 1 and holds_text(table, targets[0]))
    if has_labels and len(targets) > 1:
        raise ValueError("--classify takes one --target column")
    if has_labels:
        Y = _encode_label_column(table, targets[0], missing)
    else:
        Y = np.column_stack([parse_numbers(table, p, missing, NumberFormat())[0] for p in targets])
    inference = infer_feature_types(table, features, Y, named, None, missing, reading.date_format)
    inference.emit_warnings()
    schema = Schema(
        targets=_keys(table, targets),
        others=_keys(table, features),
        is_regression=True,
        id=_keys(table, ids),
        missing=missing,
        has_labels=has_labels,
        weights=table.key(weights[0]) if weights else None,
        date_format=reading.date_format,
        **inference.get_schema_fields(),
    )
    return add_number_formats(
        table, schema, schema.targets * (not has_labels) + _keys(table, weights)
    )


def holds_text(table: Table, position: int) -> bool:
    """Whether a column holds mostly words, as opposed to numbers with some mistakes, or dates."""
    is_text = table.kind(position) == "text" and bool(table.sample(position))
    return is_text and not (holds_numbers(table, position) or holds_dates(table, position))


def _encode_label_column(table: Table, position: int, missing: Sequence[str]) -> Floats:
    """Return one-hot targets. A row without a label has NaN."""
    labels = read_labels(table, position, missing)
    known = labels.dropna().to_numpy()
    class_count = len(pd.unique(known))
    if class_count > max(len(known) / 2, _FEW_CLASSES):
        raise ValueError(
            f"{table.source}: column {table.names[position]!r} has {class_count:,} different "
            f"values in {len(known):,} rows, so they are not classes"
        )
    Y = np.full((len(table), class_count), np.nan)
    Y[labels.notna()] = encode_labels(known, find_classes(known))
    return Y


def add_number_formats(table: Table, schema: Schema, names: Sequence[str]) -> Schema:
    """Add the unit and the decimal mark of each of these columns that first shows them here."""
    units = dict(schema.units)
    decimals = dict(schema.decimals)
    for name in names:
        position = table.position(name)
        if not decimals.get(name) and table.kind(position) == "text" and table.sample(position):
            unit, decimals[name], _ = infer_number_format(table, position, schema.missing)
            units.setdefault(name, unit or "")
        elif name not in units and table.kind(position) == "numbers" and table.sample(position):
            units[name] = ""
    return replace(schema, units=units, decimals=decimals)


def _time_columns(
    table: Table, reading: Reading, ids: list[int], named: list[int]
) -> tuple[list[int], list[int]]:
    """Those that give the times, or else those that give only an order."""
    is_off = means(table, reading.time_col, "none")
    if reading.time_col is None or is_off:
        found = find_time_columns(table, ids + named, bool(ids), is_off)
    else:
        found = named_columns(table, reading.time_col, ids + named)
    if not found and not ids:
        return [], backward_labels(table, free_columns(table, named))
    is_one = len(found) == 1 and not holds_dates(table, found[0])
    if is_one and not reading.date_format and gives_only_order(table, found[0]):
        return [], found
    values = numbers_if_any(table, found[0]) if is_one else None
    if values is not None and (values % 1 > 0).any() and not reading.date_format:
        is_off = is_off or not is_spreadsheet_date(table.names[found[0]], values)
    return ([], found) if is_off else (found, [])


def _refuse_unnamed_ids(table: Table, taken: Sequence[int]) -> None:
    """With no times to repeat, nothing else would show that several series were spliced."""
    for position in free_columns(table, taken):
        name = table.names[position]
        if names_an_id(name) and 1 < len(table.distinct(position)[1]) <= len(table) / 5:
            raise ValueError(
                f"{table.source}: column {name!r} seems to name several series. If it does, add "
                f"{option('id_col', name)}; if the rows are one series, {option('id_col', 'none')}."
            )


def _across_schema(table: Table, reading: Reading, ids: list[int]) -> Schema:
    if _named_targets(table, reading):
        raise ValueError(
            f"{table.source} has times across the top, so each row is a series. Leave out "
            f"{option('target_col')} to forecast them all."
        )
    return Schema(["y"], id=_keys(table, ids or across.row_names(table)), across=True)


def _targets_and_inputs(
    table: Table, reading: Reading, taken: list[int], is_long: bool
) -> tuple[list[int], list[int]]:
    """A long table has one target, and in a frame its further columns are inputs."""
    if targets := _named_targets(table, reading):
        named_columns(table, reading.target_col, taken)
    elif reading.target_col is None and (is_long or table.is_file):
        targets = _only_target(table, taken)
    else:
        targets = series_columns(table, taken)
    taken = taken + targets
    if means(table, reading.inputs, "all"):
        return targets, series_columns(table, taken)
    if means(table, reading.inputs, "none"):
        return targets, []
    if reading.inputs is not None:
        return targets, named_columns(table, reading.inputs, taken)
    if is_long and not table.is_file and len(targets) == 1:
        return targets, feature_columns(table, taken, with_categories=False, may_be_none=True)
    return targets, []


def _series_schema(table: Table, reading: Reading) -> Schema:
    if reading.target_col is None and reading.id_col is None and across.is_folded(table):
        return Schema(["y"], time=["ds"], folded=True)
    has_no_ids = means(table, reading.id_col, "none")
    wanted = reading.id_col or ("unique_id" if table.find("unique_id") is not None else None)
    ids = [] if wanted is None or has_no_ids else table.positions(wanted)
    named = _named_targets(table, reading)
    if reading.inputs and not any(means(table, reading.inputs, word) for word in ("all", "none")):
        named += table.positions(reading.inputs)
    time, order = _time_columns(table, reading, ids, named)
    # An index of mere numbers is taken for time only for want of any other.
    has_times = time and (table.has_name(time[0]) or table.kind(time[0]) != "numbers")
    if not has_times and reading.time_col is None and across.lies_across(table):
        return _across_schema(table, reading, ids)

    if not ids and not has_no_ids and table.n_levels > 1:
        ids = [level for level in range(table.n_levels) if level not in time + order]
    # In a frame whose index is the time, a column y is one series among others.
    has_y = table.find("y") is not None and any(position >= table.n_levels for position in time)
    is_long = bool(ids or has_y or (reading.target_col is not None and len(named) == 1))
    targets, others = _targets_and_inputs(table, reading, ids + time + order, is_long)
    if len(targets) > 1 and (ids or others):
        raise ValueError("several series in columns cannot also have ids or other inputs")
    if not (time or ids or has_no_ids):
        _refuse_unnamed_ids(table, order + targets + others)
    parts = {"targets": targets, "others": others, "time": time, "order": order, "id": ids}
    keys: dict[str, Any] = {part: _keys(table, positions) for part, positions in parts.items()}
    return Schema(**keys)


def infer_schema(table: Table, reading: Reading) -> Schema:
    found = (_series_schema if reading.features is None else _regression_schema)(table, reading)
    file = replace(table.options, decimal=table_mark(table)) if table.is_file else None
    columns = table.names if table.is_file else []
    return replace(found, missing=as_missing(reading.missing), file=file, columns=columns)


def _merged_missing(known: Schema, reading: Reading) -> list[str]:
    return list(dict.fromkeys(known.missing + as_missing(reading.missing)))


def schema_again(table: Table, reading: Reading, known: Schema) -> Schema:
    """For more of a model's data. A file must have the columns that an earlier file had."""
    missing = _merged_missing(known, reading)
    if known.folded and across.is_folded(table):
        return replace(known, missing=missing)
    known = replace(known, folded=False, file=None) if known.folded else known
    if known.across and (table.is_file or across.times_across(table)):
        return replace(known, missing=missing)
    if table.is_file and known.file is not None:
        present = [name for name in known.targets if table.find(name) is not None]
        targets = present if present and known.time and not known.is_regression else known.targets
        if reading.target_col is not None:
            targets = _keys(table, table.positions(reading.target_col))
        if known.is_regression and reading.date_format is not None:
            known = replace(known, date_format=reading.date_format)
        order = known.order if _has(table, known.order) else []
        if known.is_regression and reading.id_col is not None:
            known = replace(known, id=_keys(table, table.positions(reading.id_col)))
        return replace(known, targets=targets, order=order, missing=missing)

    # Python takes a series as an array today and as a frame tomorrow, so only what fits is kept.
    kept: dict[str, Any] = {"missing": missing}
    kept["time_col"] = known.time if _has(table, known.time) else None
    kept["time_col"] = kept["time_col"] if known.time or not table.is_file else "none"
    kept["id_col"] = known.id if _has(table, known.id) else None
    if table.is_file:
        targets = [name for name in known.targets if table.find(name) is not None]
        is_named = known.targets != ["y"] and table.find("unique_id") is None and table.has_header
        kept["target_col"] = targets or (known.targets if is_named else None)
        if known.others:
            kept["inputs"] = known.others if _has(table, known.others) else "all"
    elif len(known.targets) == 1 and (known.id or known.file) and _has(table, known.targets):
        kept["target_col"] = known.targets
        kept["inputs"] = known.others if _has(table, known.others) or not known.others else None
    for name in "time_col", "id_col", "target_col":
        given = getattr(reading, name)
        kept[name] = kept.get(name) if given is None else given
    found = infer_schema(table, replace(reading, **kept))
    parts = known.date_parts if found.time == known.time else []
    formats: dict[str, Any] = {"units": known.units, "decimals": known.decimals}
    return replace(found, date_format=known.date_format, date_parts=parts, **formats)
