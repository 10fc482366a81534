"""A classifier's calibration plot."""

import numpy as np
from matplotlib.figure import Figure

from gpu_krls.report.figures import BLUE, GREY, new_figure
from gpu_krls.selection.classification import Classification


def plot_reliability(classification: Classification) -> Figure:
    """Draw each bin's observed frequency, with the standard error that calibration implies."""
    probabilities, frequencies, sizes = classification.compute_reliability()
    errors = np.sqrt(probabilities * (1 - probabilities) / sizes)
    figure, (axes,) = new_figure()
    axes.plot([0, 1], [0, 1], color=GREY, zorder=0)
    axes.errorbar(probabilities, frequencies, errors, fmt="o", color=BLUE)
    axes.set(xlabel="predicted probability", ylabel="observed frequency", ylim=(-0.03, 1.03))
    return figure
