"""What "auto" means to a Forecaster."""

from typing import Any

import numpy as np

from gpu_krls.engines.kinds import METHODS
from gpu_krls.models.series.windows import as_difference
from gpu_krls.training.scaling import STREAM_CALIBRATION
from gpu_krls.training.setting_table import is_auto
from gpu_krls.training.settings import DEFAULT_REGULARISER, Params, checked, filled

WIDTH_IN_RADII, PLAIN_LAGS, MOST_LAGS, LONGEST_WINDOW = 3, 12, 60, 10_000

_COMMON = {"threshold": 1e-2, "width": WIDTH_IN_RADII, "calibration": STREAM_CALIBRATION}


def series_settings(params: Params) -> dict[str, Any]:
    """Lags, the difference and the penalty stay "auto" where each series' values decide."""
    settings = checked(params, ("width", "lags", "difference", "calibration"))
    # A user who has taken the regularising in hand gets a plain model.
    adaptive = settings["open"] >= {"threshold", "ridge"} and settings["scale"]
    may_adapt = METHODS[settings["method"]].takes_blocks
    plain = {"lags": PLAIN_LAGS, "penalty": 0.0 if may_adapt else DEFAULT_REGULARISER}
    defaults: dict[str, Any] = _COMMON | (
        {} if (adaptive := bool(adaptive and may_adapt)) else plain
    )
    if not settings["scale"] or (adaptive and not settings["recursive"]):
        # Changes stay in range after a shift of level. Fed back, their errors would add up.
        defaults["difference"] = int(adaptive)
    window = [settings["horizon"], 0 if is_auto(settings["lags"]) else settings["lags"]]
    window += () if is_auto(settings["difference"]) else as_difference(settings["difference"])
    if sum(window) > LONGEST_WINDOW:
        raise ValueError(
            f"lags + difference + horizon is {sum(window):,}; the limit is {LONGEST_WINDOW:,}"
        )
    n_outputs = 1 if settings["recursive"] else settings["horizon"]
    return filled(settings, defaults) | {"adaptive": adaptive, "n_outputs": n_outputs}


def lags_for(season: int | None) -> int:
    """The most that `lags="auto"` takes: two seasons, or one that is long."""
    if not season:
        return PLAIN_LAGS
    return max(2 * season, 8) if 2 * season <= MOST_LAGS else min(season + 1, MOST_LAGS)


def limit_lags(max_lags: Any, value_counts: Any, output_count: int) -> Any:
    """Return the lags that `lags="auto"` takes, for scalars or an element per series."""
    return np.maximum(1, np.minimum(max_lags, (value_counts - output_count) // 3))


def fitted_lags(settings: Params, n_values: int, season: int | None) -> int:
    if not is_auto(settings["lags"]):
        return settings["lags"]
    return int(limit_lags(lags_for(season), n_values, settings["n_outputs"]))
