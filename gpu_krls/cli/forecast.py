"""gpu-krls forecast"""

import sys
import warnings
from argparse import Namespace

import pandas as pd

from gpu_krls.cli import automatic, options, tuning
from gpu_krls.cli.display import compiling_shown
from gpu_krls.cli.forecasts import forecast_table, note_outliers
from gpu_krls.cli.messages import note, say
from gpu_krls.data.files import table_of_file
from gpu_krls.data.files.output import write_csv
from gpu_krls.data.future import rows_ahead
from gpu_krls.data.panel import Panel
from gpu_krls.errors import DataWarning, NoSplitError
from gpu_krls.selection.comparison import quick_comparison
from gpu_krls.selection.defaults import untuned


def _swept(job: tuning.Job, args: Namespace) -> pd.DataFrame:
    try:
        summary = tuning.tune(job, args, refit=True)
    except NoSplitError:
        (panel,) = job.arguments
        if args.report or args.splits or not panel.has_gaps:
            raise
        model = untuned(job.search.estimator, panel, job.search.param_grid).fit(panel)
        say(f"{job.title}: {job.understood}.")
        note("The gaps leave no split that could be scored, so the settings are not tuned.")
        if args.save:
            model.save(args.save)
        return forecast_table(model, args.level)
    tuning.show(job, summary, sys.stderr, 3)
    tuning.write_outputs(job, summary, args)
    return forecast_table(job.search.best_estimator_, args.level)


def _automatic(title: str, panel: Panel, args: Namespace) -> pd.DataFrame:
    with compiling_shown():
        model = automatic.new_model(args).fit(panel)
    automatic.say_understood(title, panel, model)
    note_outliers(model, panel, model.outliers_)
    forecasts = forecast_table(model, args.level)  # First, so that a saved model has its intervals.
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        automatic.show_comparison(comparison := quick_comparison(model, panel, args.seed))
    check = None if args.no_verify else model.verify()
    verdict = f"The model {check or 'was not checked against the reference'}."
    say(verdict)
    if args.report:
        from gpu_krls.report import forecast_page

        forecast_page(title, model, comparison, verdict, args.level).save(args.report)
    if check is not None and not check.agrees:
        raise ValueError("the model disagrees with the float64 reference, so it cannot be trusted")
    if args.save:
        model.save(args.save)
    return forecasts


def run(args: Namespace) -> None:
    tuning.check_before_work(args)
    if options.asks_for_a_sweep(args):
        forecasts = _swept(tuning.job_from_file(args), args)
    else:
        with table_of_file(args.file, options.file_options(args)) as table:
            panel = automatic.read_series(table, args)
        title = tuning.title_of(table, panel.schema)
        if panel.schema.others and not len(rows_ahead(panel)):
            note(
                "The file has no rows of inputs for the horizon, so a sweep uses only their past "
                "values. Inputs that are known in advance go in rows after the last target."
            )
            forecasts = _swept(tuning.series_job(title, panel, args), args)
        else:
            forecasts = _automatic(title, panel, args)
    write_csv(forecasts, args.output)
