"""Settings that are changed while a model learns."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_krls.engines.base import Engine
from gpu_krls.training.setting_table import MAY_CHANGE, is_auto
from gpu_krls.training.settings import FILTER_DEFAULTS, Params


def changed(now: Params, used: Params) -> list[str]:
    """The names in `used` that now have another value. `solver` does not define the model."""
    differ = (name for name in used if name != "solver" and repr(now[name]) != repr(used[name]))
    return [name for name in differ if not np.array_equal(now[name], used[name])]


def refusal(name: str, used: Any, why: str = "") -> ValueError:
    why = why or f"only {', '.join(MAY_CHANGE)} can"
    return ValueError(
        f"{name} cannot change while a model learns: {why}. Go back with "
        f"set_params({name}={used!r}), or start afresh."
    )


def changes_to(now: Params, used: Params, own_settings: Iterable[Params]) -> dict[str, Any]:
    """The new values, for models that also have `own_settings` for some series or targets."""
    changes, overridden = {}, {name for own in own_settings for name in own}
    for name in changed(now, used):
        changes[name] = FILTER_DEFAULTS.get(name, "auto") if is_auto(now[name]) else now[name]
        if name not in MAY_CHANGE:
            raise refusal(name, used[name])
        if name in overridden:
            raise refusal(name, used[name], "its series_settings or target_settings set it too")
        if is_auto(changes[name]) or (name == "threshold" and is_auto(used[name])):
            raise refusal(name, used[name], "from or to 'auto', it would be another kind of model")
    return changes


def apply_changes(engine: Engine, changes: Params) -> None:
    """Each is one value, or one per model."""
    specs = engine.specs
    columns: Any = {name: np.full_like(getattr(specs, name), new) for name, new in changes.items()}
    engine.change_settings(replace(specs, **columns))
