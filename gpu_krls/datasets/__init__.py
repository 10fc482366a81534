"""The five problems of Lee, Nikolopoulos and Vandierendonck (2020).

Three are generated, and two are read from their publishers' files. The module
`gpu_krls.datasets.samples` has the invented tables that the manual uses.
"""

from gpu_krls.datasets.generators import (
    lorenz,
    mackey_glass,
    nonlinear_function,
    nonlinear_regression,
)
from gpu_krls.datasets.published import nino, sunspots

__all__ = [
    "lorenz",
    "mackey_glass",
    "nino",
    "nonlinear_function",
    "nonlinear_regression",
    "sunspots",
]
