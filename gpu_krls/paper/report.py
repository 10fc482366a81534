"""The page that `gpu-krls reproduce` writes."""

from collections.abc import Mapping

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from gpu_krls.paper.cases import CASES
from gpu_krls.paper.comparison import DIVERGED, HEADER, as_text, has_diverged
from gpu_krls.paper.experiments import Result
from gpu_krls.report.figures import BLUE, GREEN, GREY, INK, ORANGE, new_figure
from gpu_krls.report.page import Page

_LINES: dict[str, Result] = {
    "double": {"color": GREY, "linewidth": 5},
    "mixed": {"color": BLUE, "marker": "o", "markersize": 4},
    "printed double": {"color": INK, "linestyle": ":"},
    "printed mixed": {"color": GREEN, "linestyle": "--", "linewidth": 1},
    "printed single": {"color": ORANGE, "marker": "s", "markersize": 4},
}
_VERDICTS = {
    "both hold": "#dbe7f2",
    "only the printed recursion diverges": ORANGE,
    "ours diverges": INK,
}


def plot_curves(curves: Result) -> Figure:
    figure, (errors, residuals) = new_figure(2)
    sound = curves["log_rmse"]["double"]
    top = max(sound) + 0.3 * np.ptp(sound) + 0.5
    for label, style in _LINES.items():
        values = np.array(curves["log_rmse"][label])
        errors.plot(curves["samples"], values, label=label, **style)
        lost = np.array(curves["samples"])[~(values < top)]
        errors.plot(lost, [top] * len(lost), "x", color=style["color"], clip_on=False)
    errors.set(xscale="log", xlabel="samples (×: off the scale, or NaN)", ylabel="test log10 RMSE")
    errors.set_ylim(min(sound) - 0.2, top)
    errors.legend(frameon=False, fontsize=8)
    for kind, colour in ("single", ORANGE), ("double", BLUE):
        residuals.plot(
            np.clip(curves["residuals"][kind], -10, 10), ".", color=colour, markersize=2, label=kind
        )
    residuals.set_yscale("symlog", linthresh=1e-7)
    residuals.set(
        xlabel="sample",
        ylabel="γ of the printed recursion, cut at ±10",
        yticks=[-1, -1e-3, -1e-6, 0, 1e-6, 1e-3, 1],
    )
    residuals.legend(frameon=False, fontsize=8, markerscale=4)
    return figure


def plot_stability(results: Mapping[str, Result]) -> Figure:
    """Each case's grid, with a group of columns per number of lags."""
    figure, panels = new_figure(rows=len(results), height=1.6)
    for axes, (name, result) in zip(panels, results.items(), strict=True):
        cells = result["stability"]
        columns = sorted(
            {(cell["params"].get("lags", 0), cell["params"]["width"]) for cell in cells}
        )
        thresholds = sorted({cell["params"]["threshold"] for cell in cells})
        verdicts = np.zeros((len(thresholds), len(columns)))
        for cell in cells:
            params = cell["params"]
            place = (
                thresholds.index(params["threshold"]),
                columns.index((params.get("lags", 0), params["width"])),
            )
            verdicts[place] = 2 if has_diverged(cell, "ours") else has_diverged(cell, "printed")
        axes.pcolormesh(
            verdicts,
            cmap=ListedColormap(list(_VERDICTS.values())),
            vmin=0,
            vmax=2,
            edgecolors="white",
        )
        labels = [f"{width:.3g}" + (f"\n{lags} lags" if lags else "") for lags, width in columns]
        axes.set_xticks(np.arange(len(columns)) + 0.5, labels, size=7)
        axes.set_yticks(
            np.arange(len(thresholds)) + 0.5, [f"{value:.0e}" for value in thresholds], size=7
        )
        axes.set_title(f"{CASES[name].title}: threshold down, width across", loc="left", size=9)
    handles = [Patch(color=colour, label=label) for label, colour in _VERDICTS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    return figure


def reproduction_page(
    results: Mapping[str, Result], skipped: Mapping[str, str], quick: bool
) -> Page:
    page = Page("Mixed-Precision Kernel Recursive Least Squares, reproduced")
    page.text(
        "The paper is by Lee, Nikolopoulos and Vandierendonck (IEEE TNNLS, 2020). “Printed” is its "
        "Algorithm 1 on level 2 BLAS. The other figures are from the gpu_krls engine, with no "
        "ridge."
    )
    if quick:
        page.warning(
            "This was a quick run on far less data. Its figures say nothing of the paper's."
        )
    for name, reason in skipped.items():
        page.warning(f"{CASES[name].title} was skipped: {reason}")
    for name, result in results.items():
        page.heading(CASES[name].title)
        page.table(HEADER, as_text(result["comparison"]))
        page.figure(plot_curves(result["learning_curves"]), "Learning curves, and γ over time")
    page.heading("Where the printed recursion diverges in float64")
    page.text(
        f"A model has diverged if its test log10 RMSE is over {DIVERGED} from the reference's."
    )
    page.figure(plot_stability(results), "A map of each grid")
    return page
