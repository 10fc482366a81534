"""From the command's options to the library's arguments."""

import os
from argparse import Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

from gpu_krls.atomic import check_writable
from gpu_krls.data.schema import Reading
from gpu_krls.data.table import FileOptions
from gpu_krls.models.from_files import SavedModel
from gpu_krls.training.setting_table import SETTINGS

KEPT_BY_THE_MODEL = ("freq", "repeats", "absent", "max_gap")
_OF_A_SWEEP = ("no_scale", "splits", "prequential", "per_series", "scheduler", "checkpoint")


def file_options(args: Namespace) -> FileOptions:
    return FileOptions(**{field.name: vars(args).get(field.name) for field in fields(FileOptions)})


def reading(args: Namespace) -> Reading:
    names = (field.name for field in fields(Reading))
    return Reading(**{name: getattr(args, name.removesuffix("_col"), None) for name in names})


def given_settings(args: Namespace) -> dict[str, list[Any]]:
    given = {name: getattr(args, name) for name in SETTINGS}
    # No model has an automatic number of lags, but the default grid has a list.
    return {n: v for n, v in given.items() if v is not None and (n, v) != ("lags", ["auto"])}


def kept_reading(args: Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in KEPT_BY_THE_MODEL}


def asks_for_a_sweep(args: Namespace) -> bool:
    is_set = any(getattr(args, name) for name in (*SETTINGS, *_OF_A_SWEEP))
    return is_set or args.precision != "mixed" or args.solver != "auto" or "," in args.device


def check_kind(model: Any, path: str) -> SavedModel:
    if not isinstance(model, SavedModel):
        raise ValueError(f"{path} holds a KRLSBatch, which only Python can use")
    return model


def check_outputs(inputs: list[str | None], outputs: list[str | None]) -> None:
    """Before any work: no output may replace an input or another output, or lack its folder."""
    taken = {Path(path).resolve() for path in inputs if path}
    for path in (Path(path) for path in outputs if path and path != "-"):
        if path.resolve() in taken:
            raise ValueError(f"{path} is already in use by this command: name another file")
        if path.is_dir() or not (path.exists() or os.access(path.resolve().parent, os.W_OK)):
            raise ValueError(f"{path} cannot be written: it is a folder, or not in a writable one")
        check_writable(path)
        taken.add(path.resolve())


def refuse_point(args: Namespace) -> None:
    if getattr(args, "point", None) == "median":
        raise ValueError("--point median needs the automatic model: a Forecaster gives means")
