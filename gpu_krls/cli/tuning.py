"""What `sweep` and `forecast` share: from options to a finished, checked sweep."""

import math
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TextIO

from gpu_krls.cli import options
from gpu_krls.cli.display import print_table, progress_shown
from gpu_krls.cli.messages import note, note_gaps, note_wild_lines, plain
from gpu_krls.data.alignment import read_panel
from gpu_krls.data.files import table_of_file
from gpu_krls.data.panel import Panel
from gpu_krls.data.samples import LabelledRows, read_groups, read_rows
from gpu_krls.data.schema import Schema, infer_schema
from gpu_krls.data.table import Table
from gpu_krls.engines.choice import choose_device
from gpu_krls.models.estimators import KRLS, Forecaster, KRLSClassifier
from gpu_krls.selection.defaults import Lists
from gpu_krls.selection.scoring import METRIC_DEGREES
from gpu_krls.selection.summary import Summary, summarise
from gpu_krls.selection.sweep import SweepCV
from gpu_krls.text import counted, option, quoted_list
from gpu_krls.training.runner import device_list
from gpu_krls.training.setting_table import SETTINGS

_SERIES_ONLY = (
    *(name for name, setting in SETTINGS.items() if setting.for_series),
    *("horizon", "season", "inputs", "time", *options.KEPT_BY_THE_MODEL),
)
_TABLE_ONLY = ("keep_outliers", "categories", "groups", "weights", "classify", "local_models")
_LONG_REFIT_ROWS = 50_000
_CLASSIFICATION_METRICS = (
    *("neg_log_loss", "accuracy", "balanced_accuracy", "roc_auc", "matthews_corrcoef"),
    *("f1_macro", "f1_weighted", "precision_macro", "recall_macro"),
)
_METRIC_ABBREVIATIONS = {
    "mse": "mean_squared_error",
    "rmse": "root_mean_squared_error",
    "mae": "mean_absolute_error",
    "mape": "mean_absolute_percentage_error",
}


@dataclass(frozen=True)
class Job:
    title: str
    search: SweepCV
    arguments: tuple[Any, ...]  # for its `fit`
    understood: str
    n_rows: int
    n_incomplete: int = 0
    schema: Schema | None = None  # of a regression. A panel carries its own.
    lines: Any = None  # of its rows
    fit_params: dict[str, Any] = field(default_factory=dict)


def _search(model: KRLS | KRLSClassifier | Forecaster, title: str, args: Namespace) -> SweepCV:
    options.refuse_point(args)
    season, is_for_a_forecast = args.season and args.season[0], args.command == "forecast"
    lists = Lists(options.given_settings(args), title, args.splits, season, is_for_a_forecast)
    return SweepCV(model, lists, per_series=args.per_series, random_state=args.seed)


def title_of(table: Table, schema: Schema) -> str:
    names = "each row" if schema.across else ", ".join(schema.targets[:5])
    return f"{'' if table.has_header else 'column '}{names} in {table.source}"


def job_from_file(args: Namespace) -> Job:
    if args.features and (misplaced := [name for name in _SERIES_ONLY if getattr(args, name)]):
        raise ValueError(f"{option(misplaced[0])} is for a series, not for --features")
    if not args.features and (misplaced := [name for name in _TABLE_ONLY if getattr(args, name)]):
        raise ValueError(f"a sweep takes {option(misplaced[0])} only with --features")
    if args.groups and args.prequential:
        raise ValueError("--prequential cuts the rows in their order, and so cannot keep --groups")
    with table_of_file(args.file, options.file_options(args)) as table:
        if args.features:
            return _regression_job(table, args)
        panel = read_panel(table, reading=options.reading(args))
    return series_job(title_of(table, panel.schema), panel, args)


def _regression_job(table: Table, args: Namespace) -> Job:
    rows = read_rows(table, infer_schema(table, options.reading(args)))
    if rows.n_incomplete:
        note(f"{rows.n_incomplete:,} of {len(table):,} rows lack a target. They are left out.")
    for name, levels in rows.schema.categories.items():
        note(f"Column {name!r} is read as {sum(map(bool, levels))} categories.")
    for name in rows.schema.dates:
        note(f"Column {name!r} is read as dates.")
    title = title_of(table, rows.schema)
    if args.per_series and not rows.schema.id:
        raise ValueError("--per-series with --features needs --id")
    id_columns = rows.schema.id
    id_col = id_columns if len(id_columns) > 1 else next(iter(id_columns), None)
    model = (KRLSClassifier if rows.schema.has_labels else KRLS)(
        scale=not args.no_scale,
        drop_outliers=not args.keep_outliers,
        id_col=id_col,
        local_models="auto" if args.local_models is None else args.local_models,
    )
    search = _search(model, title, args)
    understood = counted(len(table), "row")
    if rows.schema.has_labels:
        understood += f", {rows.y.nunique():,} classes"
        _note_rare_classes(rows)
        if unknown := sorted(options.given_settings(args).keys() - model.get_params().keys()):
            raise ValueError(
                f"{option(unknown[0])} is for a regression, and the target has classes"
            )
    # Otherwise the target with the largest unit would decide.
    search.per_target = len(rows.schema.targets) > 1
    if id_columns:
        understood += f", {counted(len(rows.X[id_columns].drop_duplicates()), 'id')}"
    groups = read_groups(table, args.groups, rows) if args.groups else None
    if groups is not None:
        understood += f", {counted(groups.max() + 1, 'group')}"
    return Job(
        title,
        search,
        (rows.X, rows.y),
        understood,
        len(table),
        rows.n_incomplete,
        rows.schema,
        rows.lines,
        {"groups": groups, "sample_weight": rows.weights},
    )


def _note_rare_classes(rows: LabelledRows) -> None:
    counts = rows.y.value_counts()
    if len(rare := counts.index[counts == 1]):
        lines = quoted_list(rows.lines[rows.y.isin(rare).to_numpy()].tolist())
        note(f"Some classes have only one row: {quoted_list(rare.tolist())}, in line {lines}.")


def series_job(title: str, panel: Panel, args: Namespace) -> Job:
    note_gaps(panel)
    kept = options.kept_reading(args)
    model = Forecaster(horizon=args.horizon or 1, scale=not args.no_scale, **kept)
    search = _search(model, title, args)
    return Job(title, search, (panel,), panel.describe(), panel.n_rows, panel.n_incomplete)


@contextmanager
def _client(address: str | None) -> Iterator[Any]:
    if address is None:
        yield None
        return
    try:
        from dask.distributed import Client
    except ImportError:
        raise ValueError(
            "--scheduler needs Dask: from the project's folder run pip install '.[dask]'"
        ) from None
    try:
        client = Client(address, timeout=5)
    except (OSError, RuntimeError) as error:
        raise OSError(
            f"no Dask scheduler answers at {address}. Start one with `dask scheduler`, and check "
            "the address that it prints, such as tcp://HOST:8786."
        ) from error
    with client:
        if not client.nthreads():
            note(f"The scheduler has no workers yet. Start some with `dask worker {address}`.")
        yield client


def _parse_metric(text: str, choices: Iterable[str], purpose: str = "") -> str:
    """Return scikit-learn's name for the metric of `--scoring`, in which "neg_" is optional."""
    name = text.casefold().replace("-", "_").removeprefix("neg_")
    names = {metric.removeprefix("neg_"): metric for metric in choices}
    aliases = {short: names[long] for short, long in _METRIC_ABBREVIATIONS.items() if long in names}
    if name not in (names := aliases | names):
        raise ValueError(f"--scoring{purpose} must be one of {', '.join(names)}, not {text!r}")
    return names[name]


def _choose_metric(job: Job, text: str | None) -> str:
    if not isinstance(job.search.estimator, KRLSClassifier):
        return _parse_metric(text or "mse", METRIC_DEGREES)
    metric = _parse_metric(text or "log_loss", _CLASSIFICATION_METRICS, " for classes")
    if metric != "roc_auc":
        return metric
    counts = job.arguments[1].value_counts()
    if counts.min() < (job.search.param_grid.n_splits or 5):
        raise ValueError(
            f"--scoring roc_auc needs every class in every fold, and {counts.idxmin()!r} has "
            f"{counted(counts.min(), 'row')}"
        )
    return "roc_auc_ovr" if len(counts) > 2 else metric


def check_before_work(args: Namespace) -> None:
    _parse_metric(args.scoring or "mse", [*METRIC_DEGREES, *_CLASSIFICATION_METRICS])
    options.check_outputs([args.file], [args.save, args.report, getattr(args, "output", None)])
    for device in [] if args.scheduler else device_list(args.device):
        choose_device(device)


def tune(job: Job, args: Namespace, refit: bool) -> Summary:
    search = job.search.set_params(
        scoring=_choose_metric(job, args.scoring),
        refit=refit,
        prequential=args.prequential,
        device=args.device,
        checkpoint=args.checkpoint,
        estimator__precision=args.precision,
        estimator__solver=args.solver,
    )
    title = "Searching" if search.is_search else "Sweeping the settings"
    has_long_refit = refit and job.schema is not None and job.n_rows >= _LONG_REFIT_ROWS
    if has_long_refit:
        search.set_params(estimator__verbose=True)
    with _client(args.scheduler) as client, ExitStack() as display:
        report = display.enter_context(progress_shown(title))

        def progress(fraction: float) -> None:
            report(fraction)
            if has_long_refit and math.isclose(fraction, 1):  # The refit shows its own bar.
                display.close()

        search.set_params(client=client, progress=progress).fit(*job.arguments, **job.fit_params)
    if job.lines is not None:
        note_wild_lines(job.lines[search.scores_.problem.wild].tolist())
    if refit and job.schema is not None:
        search.best_estimator_.schema_ = job.schema
    return summarise(search, args.season and args.season[0], verify=not args.no_verify)


def show(job: Job, summary: Summary, file: TextIO, n_best: int) -> None:
    print(plain(f"{job.title}: {job.understood}."), plain(summary.scope), sep="\n", file=file)
    print_table(*summary.ranking(n_best), file)
    for line in summary.lines():
        print(plain(line), file=file)


def write_outputs(job: Job, summary: Summary, args: Namespace) -> None:
    """The report, and the model unless the reference disagrees with it."""
    if args.report:
        from gpu_krls.report import sweep_page

        level = getattr(args, "level", 0.9)
        sweep_page(summary, job.search.best_estimator_, job.title, level).save(args.report)
    if summary.verification is not None and not summary.verification.agrees:
        raise ValueError(
            "the best setting disagrees with the float64 reference, so its results cannot be "
            "trusted. Try --precision double, or a larger --ridge or --threshold."
        )
    if args.save:
        job.search.best_estimator_.save(args.save)
