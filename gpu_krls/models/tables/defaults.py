"""What "auto" means to a KRLS."""

from typing import Any

from gpu_krls.engines.kinds import METHODS
from gpu_krls.text import quoted_list
from gpu_krls.training.setting_table import SAME_FOR_ALL_SERIES
from gpu_krls.training.settings import (
    DEFAULT_REGULARISER,
    Params,
    checked,
    filled,
    is_classifier,
    is_tuned,
)

LINEAR_WEIGHT = 30.0
"""Where it is not tuned. A trend then goes to the linear part, which alone carries it on."""

_ADAPTIVE = {"kernel": "matern52", "linear": 0.0, "threshold": 1e-4, "max_dictionary": 1000}
_PLAIN = {"kernel": "gaussian", "linear": 0.0, "threshold": 0.1, "width": 2**0.5}
_SHOWN = "adaptive kernel linear width penalty threshold ridge max_dictionary squash focus"


def shown(chosen: Params) -> dict[str, Any]:
    """Those that a model may have chosen for itself. Only a classifier has a link."""
    return {name: chosen[name] for name in (*_SHOWN.split(), *chosen.keys() & {"link"})}


def get_chosen_settings(settings: Params) -> dict[str, Any]:
    """As `shown`, for a model that was trained with these. A width in radii is "auto"."""
    return shown({**settings, "width": "auto"} if settings["in_radii"] else settings)


def with_own(params: Params, own: Params, whose: str) -> dict[str, Any]:
    """With the settings of one target or one id."""
    if wrong := sorted(own.keys() - (params.keys() - SAME_FOR_ALL_SERIES) - {"series_settings"}):
        raise ValueError(f"the settings of {whose} cannot have {quoted_list(wrong)}")
    return {**params, **own}


def table_settings(params: Params, is_weighted: bool = False) -> dict[str, Any]:
    """Only an adaptive model's width, penalty and squashing are left "auto", to be tuned."""
    given = {n: v for n, v in params.items() if n != "calibration" or v is not None}
    settings = {
        **params,
        **checked(given, ("width", "kernel", "adaptive", "squash", "focus", "local_models")),
    }
    left_open, may_adapt = settings["open"], METHODS[params["method"]].takes_blocks
    if "adaptive" in left_open:
        settings["adaptive"] = may_adapt and left_open >= {"threshold", "ridge"}
    adapts = settings["adaptive"] = bool(settings["adaptive"])
    if not may_adapt and (is_weighted or adapts):
        name = "sample_weight" if is_weighted else "adaptive=True"
        raise ValueError(f"{name} is for method 'ald', and not for {params['method']!r}")
    for name, needed in ("squash", "adaptive"), ("squash", "scale"), ("focus", "adaptive"):
        if name not in left_open and settings[name] and not settings[needed]:
            raise ValueError(f"{name}=True needs {needed}=True")
    if is_classifier(params) and settings["penalty"] == 0:
        raise ValueError("a KRLSClassifier needs a penalty above 0, to calibrate its probabilities")
    is_divisible = adapts and settings["penalty"] != 0 and params["id_col"] is None
    if "local_models" not in left_open and settings["local_models"] and not is_divisible:
        raise ValueError(
            f"local_models={settings['local_models']} needs an adaptive model with a penalty above "
            "0, and no id_col. Setting threshold, ridge or method makes a model plain."
        )
    if not adapts:
        penalty = {"penalty": 0.0 if may_adapt else DEFAULT_REGULARISER}
        return filled(settings, _PLAIN | penalty | {"squash": False, "focus": False})
    # x·x' needs centred inputs, and a kernel that is named is taken as it is.
    has_trend = settings["scale"] and "kernel" in left_open
    defaults = _ADAPTIVE | {"linear": LINEAR_WEIGHT * has_trend, "focus": is_tuned(settings)}
    may_squash = settings["scale"] and "width" in left_open  # Squashing changes what a width means.
    return filled(settings, defaults | ({} if may_squash else {"squash": False}))
