"""What each method and kernel is. Saved models hold the ids, so an id never changes.

The command's help reads this, so it imports nothing heavy.
"""

from collections import namedtuple
from typing import Any, NamedTuple


class KernelKind(NamedTuple):
    id: int
    is_radial: bool  # a function of a distance that is 1 at 0; or else of the dot product


class MethodKind(NamedTuple):
    id: int
    settings: tuple[str, ...] = ()  # that only some methods take
    takes_blocks: bool = False  # It runs the block recursion, with weights and a float32 P.
    has_budget: bool = False  # It admits every sample, and drops an entry when it is full.
    has_factor: bool = True  # Without R, θ holds the weights α themselves.
    has_covariance: bool = False
    has_counts: bool = False  # of each entry's samples, in one more row of θᵀ
    has_variance: bool = False  # even with no penalty


KERNELS = {
    "gaussian": KernelKind(0, is_radial=True),
    "laplace": KernelKind(1, is_radial=True),
    "matern32": KernelKind(2, is_radial=True),
    "matern52": KernelKind(3, is_radial=True),
    "polynomial": KernelKind(4, is_radial=False),
    "linear": KernelKind(5, is_radial=False),
    "manhattan": KernelKind(6, is_radial=True),
}
_TRACKS = {"has_budget": True, "has_covariance": True, "has_variance": True}
METHODS = {
    "ald": MethodKind(0, ("threshold", "ridge", "penalty"), takes_blocks=True, has_covariance=True),
    "sliding_window": MethodKind(1, ("ridge",), has_budget=True),
    "fixed_budget": MethodKind(2, ("ridge",), has_budget=True),
    "tracker": MethodKind(3, ("ridge", "forgetting"), **_TRACKS),
    "knlms": MethodKind(4, ("ridge", "step", "coherence"), has_factor=False),
    "quantized": MethodKind(5, ("penalty", "radius"), has_counts=True),
    "extended": MethodKind(6, ("ridge", "forgetting", "transition", "drift"), **_TRACKS),
}


def _ids(kinds: dict[str, Any]) -> Any:
    return namedtuple("Ids", kinds)(*(kind.id for kind in kinds.values()))


KERNEL, METHOD = _ids(KERNELS), _ids(METHODS)
"""For compiled code, as in `KERNEL.gaussian`. CUDA has them as macros, as in GAUSSIAN."""
KERNEL_NAMES, METHOD_NAMES = (dict(zip(ids, ids._fields, strict=True)) for ids in (KERNEL, METHOD))
