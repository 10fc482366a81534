"""gpu-krls backtest"""

import sys
from argparse import Namespace

from gpu_krls.cli import automatic, options, tuning
from gpu_krls.cli.display import as_json, compiling_shown, print_table
from gpu_krls.cli.messages import plain
from gpu_krls.data.files import table_of_file
from gpu_krls.data.files.output import write_csv
from gpu_krls.engines.choice import choose_device
from gpu_krls.models.estimators import AutoForecaster, Forecaster
from gpu_krls.selection.backtest import backtest
from gpu_krls.selection.comparison import Comparison
from gpu_krls.text import option

_MOST_ROWS = 12


def _model(args: Namespace) -> AutoForecaster | Forecaster:
    if not (given := options.given_settings(args)):
        return automatic.new_model(args)
    options.refuse_point(args)
    if several := [name for name, values in given.items() if len(values) > 1]:
        raise ValueError(f"a backtest takes one value for {option(several[0])}: a sweep takes more")
    own = {name: values[0] for name, values in given.items()} | options.kept_reading(args)
    return Forecaster(horizon=args.horizon or 1, device=args.device, **own)


def run(args: Namespace) -> None:
    options.check_outputs([args.file], [args.report, args.output])
    choose_device(args.device)
    model = _model(args)
    with table_of_file(args.file, options.file_options(args)) as table:
        panel = automatic.read_series(table, args)
    automatic.say_understood(title := tuning.title_of(table, panel.schema), panel)
    with compiling_shown():
        rows = backtest(
            model, panel, n_windows=args.windows, step=args.origin_step, level=args.level
        )
    comparison = Comparison(rows)
    if args.report:
        from gpu_krls.report import backtest_page

        backtest_page(title, comparison).save(args.report)
    if args.output:
        write_csv(rows, args.output)
    out = sys.stderr if args.output == "-" else sys.stdout
    if args.json:
        print(as_json(comparison.as_dict()), file=out)
        return
    print(plain(comparison.scope), file=out)
    print_table(*comparison.overall(), out)
    for key, words in ("step", "By step"), ("unique_id", "By series"):
        if (count := rows[key].nunique()) > 1:
            words += f" (the worst {_MOST_ROWS})" if key != "step" and count > _MOST_ROWS else ""
            print(f"\n{words}, with each baseline's MASE:", file=out)
            print_table(*comparison.by(key, _MOST_ROWS), out)
    for remark in comparison.remarks:
        print(remark, file=out)
