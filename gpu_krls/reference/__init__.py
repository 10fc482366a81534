"""Plain float64 models, one sample at a time, that share no arithmetic with the engines."""

from gpu_krls.engines.interface import ModelSpecs
from gpu_krls.engines.kinds import KERNEL_NAMES, METHOD_NAMES
from gpu_krls.reference.ald import ReferenceKRLS
from gpu_krls.reference.base import Kernel, Reference
from gpu_krls.reference.budget import Extended, FixedBudget, SlidingWindow, Tracker
from gpu_krls.reference.filters import NormalisedLMS, Quantized
from gpu_krls.reference.printed import PrintedKRLS

__all__ = [
    "Extended",
    "FixedBudget",
    "Kernel",
    "NormalisedLMS",
    "PrintedKRLS",
    "Quantized",
    "Reference",
    "ReferenceKRLS",
    "SlidingWindow",
    "Tracker",
    "reference_for",
]


def reference_for(specs: ModelSpecs, model: int) -> Reference:
    """The reference with one model's settings. Give it `specs.centred` and y − offset."""
    width = 1 / specs.inverse_width[model, : specs.n_inputs[model]]
    name, degree = KERNEL_NAMES[specs.kernel[model]], int(specs.degree[model])
    kernel = Kernel(width, name, degree, float(specs.linear[model]))
    ridge, budget = float(specs.ridge[model]), int(specs.max_dictionary[model])
    match METHOD_NAMES[specs.method[model]]:
        case "ald":
            threshold, penalty = float(specs.threshold[model]), float(specs.penalty[model])
            return ReferenceKRLS(kernel, threshold, ridge, budget, penalty)
        case "sliding_window":
            return SlidingWindow(kernel, ridge, budget)
        case "fixed_budget":
            return FixedBudget(kernel, ridge, budget)
        case "tracker":
            return Tracker(kernel, ridge, budget, float(specs.forgetting[model]))
        case "extended":
            own = specs.forgetting[model], specs.transition[model], specs.drift[model]
            return Extended(kernel, ridge, budget, *own)
        case "knlms":
            return NormalisedLMS(kernel, specs.step[model], specs.coherence[model], ridge, budget)
        case "quantized":
            scale = specs.inverse_spread[model, : specs.n_inputs[model]]
            return Quantized(kernel, specs.radius[model], specs.penalty[model], budget, scale)
        case other:
            raise NotImplementedError(f"method {other!r} has no reference")
