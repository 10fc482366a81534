"""The paper's figures beside ours."""

from typing import Any

import numpy as np

from gpu_krls.paper.cases import Case
from gpu_krls.paper.experiments import Result
from gpu_krls.selection.summary import setting_text

DIVERGED = 0.01
"""A model has diverged if its log10 RMSE is further than this from the reference's."""

HEADER = ("", "paper", "ours", "difference")


def has_diverged(cell: Result, label: str) -> bool:
    return not abs(cell["log_rmse"][label] - cell["log_rmse"]["reference"]) <= DIVERGED


def _setting(params: dict[str, Any]) -> str:
    return ", ".join(
        f"{name} {setting_text(params[name])}"
        for name in ("width", "threshold", "lags")
        if name in params
    )


def compare(case: Case, result: Result) -> list[Result]:
    """A row per quantity. The paper's value is None where it gives none."""
    paper, sweep, curves = case.paper, result["cross_validation"], result["learning_curves"]
    state, gain, saving = curves["diagnostics"], curves["throughput_gain"], curves["memory_saving"]
    double, cells = sweep["double"], result["stability"]
    rows: list[tuple[str, Any, Any]] = [
        ("best setting, double", _setting(paper.best), _setting(double["best"])),
        ("best setting, mixed", _setting(paper.best), _setting(sweep["mixed"]["best"])),
        ("validation MSE of the best", paper.validation_mse, double["best_mse"]),
        (f"rank of the paper's setting, of {double['settings']}", 1, double["papers_best_rank"]),
        ("its validation MSE", paper.validation_mse, double["papers_best_mse"]),
        ("its dictionary in the sweep", paper.validation_size, double["papers_best_size"]),
        *(
            [("lags by the paper's rule", paper.best["lags"], sweep["lags"]["chosen"])]
            if "lags" in sweep
            else []
        ),
        ("final dictionary", paper.dictionary_size, state["dictionary_size"]),
        ("test log10 RMSE", paper.log_rmse, curves["log_rmse"]["mixed"][-1]),
        ("mixed − double, largest on the curve", None, curves["largest_difference"]),
        ("test log10 RMSE, printed in single", None, curves["log_rmse"]["printed single"][-1]),
        ("first sample with γ < 0 in single", None, curves["first_negative_residual"]),
        ("log10 cond(K⁻¹)", paper.log_condition_k, float(np.log10(state["kernel_condition"]))),
        ("log10 cond(P)", paper.log_condition_p, float(np.log10(state["covariance_condition"]))),
        ("largest ‖a‖²", None, state["largest_norm"]),
        ("error in k from which MP1 holds", None, state["least_kernel_error"]),
        ("throughput gain, printed", paper.throughput_gain, gain["printed"]),
        ("throughput gain, our engine", paper.throughput_gain, gain["engine"]),
        ("throughput gain, 3θ/(θ + 2)", paper.throughput_gain, gain["formula"]),
        ("memory saving in %, printed", 100 * paper.memory_saving, 100 * saving["printed"]),
        ("memory saving in %, our engine", 100 * paper.memory_saving, 100 * saving["engine"]),
        ("memory saving in %, formula (33)", 100 * paper.memory_saving, 100 * saving["formula"]),
        (
            "settings where the printed recursion diverges",
            None,
            sum(has_diverged(c, "printed") for c in cells),
        ),
        ("settings where ours diverges", None, sum(has_diverged(c, "ours") for c in cells)),
    ]
    return [
        {
            "quantity": name,
            "paper": theirs,
            "ours": ours,
            "difference": ours - theirs if isinstance(theirs, int | float) else None,
        }
        for name, theirs, ours in rows
    ]


def as_text(rows: list[Result]) -> list[list[str]]:
    def cell(value: Any) -> str:
        return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)

    return [list(map(cell, row.values())) for row in rows]
