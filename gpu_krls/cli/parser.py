"""The command line. It imports nothing heavy."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

from gpu_krls import __version__
from gpu_krls.training.setting_table import MAX_PARTITIONS, SETTINGS

CASES = ("nonlinear", "lorenz", "mackey-glass", "sunspots", "nino")

_FILE = "CSV or similar text, xlsx, Parquet or npy, or - for standard input"
_LEVEL = "the share of values that the intervals should cover (for a series, 0.9 by default)"


def _list_of(kind: Callable[[str], Any], what: str) -> Callable[[str], list[Any]]:
    def parse(text: str) -> list[Any]:
        try:
            values = [
                part if part == "auto" else kind(part) for part in map(str.strip, text.split(","))
            ]
        except ValueError:
            raise argparse.ArgumentTypeError(f"{text!r} is not a list of {what}") from None
        return list(dict.fromkeys(values))

    return parse


class _Joined(argparse.Action):
    """An option that is given twice names both columns."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        setattr(
            namespace, self.dest, ",".join(filter(None, [getattr(namespace, self.dest), values]))
        )


def _lags(text: str) -> list[Any]:
    values = _LISTS["count"](text)
    if "auto" in values and len(values) > 1:
        raise argparse.ArgumentTypeError("auto is the default list, and cannot be part of another")
    return values


def _difference(text: str) -> int | tuple[int, ...]:
    steps = tuple(map(int, text.split("+")))
    return steps if len(steps) > 1 else steps[0]


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _counts(text: str) -> list[int]:
    return sorted(map(_count, text.split(",")))


def _rows(text: str) -> int:
    text = {"none": "0", "no": "0", "yes": "1"}.get(text.casefold(), text)
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _level(text: str) -> float:
    if "%" not in text and _share(text) == 0.01 and float(text) == 1:
        raise argparse.ArgumentTypeError("no interval is certain: give less, such as 0.9 or 90%")
    return _share(text)


def _share(text: str) -> float:
    """0.9, 90 and 90% all mean the same."""
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = 0
    value /= 100 if value >= 1 or text.endswith("%") else 1
    if not 0 < value < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share, such as 0.9 or 90%")
    return value


def _separator(text: str) -> str:
    text = {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)
    if len(text) != 1:
        raise argparse.ArgumentTypeError("it must be one character, tab or space")
    return text


_LISTS = {
    "number": _list_of(float, "numbers"),
    "count": _list_of(int, "whole numbers"),
    "name": _list_of(str, "names"),
    "difference": _list_of(_difference, "differences"),
}


def _add_file_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading the file (found from it unless given)").add_argument
    add(
        "--missing",
        action="append",
        metavar="VALUE",
        help="a value that means none, as in --missing=-200; may repeat. 'none' says that there is "
        "no such value",
    )
    add("--separator", type=_separator, metavar="CHAR", help="the character between cells")
    add("--decimal", choices=".,", metavar="MARK", help="the decimal mark: . or ,")
    add("--encoding", help="a text file's encoding (default: utf-8)")
    add("--sheet", metavar="NAME", help="the sheet to read, if a workbook has several")
    add("--skip-rows", type=_rows, metavar="N", help="lines to pass over at the top")
    add("--header", type=_rows, metavar="N", help="lines of header after those, or 'none'")
    add(
        "--blank-lines",
        choices=("missing", "skip"),
        help="what a blank line means in a file of one column",
    )
    add("--date-format", metavar="FORMAT", help="such as %%d/%%m/%%Y, or 'number' for a count")


def _add_time_options(add: Callable[..., Any]) -> None:
    add("--repeats", choices=("sum", "mean", "last"), help="how to merge rows of the same time")
    add("--absent", choices=("zero", "missing"), help="the value of a time that has no row")
    add("--max-gap", type=_rows, metavar="N", help="steps by which the times may jump ahead")


def _add_device(parser: argparse.ArgumentParser, several: bool = False) -> None:
    choices = "auto (default), cpu, cuda or cuda:N" + (", or cuda:0,cuda:1" if several else "")
    parser.add_argument("--device", default="auto", help=choices)


def _add_forecast_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--level", type=_level, default=0.9, help=_LEVEL)
    parser.add_argument(
        "--output", "-o", metavar="CSV", help="where to write the result (default: standard output)"
    )


def _add_series_options(parser: argparse.ArgumentParser, settings_title: str) -> None:
    add = parser.add_argument_group("columns, each a name or a number from 1").add_argument
    add = functools.partial(add, action=_Joined)
    add("--target", metavar="COL", help="what to predict; A,B or 'all' for several series")
    add("--inputs", metavar="COLS", help="other columns that help a forecast, 'all' or 'none'")
    add("--time", metavar="COLS", help="the dates, or year,month; 'none' ignores their spacing")
    add(
        "--id",
        metavar="COLS",
        help="names the series in a long table (default: unique_id). With --features, each id gets "
        "a model",
    )

    add = parser.add_argument_group("time").add_argument
    add("--freq", help="the step, such as 15min, h, D, B, W or M (default: found)")
    add("--horizon", type=_count, metavar="H", help="steps to forecast (default: 1)")
    add("--season", type=_counts, metavar="N", help="steps in a cycle, or 24,168 (default: found)")
    _add_time_options(add)

    add = parser.add_argument_group(settings_title).add_argument
    for name, setting in SETTINGS.items():
        kind = _lags if name == "lags" else _LISTS[setting.kind]
        flags = [f"--{name.replace('_', '-')}"]
        if name == "step":  # A backtest's --step lies between its origins.
            flags = ["--step-size"] + flags * (not parser.prog.endswith("backtest"))
        add(*flags, dest=name, type=kind, metavar="LIST", help=setting.summary)


def _add_tuning(parser: argparse.ArgumentParser) -> None:
    _add_series_options(parser, "settings to sweep, as lists such as 1,2,4")
    add = parser.add_argument_group("the sweep").add_argument
    add("--splits", type=_count, metavar="N", help="cuts in time (default: 10) or folds (up to 5)")
    add("--seed", type=int, default=0, help="the seed of the splits (default: 0)")
    add("--no-scale", action="store_true", help="take the values as they are")
    add(
        "--prequential", action="store_true", help="go on learning through the test rows, as in use"
    )
    add("--per-series", action="store_true", help="choose settings for each series or id")
    add(
        "--precision",
        choices=("mixed", "double", "single"),
        default="mixed",
        help="the arithmetic: float32 where it is safe (default), or all float64, or all float32",
    )
    add(
        "--solver",
        choices=("auto", "direct", "recursive"),
        default="auto",
        help="the normal equations, the recursion, or the faster of the two (default)",
    )
    add("--scheduler", metavar="ADDRESS", help="run on the Dask cluster at this address")
    add("--checkpoint", metavar="DIR", help="keep finished results here, and resume from them")
    add = parser.add_argument
    add("--no-verify", action="store_true", help="skip the check against double precision")
    add("--save", metavar="MODEL", help="write the model, fitted on all rows")
    add("--report", metavar="HTML", help="write a page of plots")
    _add_device(parser, several=True)
    _add_file_options(parser)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpu-krls",
        description="Tune, forecast and keep learning with Kernel Recursive Least Squares.",
        epilog=f"FILE is {_FILE}.",
    )
    parser.add_argument("--version", action="version", version=f"gpu-krls {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        sentence = f"{purpose[0].upper()}{purpose[1:]}."
        return commands.add_parser(name, help=purpose, description=sentence)

    example = command("example", "write the generated sample files that the manual uses")
    example.epilog = "It never replaces a file."
    example.add_argument(
        "folder",
        nargs="?",
        default=".",
        metavar="FOLDER",
        help="where to write them (default: here)",
    )

    sweep = command("sweep", "rank settings by cross-validation")
    sweep.add_argument("file", nargs="?", metavar="FILE", help=_FILE)
    sweep.add_argument(
        "--features",
        metavar="COLS",
        action=_Joined,
        help="regress on these numbers, dates or categories, or 'all'; without it the target "
        "is forecast from its past",
    )
    sweep.add_argument(
        "--classify",
        action="store_true",
        help="with --features: the target holds classes, which a target of text implies",
    )
    sweep.add_argument(
        "--local-models",
        type=int,
        choices=range(MAX_PARTITIONS + 1),
        metavar="N",
        help="with --features: partitions into local models, or 0 (default: where they pay)",
    )
    sweep.add_argument(
        "--dataset",
        choices=CASES,
        help="run one of the paper's sweeps; FILE is then the publisher's file, if you have it",
    )
    sweep.add_argument(
        "--categories",
        metavar="COLS",
        help="features that are categories, though they hold numbers",
    )
    sweep.add_argument(
        "--keep-outliers", action="store_true", help="with --features: learn wild targets too"
    )
    sweep.add_argument(
        "--groups",
        metavar="COLS",
        action=_Joined,
        help="with --features: rows that have the same value here stay in the same fold",
    )
    sweep.add_argument(
        "--weights", metavar="COL", help="with --features: each row's weight in training and scores"
    )
    sweep.add_argument(
        "--scoring",
        metavar="NAME",
        help="what ranks the settings: mse (default), rmse, mae, mape, r2, or scikit-learn's name "
        "for a regression metric. For classes: log_loss (default), accuracy, roc_auc, f1_macro and "
        "others",
    )
    sweep.add_argument("--json", action="store_true", help="print the results as JSON")
    _add_tuning(sweep)

    forecast = command("forecast", "write a forecast with intervals as CSV")
    forecast.epilog = (
        "It needs no settings. If you give one, or an option of the sweep, it sweeps a Forecaster."
    )
    backtest = command("backtest", "score forecasts from earlier origins, beside baselines")
    for one in forecast, backtest:
        one.add_argument("file", metavar="FILE", help=_FILE)
        one.add_argument("--keep-outliers", action="store_true", help="learn wild values too")
        one.add_argument(
            "--point",
            choices=("mean", "median"),
            help="forecast means, which add up (the default), or medians",
        )
    _add_forecast_output(forecast)
    _add_tuning(forecast)
    forecast.set_defaults(features=None, categories=None, groups=None, weights=None, scoring=None)
    forecast.set_defaults(classify=False, local_models=None)

    add = backtest.add_argument
    add("--windows", type=_count, metavar="N", help="how many origins (default: up to 10)")
    between = "steps between origins (default: the horizon)"
    add("--step", dest="origin_step", type=_count, metavar="N", help=between)
    add("--level", type=_level, default=0.9, help=_LEVEL)
    add("--output", "-o", metavar="CSV", help="write every forecast beside its truth")
    add("--json", action="store_true", help="print the scores as JSON")
    add("--report", metavar="HTML", help="write a page of plots")
    _add_device(backtest)
    _add_series_options(backtest, "settings, to test a plain Forecaster instead")
    _add_file_options(backtest)

    update = command("update", "have a saved model learn the rows that it has not seen")
    predict = command("predict", "write a saved model's forecast, or its predictions for a file")
    for one in update, predict:
        one.add_argument("model", metavar="MODEL", help="a saved model, as from --save")
        one.add_argument("file", nargs="?" if one is predict else None, metavar="FILE", help=_FILE)
        one.add_argument("--target", metavar="COL", help="the target's column, if it has changed")
        one.add_argument("--id", metavar="COLS", help="the id columns, if they have changed")
        one.add_argument(
            "--all-new",
            action="store_true",
            help="for rows with no dates: none has been seen, however alike they look",
        )
        _add_time_options(one.add_argument)
        _add_device(one)
        _add_file_options(one)
    _add_forecast_output(predict)
    predict.set_defaults(level=None)  # A regression has bounds only if they are asked for.

    doctor = command("doctor", "say what is installed and whether a GPU is usable, and test it")
    _add_device(doctor)

    reproduce = command("reproduce", "check the mixed-precision KRLS paper's claims")
    reproduce.add_argument(
        "case", nargs="?", choices=CASES, help="the case to run (default: all five)"
    )
    reproduce.add_argument(
        "--data", metavar="DIR", help="holds the sunspot and Niño files (default: download them)"
    )
    reproduce.add_argument(
        "--out",
        metavar="DIR",
        default="reproduction",
        help="where to write the results (default: reproduction)",
    )
    reproduce.add_argument(
        "--quick", action="store_true", help="far less data: a test, not a result"
    )
    _add_device(reproduce)

    precision = command("precision", "find how many bits a linear SVM or a saved KRLS model needs")
    precision.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a saved KRLS, or a Forecaster of one series; without it an SVM is trained on FILE",
    )
    precision.add_argument("file", metavar="FILE", help=_FILE)
    add = precision.add_argument
    add("--target", metavar="COL", help="the two classes, or what the model predicts")
    add(
        "--features",
        metavar="COLS",
        help="SVM: the inputs (default: all other numbers but identifiers)",
    )
    add(
        "--mismatch",
        type=_share,
        help="SVM: the share of decisions that may change (default: 0.01)",
    )
    add("--step", type=float, help="SVM: the step γ (default: 2^-5)")
    add("--regularization", type=float, help="SVM: λ (default: 2^-4)")
    add("--adder-energy", type=float, metavar="FJ", help="femtojoules per full adder (default: 1)")
    add("--loss", type=_share, help="KRLS: the share by which RMSE may rise (default: 0.01)")
    add("--export", metavar="JSON", help="KRLS: write the integers and scales")
    add("--seed", type=int, default=0, help="SVM: the seed of the split and of SGD (default: 0)")
    add("--json", action="store_true", help="print the results as JSON")
    add("--report", metavar="HTML", help="write a page of plots")
    _add_device(precision)
    _add_file_options(precision)
    return parser
