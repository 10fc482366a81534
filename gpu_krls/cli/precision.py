"""gpu-krls precision"""

import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from gpu_krls.atomic import replacing
from gpu_krls.cli import options
from gpu_krls.cli.display import as_json, print_table
from gpu_krls.cli.messages import plain
from gpu_krls.data.files import read_table
from gpu_krls.data.samples import read_classified
from gpu_krls.data.table import Table
from gpu_krls.fixed_point import KernelProduct, report, study_svm
from gpu_krls.models.estimators import KRLS, Forecaster, KRLSClassifier
from gpu_krls.models.from_files import read_file_for, rows_for
from gpu_krls.models.loading import load
from gpu_krls.report.page import Page

_FOR_A_TABLE = ("mismatch", "step", "regularization", "features")
_FOR_A_MODEL = ("loss", "export")


@dataclass(frozen=True)
class _Findings:
    n_missing: int
    lines: list[str]
    costs: report.Costs
    values: dict[str, Any]
    figures: dict[str, Callable[[], Figure]]


def _for_table(table: Table, args: Namespace) -> _Findings:
    if not args.target:
        raise ValueError("say which column holds the two classes with --target")
    rows = read_classified(table, options.reading(args))
    given = {
        name: getattr(args, name) for name in _FOR_A_TABLE[:3] if getattr(args, name) is not None
    }
    study = study_svm(rows.X.to_numpy(), rows.y, seed=args.seed, device=args.device, **given)
    figures = {
        "Error against input bits": lambda: report.plot_input_bits(study),
        "Learning curves": lambda: report.plot_learning_curves(study),
    }
    values = {"features": list(rows.X)} | asdict(study) | {"bits": study.bits._asdict()}
    return _Findings(rows.n_incomplete, report.svm_lines(study), study.costs, values, figures)


def _for_model(model: KRLS | Forecaster, table: Table, args: Namespace) -> _Findings:
    if isinstance(model, KRLS):
        rows = rows_for(model, table, options.reading(args))
        product, n_missing = KernelProduct.of(model, rows.X, rows.y), rows.n_incomplete
    else:
        given = {
            "target_col": args.target,
            "missing": args.missing,
            "date_format": args.date_format,
        }
        panel = model.read(table, **given)
        product, n_missing = KernelProduct.of(model, panel), panel.n_incomplete
    found = product.recommend(0.01 if args.loss is None else args.loss)
    if args.export:
        with replacing(args.export) as file:
            file.write(as_json(asdict(found) | product.description).encode())
    values = {name: value for name, value in asdict(found).items() if name != "weights"}
    figures = {"Added error against bits": lambda: report.plot_added_error(product, found)}
    return _Findings(n_missing, report.krls_lines(found), report.krls_costs(found), values, figures)


def run(args: Namespace) -> None:
    options.check_outputs([args.model, args.file], [args.report, args.export])
    unused, owner = (
        (_FOR_A_TABLE, "a table of two classes") if args.model else (_FOR_A_MODEL, "a saved model")
    )
    if misplaced := [name for name in unused if getattr(args, name) is not None]:
        raise ValueError(f"--{misplaced[0]} is for {owner}")
    energy = 1.0 if args.adder_energy is None else args.adder_energy
    if not 0 < energy < np.inf:
        raise ValueError("--adder-energy must be above 0")
    if args.model:
        model = options.check_kind(load(args.model, args.device), args.model)
        if isinstance(model, KRLSClassifier):
            raise ValueError(
                f"{args.model} holds a classifier, and only a regression's weights are studied. "
                "To study an SVM on a table of two classes, give the file alone."
            )
        if not isinstance(model, KRLS | Forecaster):
            raise ValueError(
                f"{args.model} holds an AutoForecaster, which keeps no weights. Save a model from "
                "gpu-krls sweep, or from gpu-krls forecast --lags auto."
            )
        table = read_file_for(model, args.file, options.file_options(args))
        found = _for_model(model, table, args)
    else:
        table = read_table(args.file, options.file_options(args))
        found = _for_table(table, args)
    lines = [
        f"{table.source}: {len(table):,} rows, of which {found.n_missing:,} lack a value and are "
        "left out.",
        *found.lines,
    ]

    if args.json:
        costs = {
            design: {
                task: asdict(cost) | {"estimated_femtojoules": cost.energy(energy)}
                for task, cost in tasks.items()
            }
            for design, tasks in found.costs.items()
        }
        print(
            as_json(
                {"rows": len(table), "missing_rows": found.n_missing}
                | found.values
                | {"costs": costs}
            )
        )
    else:
        print(*map(plain, lines), sep="\n")
        print_table(*report.cost_table(found.costs, energy), sys.stdout)
    if args.report:
        page = Page(f"Bit widths for {args.model or table.source}")
        for line in lines:
            page.text(line)
        for title, plot in (
            found.figures | {"Cost": lambda: report.plot_costs(found.costs)}
        ).items():
            page.heading(title)
            page.figure(plot(), title)
        page.table(*report.cost_table(found.costs, energy))
        page.save(args.report)
