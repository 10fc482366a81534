"""A model's forecasts and wild values, as the commands show them."""

import numpy as np
import pandas as pd

from gpu_krls.cli.messages import note
from gpu_krls.data.days import WEEK_NUMBERS
from gpu_krls.data.panel import Panel
from gpu_krls.data.times import Times
from gpu_krls.models.auto_forecaster import BaseAutoForecaster
from gpu_krls.models.series.notes import SHOWN_OUTLIERS, describe_outliers
from gpu_krls.models.series_model import SeriesModel


def forecast_table(model: SeriesModel, level: float) -> pd.DataFrame:
    """With a `step` column, and `ds` only if the data had times."""
    table, schema = model.predict_interval(level), model.schema_
    assert schema is not None
    table = table if "ds" in table else table.reset_index(names="ds")
    table.insert(table.columns.get_loc("forecast"), "step", table.index % model.horizon + 1)
    if (table["lower"].isna() & table["forecast"].notna()).any():
        note(
            "Some intervals are empty: too few earlier forecasts have been tested to tell their "
            "size."
        )
    if schema.date_format == WEEK_NUMBERS:
        table["ds"] = table["ds"].dt.strftime(WEEK_NUMBERS)
    is_dated = schema.time or schema.across or schema.file is None
    return table if is_dated else table.drop(columns="ds")


def note_outliers(model: BaseAutoForecaster, panel: Panel, outliers: pd.DataFrame) -> None:
    """With their lines, where those are in this file."""
    if not len(outliers):
        return
    first, ticks, places = outliers[:SHOWN_OUTLIERS], panel.counted_ticks(), []
    n_values = np.count_nonzero(~np.isnan(panel.values[:, 0]))
    is_whole = panel.ticks is not None or np.sum(model.samples_seen_) == n_values
    wanted = model.calendar_.place(Times(pd.Index(first["ds"]))).ticks
    for name, tick in zip(first["unique_id"], wanted, strict=True):
        series = panel.names.index(name) if name in panel.names else -1
        rows = np.flatnonzero((panel.series == series) & (ticks == tick))
        lines = panel.lines[rows].tolist() if is_whole and panel.lines is not None else []
        places.append(f" (line {lines[0]})" if lines else "")
    advice = "If they are real, make the model with --keep-outliers."
    note(f"{describe_outliers(outliers, places)} {advice}")
