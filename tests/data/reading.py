"""A file as the commands read it."""

import warnings

import pandas as pd

from gpu_krls.cli import options
from gpu_krls.cli.parser import build_parser
from gpu_krls.data.alignment import read_panel
from gpu_krls.data.files import read_table
from gpu_krls.text import command_spelling


def read_file(path, *given):
    """The panel, and the notes on it."""
    args = build_parser().parse_args(["sweep", str(path), *given])
    with warnings.catch_warnings(record=True, action="always") as caught, command_spelling():
        table = read_table(args.file, options.file_options(args))
        panel = read_panel(table, reading=options.reading(args))
    return panel, " ".join(str(warning.message) for warning in caught)


def read_text(folder, text, *given):
    (folder / "data.csv").write_bytes(text.encode())
    return read_file(folder / "data.csv", *given)


def as_series(panel):
    times = None if panel.ticks is None else panel.calendar.times(panel.ticks)
    return pd.Series(panel.values[:, 0], times)
