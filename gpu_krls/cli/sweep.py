"""gpu-krls sweep"""

import sys
from argparse import Namespace

from gpu_krls.cli import tuning
from gpu_krls.cli.display import as_json
from gpu_krls.cli.messages import note, say
from gpu_krls.cli.options import given_settings
from gpu_krls.data.schema import Schema
from gpu_krls.data.table import FileOptions
from gpu_krls.training.settings import FILTER_DEFAULTS

_NOT_WITH_A_DATASET = (
    "target",
    "features",
    "classify",
    "local_models",
    "groups",
    "weights",
    "inputs",
    "time",
    "id",
    "horizon",
    "method",
    *FILTER_DEFAULTS,
)


def _paper_job(args: Namespace) -> tuning.Job:
    from gpu_krls.paper.cases import CASES

    if misplaced := [name for name in _NOT_WITH_A_DATASET if getattr(args, name)]:
        raise ValueError(f"--{misplaced[0]} does not go with --dataset")
    case = CASES[args.dataset]
    search = case.search(args.seed, args.splits)
    search.param_grid = search.param_grid | given_settings(args)
    arguments = case.sweep_arguments(case.load(args.file))
    schema = (
        Schema(["y"], ["x1", "x2", "x3"], True, file=FileOptions()) if case.is_regression else None
    )
    n_rows = len(arguments[0])
    return tuning.Job(case.title, search, arguments, f"{n_rows:,} rows", n_rows, schema=schema)


def run(args: Namespace) -> None:
    if not (args.file or args.dataset):
        raise ValueError("give a FILE, or --dataset")
    tuning.check_before_work(args)
    job = _paper_job(args) if args.dataset else tuning.job_from_file(args)
    summary = tuning.tune(job, args, refit=bool(args.save or args.report))
    if args.json:
        print(as_json({"rows": job.n_rows, "missing_rows": job.n_incomplete} | summary.as_dict()))
        say(f"{job.title}: {job.understood}.")
        for remark in summary.remarks:
            note(remark)
    else:
        tuning.show(job, summary, sys.stdout, 10)
    tuning.write_outputs(job, summary, args)
