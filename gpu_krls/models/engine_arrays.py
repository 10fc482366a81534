"""An engine's models as flat arrays, one model after the other."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpu_krls.engines.base import Engine
from gpu_krls.engines.cost import streaming_cost
from gpu_krls.engines.interface import TOTALS, ModelSpecs, ModelState
from gpu_krls.engines.kinds import KERNEL, METHOD
from gpu_krls.engines.packing import lower_triangle
from gpu_krls.storage.migrations import Header
from gpu_krls.training.runner import Runner
from gpu_krls.training.setting_table import LARGEST_DEGREE, LARGEST_DICTIONARY, check

_SPECS = {field.name: field.name for field in fields(ModelSpecs)} | {"inverse_width": "scale"}
"""Each field, and its name in a saved file."""
_PLAIN = "dictionary", "theta", "counts", "energy"
_SCALARS = (*TOTALS, "promoted", "failed")


def require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"{what} is impossible")


def pieces(flat: NDArray, lengths: ArrayLike, name: str) -> Iterator[NDArray]:
    lengths = np.asarray(lengths)
    require((lengths >= 0).all() and lengths.sum() == len(flat), f"the length of {name}")
    return (flat[start:stop] for start, stop in pairwise([0, *np.cumsum(lengths).tolist()]))


def end_to_end(**lists: Sequence[NDArray]) -> dict[str, NDArray]:
    """Each list's arrays end to end, with their lengths under its name after "n_"."""
    arrays = {}
    for name, each in lists.items():
        arrays[name], arrays[f"n_{name}"] = np.concatenate(each), np.array(list(map(len, each)))
    return arrays


def parted(arrays: Mapping[str, NDArray], name: str) -> Iterator[NDArray]:
    """One of the lists that `end_to_end` joined."""
    return pieces(arrays[name], arrays[f"n_{name}"], name)


def engine_arrays(engine: Engine) -> dict[str, NDArray]:
    parts: dict[str, list] = {name: [] for name in (*_PLAIN, "factor")}
    parts |= {"covariance32": [np.empty(0, np.float32)], "covariance64": [np.empty(0)]}
    scalars: dict[str, list] = {name: [] for name in _SCALARS}
    for state in engine.export_all():
        for name in _PLAIN:
            parts[name].append(getattr(state, name).ravel())
        parts["factor"].append(state.factor[lower_triangle(len(state.factor))])
        triangle = state.covariance[lower_triangle(len(state.covariance))]
        parts[f"covariance{8 * triangle.itemsize}"].append(triangle)
        for name in _SCALARS:
            scalars[name].append(getattr(state, name))
    return (
        {saved: getattr(engine.specs, name) for name, saved in _SPECS.items()}
        | {name: np.concatenate(values) for name, values in parts.items()}
        | {name: np.array(values) for name, values in scalars.items()}
        | {"size": engine.dictionary_size}
    )


def read_engine(
    header: Header,
    arrays: Mapping[str, NDArray],
    machine: Header,
    relocate: Callable[[Engine], Engine] | None = None,
) -> Engine:
    """`relocate` is given the empty engine, and returns the one that is to hold the models."""
    specs, precision = _read_specs(arrays), check("precision", header["precision"])
    estimate = partial(streaming_cost, specs, arrays["size"])
    engine = Runner(**machine).engine(specs, precision, estimate)
    engine = relocate(engine) if relocate else engine
    engine.restore(_read_states(arrays, specs, precision))
    return engine


def _read_specs(arrays: Mapping[str, NDArray]) -> ModelSpecs:
    """Compiled code trusts these, so whatever could lead it out of bounds is checked here."""
    specs = ModelSpecs(**{name: arrays[saved] for name, saved in _SPECS.items()})
    n_models, n_columns = specs.inverse_width.shape
    shapes = dict.fromkeys(("inverse_width", "inverse_spread", "center", "squash"), (n_columns,))
    shapes["offset"] = (specs.n_outputs,)
    ranges = {
        "method": (0, max(METHOD)),
        "kernel": (0, max(KERNEL)),
        "degree": (1, LARGEST_DEGREE),
        "n_inputs": (1, n_columns),
        "max_dictionary": (1, LARGEST_DICTIONARY),
    }
    for name, values in vars(specs).items():
        require(values.shape == (n_models, *shapes.get(name, ())), f"the shape of {name}")
        low, high = ranges.get(name, (-np.inf, np.inf))
        kind = np.int64 if name in ranges else np.float64
        require(values.dtype == kind and ((low <= values) & (values <= high)).all(), name)
    return specs


def _read_states(
    arrays: Mapping[str, NDArray], specs: ModelSpecs, precision: str
) -> Iterator[ModelState]:
    size = arrays["size"]
    require(size.shape == (len(specs),) and (size <= specs.max_dictionary).all(), "size")
    factored, covered = size * specs.trait("has_factor"), size * specs.trait("has_covariance")
    is_wide = arrays["promoted"] | ~specs.trait("takes_blocks") | (precision == "double")
    is_wide &= precision != "single"
    triangle = covered * (covered + 1) // 2
    lengths = {
        "dictionary": size * specs.n_inputs,
        "theta": size * specs.n_outputs,
        "energy": np.full(len(size), specs.n_outputs),
        "counts": size * specs.trait("has_counts"),
        "factor": factored * (factored + 1) // 2,
        "covariance32": triangle * ~is_wide,
        "covariance64": triangle * is_wide,
    }
    parts = {name: pieces(arrays[name], length, name) for name, length in lengths.items()}
    for model, m in enumerate(size.tolist()):
        part = {name: next(values) for name, values in parts.items()}
        factor, covariance = np.zeros((factored[model],) * 2), np.zeros((covered[model],) * 2)
        factor[lower_triangle(len(factor))] = part["factor"]
        stored = part["covariance64" if is_wide[model] else "covariance32"]
        covariance[lower_triangle(covered[model])] = covariance.T[
            lower_triangle(covered[model])
        ] = stored
        yield ModelState(
            dictionary=part["dictionary"].reshape(m, specs.n_inputs[model]),
            factor=factor,
            covariance=covariance,
            theta=part["theta"].reshape(m, specs.n_outputs),
            counts=part["counts"],
            energy=part["energy"],
            **{name: arrays[name][model].item() for name in _SCALARS},
        )
