"""gpu-krls predict"""

from argparse import Namespace

from gpu_krls.cli import options
from gpu_krls.cli.forecasts import forecast_table
from gpu_krls.cli.update import learn_file
from gpu_krls.data.files.output import write_csv
from gpu_krls.models.from_files import predictions_for, read_file_for
from gpu_krls.models.loading import BASE_KINDS, load_as
from gpu_krls.models.series_model import SeriesModel


def run(args: Namespace) -> None:
    options.check_outputs([args.model, args.file], [args.output])
    model = options.check_kind(load_as(BASE_KINDS, args.model, args.device), args.model)
    if isinstance(model, SeriesModel):
        if args.file is not None:
            learn_file(model, args)
        write_csv(forecast_table(model, args.level or 0.9), args.output)
    elif args.file is None:
        raise ValueError(f"{args.model} is a model of a table: give a FILE of rows to predict for")
    else:
        table = read_file_for(model, args.file, options.file_options(args))
        write_csv(predictions_for(model, table, options.reading(args), args.level), args.output)
