"""gpu-krls update"""

from argparse import Namespace

from gpu_krls.cli import options
from gpu_krls.cli.forecasts import note_outliers
from gpu_krls.cli.messages import note_wild_lines, say
from gpu_krls.data.future import rows_ahead
from gpu_krls.models.auto_forecaster import BaseAutoForecaster
from gpu_krls.models.from_files import SavedModel, read_file_for, take_in
from gpu_krls.models.loading import BASE_KINDS, updating_as
from gpu_krls.text import counted


def learn_file(model: SavedModel, args: Namespace) -> str:
    """Returns what was learned, in words."""
    table = read_file_for(model, args.file, options.file_options(args))
    known = model.outliers_ if isinstance(model, BaseAutoForecaster) else None
    intake = take_in(model, table, options.reading(args), args.all_new)
    say(f"{intake.understood}.")
    note_wild_lines(intake.wild_lines.tolist())
    if isinstance(model, BaseAutoForecaster) and known is not None and intake.panel is not None:
        found = model.outliers_
        pairs = set(zip(known["unique_id"], known["ds"], strict=True))
        is_new = [pair not in pairs for pair in zip(found["unique_id"], found["ds"], strict=True)]
        note_outliers(model, intake.panel, found.loc[is_new])
    samples, rows = counted(intake.n_learned, "new sample"), counted(len(table), "row")
    if known is not None and intake.panel and intake.panel.schema.others:
        n_ahead = len(rows_ahead(intake.panel))
        samples += f", and the inputs for {counted(n_ahead, 'step')} ahead," if n_ahead else ""
    return f"{samples} from the {rows} of {table.source}"


def run(args: Namespace) -> None:
    with updating_as(BASE_KINDS, args.model, args.device) as model:
        learned = learn_file(options.check_kind(model, args.model), args)
    say(f"{args.model} learned {learned}.")
