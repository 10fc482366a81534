"""The look that all plots share. Figures are made without pyplot, so no screen is needed."""

from typing import Any

from matplotlib.figure import Figure

from gpu_krls.text import number_text

BLUE, ORANGE, GREEN, GREY, INK = "#1f6fb2", "#d9730d", "#2e8b57", "#9aa5b1", "#1c2530"
COLOURS = BLUE, GREY, ORANGE, GREEN, INK


def new_figure(columns: int = 1, rows: int = 1, height: float = 3.4) -> tuple[Figure, list[Any]]:
    figure = Figure(figsize=(9.5, height * rows), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False).ravel())
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def plain_numbers(*axes: Any) -> None:
    """With no power of ten or offset at the axis' end, which is easy to miss."""
    for axis in axes:
        axis.set_major_formatter(lambda value, _: number_text(value, 10))
