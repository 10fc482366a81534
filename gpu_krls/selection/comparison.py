"""A backtest in words and tables, as the commands and the report show it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gpu_krls.data.panel import Panel
from gpu_krls.data.times import describe
from gpu_krls.errors import NoSplitError
from gpu_krls.selection.backtest import backtest, backtest_scores
from gpu_krls.text import counted, number_text

_MOST_SERIES, _FEW_SERIES = 300, 30

TextTable = tuple[list[str], list[list[str]]]


def _text(scores: pd.DataFrame, first: str, labels: Any) -> TextTable:
    def cell(name: str, value: float) -> str:
        if np.isnan(value):
            return ""
        return f"{value:.0%}" if name == "coverage" else number_text(value, 4)

    rows = [
        [str(label), *map(cell, scores.columns, values)]
        for label, values in zip(labels, scores.to_numpy(), strict=True)
    ]
    return [first, *scores.columns], rows


@dataclass(frozen=True)
class Comparison:
    table: pd.DataFrame  # from `backtest`

    @property
    def scope(self) -> str:
        origins = pd.Index(self.table["origin"].unique()).sort_values()
        first, last = describe(origins[[0, -1]])
        span = f"from {first} to {last}" if len(origins) > 1 else f"at {first}"
        series = counted(self.table["unique_id"].nunique(), "series")
        return f"Backtest of {series} at {counted(len(origins), 'origin')}, {span}:"

    @property
    def remarks(self) -> list[str]:
        scores = backtest_scores(self.table)["MASE"]
        rivals = scores.drop("forecast").dropna()
        if len(rivals) and rivals.min() < scores["forecast"]:
            return [f"The {rivals.idxmin()} baseline did better than the model in these windows."]
        return []

    def overall(self) -> TextTable:
        scores = backtest_scores(self.table)
        return _text(scores, "method", scores.rename({"forecast": "KRLS"}).index)

    def by(self, key: str, most: int) -> TextTable:
        """The model's scores beside the baselines' MASE. Of too many series, the worst."""
        scores = backtest_scores(self.table, key)
        own, rivals = scores.xs("forecast", level="method"), scores["MASE"].unstack()
        own = own.join(rivals[scores.index.unique("method").drop("forecast")])
        if key == "step":
            own = own.sort_index().iloc[np.unique(np.linspace(0, len(own) - 1, most, dtype=int))]
        elif len(own) > most:
            own = own.nlargest(most, "MASE")
        return _text(own, "step" if key == "step" else "series", own.index)

    def as_dict(self) -> dict[str, Any]:
        keys = {"scores": None, "by_step": "step", "by_series": "unique_id"}
        return {
            name: backtest_scores(self.table, key).reset_index().to_dict("records")
            for name, key in keys.items()
        } | {"origins": self.table["origin"].nunique(), "remarks": self.remarks}


def quick_comparison(model: Any, panel: Panel, seed: int) -> Comparison | None:
    """With no intervals, and on a sample of many series. None if there is too little to test on."""
    if len(panel.names) > _MOST_SERIES:
        chosen = np.random.default_rng(seed).choice(len(panel.names), _MOST_SERIES, replace=False)
        panel = panel.take(np.sort(chosen))
    is_long = np.quantile(panel.lengths, 0.75) > 4 * model.horizon + 2
    n_windows = 2 if len(panel.names) > _FEW_SERIES and is_long else None
    try:
        return Comparison(backtest(model, panel, n_windows=n_windows, level=None))
    except NoSplitError:
        return None
