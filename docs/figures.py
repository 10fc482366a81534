"""Draws docs/images. The last three need the results of the benchmark and of the reproduction."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from bench.methods import CHANGE, N_SAMPLES, learning_curves
from gpu_krls import Forecaster, datasets
from gpu_krls.engines.kinds import METHODS
from gpu_krls.paper.cases import CASES
from gpu_krls.paper.report import plot_stability
from gpu_krls.report import plot_forecast
from gpu_krls.report.figures import BLUE, GREEN, GREY, INK, ORANGE, new_figure

ROOT = Path(__file__).parents[1]


def forecast() -> Figure:
    series = datasets.mackey_glass(2000) + 0.02 * np.random.default_rng(0).normal(size=2000)
    figure = plot_forecast(
        Forecaster(lags=20, horizon=20, difference=0, width=6, threshold=0.01).fit(series)
    )
    figure.axes[0].set_title("A noisy Mackey-Glass series, with 90% intervals", loc="left")
    figure.set_figheight(2.8)
    return figure


def methods() -> Figure:
    figure, (axes,) = new_figure(height=4)
    colours = INK, ORANGE, GREEN, BLUE, GREY, INK, BLUE
    for number, (method, squared) in enumerate(
        zip(METHODS, learning_curves(100, "cpu"), strict=True)
    ):
        rmse, line = np.sqrt(squared.reshape(-1, 10).mean(axis=1)), "--" if number > 4 else "-"
        axes.semilogy(np.arange(5, N_SAMPLES, 10), rmse, line, color=colours[number], label=method)
    axes.set(xlabel=f"sample (the channel changes at {CHANGE})", ylabel="RMSE over 100 channels")
    figure.legend(frameon=False, loc="outside lower center", ncols=len(METHODS))
    return figure


def speed(results: dict[str, Any]) -> Figure:
    rows = results["one_model"]["rows"]
    figure, (axes,) = new_figure()
    contenders = {"gpu_krls, CPU": BLUE, "printed mixed": ORANGE, "dlib": GREY}
    for place, (label, colour) in enumerate(contenders.items()):
        speeds = [row["× dlib"] / row.get(f"× {label}", 1) for row in rows]
        bars = axes.bar(
            np.arange(len(rows)) + 0.27 * (place - 1), speeds, 0.27, color=colour, label=label
        )
        axes.bar_label(bars, fmt="%.1f", size=8)
    axes.set_xticks(
        range(len(rows)), [f"{row['work'].split(',')[0]}\nm = {row['m']}" for row in rows]
    )
    axes.set_ylabel("speed as a multiple of dlib's, one core")
    axes.legend(frameon=False)
    return figure


def error_and_time(results: dict[str, Any]) -> Figure:
    """A panel for each of the paper's sweeps."""
    rows = results["sweeps"]["rows"]
    cases = list(dict.fromkeys(row["case"] for row in rows))
    styles = {
        "gpu_krls": (BLUE, "o"),
        "gpu_krls with a penalty": (INK, "x"),
        "Nystroem + RidgeCV": (ORANGE, "s"),
        "himalaya": (GREEN, "^"),
        "dlib": (GREY, "D"),
    }
    figure = Figure((9, 3), layout="constrained")
    panels = figure.subplots(1, len(cases), sharex=True, squeeze=False)[0]
    for axes, case in zip(panels, cases, strict=True):
        own = [row for row in rows if row["case"] == case]
        for row in own:
            colour, marker = styles[row["contender"]]
            point = row["seconds"], row["test RMSE"]
            axes.semilogx(
                *point, marker, color=colour, label=row["contender"], zorder=2 + (marker == "x")
            )
        axes.set_ylim(0, 1.2 * max(row["test RMSE"] for row in own))
        axes.set_title(CASES[case].title, size=9)
        axes.set_xticks([0.1, 10, 1000], ["0.1", "10", "1,000"])
        axes.set(xlabel="seconds", xlim=(0.03, 2000))
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("test RMSE")
    handles = panels[0].get_legend_handles_labels()
    figure.legend(*handles, frameon=False, loc="outside lower center", ncols=len(styles))
    return figure


def _no_nulls(pairs: dict[str, Any]) -> dict[str, Any]:
    return {key: np.nan if value is None else value for key, value in pairs.items()}


def main() -> None:
    figures = {"forecast": forecast(), "methods": methods()}
    if (path := ROOT / "build/bench.json").exists():
        results = json.loads(path.read_text("utf-8"))
        figures |= {"speed": speed(results)} if "one_model" in results else {}
        figures |= {"sweeps": error_and_time(results)} if "sweeps" in results else {}
    if (path := ROOT / "reproduction/results.json").exists():
        figures["stability"] = plot_stability(
            json.loads(path.read_text(), object_hook=_no_nulls)["cases"]
        )
    for name, figure in figures.items():
        figure.savefig(ROOT / f"docs/images/{name}.png", dpi=100)


if __name__ == "__main__":
    main()
