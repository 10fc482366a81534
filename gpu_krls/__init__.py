"""Many Kernel Recursive Least Squares models at once, on a CUDA GPU or a CPU.

- `KRLS` is a scikit-learn regressor for a table or a stream, and tunes itself.
- `KRLSClassifier` is its counterpart for labels, with calibrated probabilities.
- `KRLSBatch` trains many models together, one per setting or data stream.
- `AutoForecaster` forecasts one series or many, with no settings to choose.
- `Forecaster` has one model per series, which learns as values arrive.
- `SweepCV` ranks settings by cross-validation, and `backtest` tests a forecaster on the past.
- `load` opens a model that was saved.

The subpackage `datasets` has problems to try, `report` has plots, and `fixed_point` finds how many
bits a model needs.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.4.0"

if TYPE_CHECKING:
    from gpu_krls import datasets as datasets
    from gpu_krls import fixed_point as fixed_point
    from gpu_krls import report as report
    from gpu_krls.diagnostics import diagnose as diagnose
    from gpu_krls.errors import DataWarning as DataWarning
    from gpu_krls.errors import DeviceError as DeviceError
    from gpu_krls.errors import DeviceWarning as DeviceWarning
    from gpu_krls.errors import ModelFailedError as ModelFailedError
    from gpu_krls.errors import ModelFailedWarning as ModelFailedWarning
    from gpu_krls.errors import ModelFileError as ModelFileError
    from gpu_krls.errors import NotEnoughMemoryError as NotEnoughMemoryError
    from gpu_krls.errors import OutlierWarning as OutlierWarning
    from gpu_krls.models.batch import KRLSBatch as KRLSBatch
    from gpu_krls.models.estimators import KRLS as KRLS
    from gpu_krls.models.estimators import AutoForecaster as AutoForecaster
    from gpu_krls.models.estimators import Forecaster as Forecaster
    from gpu_krls.models.estimators import KRLSClassifier as KRLSClassifier
    from gpu_krls.models.loading import load as load
    from gpu_krls.models.loading import updating as updating
    from gpu_krls.selection.backtest import backtest as backtest
    from gpu_krls.selection.backtest import backtest_scores as backtest_scores
    from gpu_krls.selection.splits import MonteCarloSplit as MonteCarloSplit
    from gpu_krls.selection.sweep import SweepCV as SweepCV

# Imported on first use, so that `gpu-krls --help` does not wait for NumPy and scikit-learn.
_MODULES = {
    "AutoForecaster": "models.estimators",
    "DataWarning": "errors",
    "DeviceError": "errors",
    "DeviceWarning": "errors",
    "Forecaster": "models.estimators",
    "KRLS": "models.estimators",
    "KRLSBatch": "models.batch",
    "KRLSClassifier": "models.estimators",
    "ModelFailedError": "errors",
    "ModelFailedWarning": "errors",
    "ModelFileError": "errors",
    "MonteCarloSplit": "selection.splits",
    "NotEnoughMemoryError": "errors",
    "OutlierWarning": "errors",
    "SweepCV": "selection.sweep",
    "backtest": "selection.backtest",
    "backtest_scores": "selection.backtest",
    "diagnose": "diagnostics",
    "load": "models.loading",
    "updating": "models.loading",
}
_SUBPACKAGES = ("datasets", "fixed_point", "report")
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list({*globals(), *_MODULES, *_SUBPACKAGES})
