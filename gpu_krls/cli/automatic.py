"""What `forecast` and `backtest` share when no model setting is given."""

import sys
import warnings
from argparse import Namespace
from dataclasses import replace

from gpu_krls.cli import options
from gpu_krls.cli.display import print_table
from gpu_krls.cli.messages import note, note_gaps, say
from gpu_krls.data.alignment import read_panel
from gpu_krls.data.future import columns_known_ahead, rows_ahead
from gpu_krls.data.panel import Panel
from gpu_krls.data.table import Table
from gpu_krls.errors import DataWarning
from gpu_krls.models.estimators import AutoForecaster
from gpu_krls.selection.comparison import Comparison
from gpu_krls.text import option, quoted_list


def new_model(args: Namespace) -> AutoForecaster:
    return AutoForecaster(
        args.horizon or 1,
        args.season or "auto",
        drop_outliers=not args.keep_outliers,
        point=args.point or "mean",
        device=args.device,
        **options.kept_reading(args),
    )


def read_series(table: Table, args: Namespace) -> Panel:
    """In a table of `y`, columns that are filled in for the horizon are inputs."""
    reading = options.reading(args)
    panel = read_panel(table, reading=reading)
    found = columns_known_ahead(table, panel, args.horizon or 1) if args.inputs is None else {}
    if partial := [name for name, is_whole in found.items() if not is_whole]:
        note(f"Column {quoted_list(partial)} is not an input: it lacks values for the horizon.")
    if not (known := [name for name, is_whole in found.items() if is_whole]):
        return panel
    if panel.schema.targets != ["y"]:
        note(f"To use the values that are given for the horizon, add {option('inputs', known)}.")
        return panel
    with warnings.catch_warnings(action="ignore", category=DataWarning):  # They have been shown.
        return read_panel(table, reading=replace(reading, inputs=known))


def say_understood(title: str, panel: Panel, model: AutoForecaster | None = None) -> None:
    n_ahead = len(rows_ahead(panel)) if panel.schema.others else 0
    note_gaps(panel, n_ahead)
    text = f"{title}: {panel.describe()}."
    if model is not None and model.seasons_:
        text += f" Season {' and '.join(map(str, model.seasons_))}."
    if panel.schema.others:
        text += f" Inputs {quoted_list(panel.schema.others)}."
    say(text)


def show_comparison(comparison: Comparison | None) -> None:
    if comparison is None:
        note("There are too few values for a backtest.")
        return
    say(comparison.scope)
    print_table(*comparison.overall(), sys.stderr)
    for remark in comparison.remarks:
        say(remark)
