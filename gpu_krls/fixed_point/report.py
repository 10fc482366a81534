"""What `gpu-krls precision` says, and its plots."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from gpu_krls.fixed_point.arithmetic import ACCUMULATOR_BITS, FEWEST_BITS, MOST_BITS, sum_bits
from gpu_krls.fixed_point.cost import Cost, product_cost
from gpu_krls.fixed_point.krls import KernelProduct, QuantisedKRLS
from gpu_krls.fixed_point.study import SvmStudy
from gpu_krls.report.figures import BLUE, GREEN, GREY, INK, ORANGE, new_figure

Costs = Mapping[str, Mapping[str, Cost]]


def svm_lines(study: SvmStudy) -> list[str]:
    bits, curves = study.bits, study.learning_curves
    geometric = (
        "The geometric bound, which protects every row outside the margin, asks for "
        f"{study.geometric_input_bits} input bits."
    )
    return [
        f"Recommended: {bits.input} bits for inputs, {bits.weight} for weights and {bits.update} "
        "for updates.",
        f"Decisions that differ from floating point: {study.mismatch:.2%} of the held-out rows. "
        f"The bound on the training rows is {study.mismatch_bound:.2%}.",
        f"Test error: {study.float_error:.2%} in floating point and {study.fixed_error:.2%} once "
        "rounded.",
        f"Trained in fixed point: {curves[str(bits.update)][-1]:.2%}, against "
        f"{curves['float'][-1]:.2%}, averaged over seeds.",
        *([geometric] if study.geometric_input_bits else []),
        *study.remarks,
    ]


def krls_lines(found: QuantisedKRLS) -> list[str]:
    return [
        f"Recommended: {found.kernel_bits} bits for k and {found.weight_bits} for the "
        f"{len(found.weights):,} weights α, with an accumulator of {found.accumulator_bits}.",
        f"Added squared error: {found.predicted_added_mse:.3g} predicted and "
        f"{found.simulated_added_mse:.3g} simulated.",
        f"RMSE: {found.float_rmse:.6g} in floating point and {found.fixed_rmse:.6g} in fixed "
        "point.",
    ]


def krls_costs(found: QuantisedKRLS) -> Costs:
    designs = {"recommended": (found.kernel_bits, found.weight_bits)} | {
        f"{b}-bit": (b, b) for b in (8, 16, 32)
    }
    return {
        name: {"predict": product_cost(len(found.weights), *bits)} for name, bits in designs.items()
    }


def cost_table(costs: Costs, adder_energy: float) -> tuple[list[str], list[list[str]]]:
    rows = [
        [
            design,
            task,
            f"{cost.adders:,}",
            f"{cost.stored_bits:,}",
            f"{cost.energy(adder_energy) / 1000:,.2f}",
        ]
        for design, tasks in costs.items()
        for task, cost in tasks.items()
    ]
    return [
        "design",
        "per sample, to",
        "full adders",
        "stored bits",
        f"estimated pJ, at {adder_energy:g} fJ an adder",
    ], rows


def plot_input_bits(study: SvmStudy) -> Figure:
    """Test error against B_X, with both bounds."""
    figure, (axes,) = new_figure()
    bits, error, bound = (
        [row[key] for row in study.by_input_bits]
        for key in ("input_bits", "error", "mismatch_bound")
    )
    axes.plot(bits, 100 * np.array(error), "o-", color=BLUE, label="fixed point, simulated")
    axes.plot(
        bits,
        100 * np.minimum(study.float_error + np.array(bound), 1),
        "--",
        color=ORANGE,
        label="probabilistic bound",
    )
    axes.axhline(100 * study.float_error, color=GREY, label="floating point", zorder=0)
    if study.geometric_input_bits:
        axes.axvline(
            study.geometric_input_bits, color=GREEN, linestyle=":", label="geometric bound"
        )
    axes.set(
        xlabel=f"input bits, at {study.bits.weight} weight bits",
        ylabel="test error, %",
        xticks=bits,
    )
    # One held-out row near the boundary can lift the whole bound far above the errors.
    axes.set_ylim(0, 100 * (min(1, max(2 * max(error), study.float_error + min(bound))) + 0.05))
    axes.legend(frameon=False)
    return figure


def plot_learning_curves(study: SvmStudy) -> Figure:
    figure, (axes,) = new_figure()
    for (name, errors), colour in zip(
        study.learning_curves.items(), (INK, BLUE, GREEN, ORANGE), strict=False
    ):
        label = "floating point" if name == "float" else f"{name} update bits"
        axes.plot(
            study.steps,
            100 * np.array(errors),
            color=colour,
            label=label,
            linestyle=":" if name == "float" else "-",
        )
    axes.set(xscale="log", xlabel="samples", ylabel="test error, %", ylim=(0, None))
    axes.legend(frameon=False)
    return figure


def plot_added_error(product: KernelProduct, found: QuantisedKRLS) -> Figure:
    """Each width in turn is varied, with the other as recommended."""
    figure, panels = new_figure(2)
    for side, (axes, name) in enumerate(zip(panels, ("k", "α"), strict=True)):
        best = [found.kernel_bits, found.weight_bits]
        widths = range(max(FEWEST_BITS, best[side] - 8), min(MOST_BITS, best[side] + 4) + 1)
        pairs = [(b, best[1]) if side == 0 else (best[0], b) for b in widths]
        runs = [
            product.quantise(*pair)
            for pair in pairs
            if sum_bits(*pair, len(found.weights)) <= ACCUMULATOR_BITS
        ]
        axes.semilogy(
            widths[: len(runs)],
            [run.predicted_added_mse for run in runs],
            color=ORANGE,
            label="predicted",
        )
        axes.semilogy(
            widths[: len(runs)],
            [run.simulated_added_mse for run in runs],
            "o",
            color=BLUE,
            label="simulated",
        )
        uniform = [run.uniform_added_mse for run in runs]
        axes.semilogy(widths[: len(runs)], uniform, "--", color=GREY, label="uniform noise alone")
        axes.axvline(best[side], color=GREY, linestyle=":", label="recommended")
        axes.set(xlabel=f"bits for {name}", ylabel="added squared error", xticks=widths[::2])
    figure.legend(handles=panels[0].lines, frameon=False, loc="outside lower center", ncols=4)
    return figure


def plot_costs(costs: Costs) -> Figure:
    tasks = list(next(iter(costs.values())))
    figure, panels = new_figure(len(tasks), height=2.2)
    for axes, task in zip(panels, tasks, strict=True):
        bars = axes.barh(
            list(costs),
            [design[task].adders for design in costs.values()],
            color=[BLUE, GREY, GREY, GREY],
        )
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.invert_yaxis()
        axes.set_xlabel(f"full adders to {task}")
    return figure
