"""The table through which compiled code reaches each model, and the layout of a model's memory.

kernels/model.cuh declares the same record for CUDA.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpu_krls.engines.interface import STATUSES, Integers, ModelSpecs, Precision

# A model that needs something of the host pauses before it commits any of its current block.
RUNNING, NEEDS_ROOM, NEEDS_DOUBLE, FAILED = range(4)

TRAITS = ("is_radial", "takes_blocks", "has_budget", "has_factor", "has_covariance", "has_counts")
"""What a record repeats of its kernel's and its method's rows in kinds.py."""

TRACKER_JITTER = 1e-6
"""What the trackers add to the diagonal of K. Their `ridge` setting is the noise."""

PROMOTION_NORM = 1e5
"""A float32 P cannot take a sample whose ‖a‖², with its weight, is above this."""

WIDE_SAMPLES = 512
"""A model's first samples move θ the most, and so would show A's rounding. Theirs is found in R's
type."""

ALIGNMENT = 64
SCRATCH_VECTORS = 4

MODEL = np.dtype(
    [
        # Addresses. R and P are packed lower triangles. Any other row is `capacity` long.
        ("factor", "i8"),  # R, with zeros after the diagonal
        ("covariance", "i8"),  # P, or a tracker's K − Σ
        ("dictionary", "i8"),  # Dᵀ: a row per input
        ("theta", "i8"),  # θᵀ: a row per output, and then any counts
        ("alpha", "i8"),  # αᵀ: a row per output, computed when a prediction needs it
        ("energy", "i8"),  # one value per output
        ("vectors", "i8"),  # scratch rows, for the methods that take no blocks
        # The rows of the current call: see interface.Rows.
        ("cursor", "i8"),
        ("stop", "i8"),
        ("first_row", "i8"),
        ("destination", "i8"),
        ("samples_seen", "i8"),
        ("total_weight", "f8"),
        ("total_residual", "f8"),
        ("largest_diagonal", "f8"),
        ("largest_norm", "f8"),
        ("threshold", "f8"),
        ("ridge", "f8"),  # what is added to the diagonal of K
        ("penalty", "f8"),
        ("rise", "f8"),  # the part of the penalty still to be learned. Its rows are those of R
        ("noise", "f8"),
        *((name, "f8") for name in ("forgetting", "transition", "drift")),
        *((name, "f8") for name in ("step", "coherence", "radius")),
        ("linear", "f8"),
        ("method", "i4"),
        ("kernel", "i4"),
        *((name, "i4") for name in TRAITS),
        ("degree", "i4"),
        ("n_inputs", "i4"),
        ("max_dictionary", "i4"),
        ("capacity", "i4"),
        ("size", "i4"),
        ("status", "i4"),
        ("promoted", "i4"),  # `covariance` has the type of R
        ("alpha_is_current", "i4"),
        ("omits_noise", "i4"),  # from the standard deviations of the current call
        ("only_admits", "i4"),  # The current call extends D and R, and does not update P.
    ],
    align=True,
)
Records: TypeAlias = NDArray[np.void]
"""Rows of the table."""
Offsets: TypeAlias = dict[str, Integers]
"""In bytes, by array and model."""


class Format(NamedTuple):
    """What the memory of all a batch's models has in common."""

    n_outputs: int
    precision: Precision
    row_steps: tuple[int, int]  # A triangle's rows are multiples of these, in float32 and float64.


def new_table(specs: ModelSpecs) -> Records:
    table = np.zeros(len(specs), MODEL)
    for name in TRAITS:
        table[name] = specs.trait(name)
    table["promoted"] = table["takes_blocks"] == 0
    write_settings(table, specs)
    return table


def write_settings(table: Records, specs: ModelSpecs) -> None:
    for name in vars(specs).keys() & MODEL.fields.keys():  # type: ignore[union-attr]
        table[name] = getattr(specs, name)
    table["noise"] = specs.ridge
    table["ridge"] = np.where(table["has_counts"], specs.penalty, specs.ridge)
    table["ridge"][table["has_budget"] & table["has_covariance"] > 0] = TRACKER_JITTER
    # Where it admits nothing, the threshold only says how negative γ may get.
    table["threshold"] = np.where(table["takes_blocks"], specs.threshold, table["ridge"] / 2)


def statuses(models: Records) -> Integers:
    """Positions in STATUSES."""
    is_promoted = models["promoted"] & models["takes_blocks"]
    return np.where(models["status"] == FAILED, STATUSES.index("failed"), is_promoted)


def float_types(precision: Precision, promoted: bool) -> tuple[type[np.floating], ...]:
    """The type of R, D and θ (`Real` in compiled code), and the type of P (`Gain`)."""
    if precision == "single":
        return np.float32, np.float32
    return np.float64, np.float64 if promoted or precision == "double" else np.float32


def float_bytes(precision: Precision, promoted: ArrayLike) -> tuple[int, Integers]:
    real, gain = (np.dtype(kind).itemsize for kind in float_types(precision, False))
    return real, np.where(promoted, real, gain)


def divide_up(values: ArrayLike, step: int) -> Integers:
    return -(-np.asarray(values, np.int64) // step)


def round_up(values: ArrayLike, step: int) -> Integers:
    return divide_up(values, step) * step


def pack(sizes: Mapping[str, Integers]) -> tuple[Offsets, Integers]:
    """Lay parts end to end, aligned. Returns each part's offset and the total, in bytes."""
    padded = (np.array(list(sizes.values())) + (ALIGNMENT - 1)) & -ALIGNMENT
    ends = padded.cumsum(axis=0)
    return dict(zip(sizes, ends - padded, strict=True)), ends[-1]


def row_start(row: Any, step: Any) -> Any:
    """In a packed triangle, whose rows are rounded up to `step`. So the capacity has no say."""
    steps = row // step
    return (steps + 1) * step * (row - steps * step // 2)


def state_layout(models: Records, form: Format) -> tuple[Offsets, Integers]:
    """Where each array lies in the one allocation that holds a model."""
    capacity, n_outputs = models["capacity"].astype(np.int64), form.n_outputs
    real, gain = float_bytes(form.precision, models["promoted"])
    narrow, wide = (capacity * (capacity + step) // 2 for step in form.row_steps)  # `row_start`
    R, P = (wide if real == 8 else narrow) * real, np.where(gain == 8, wide, narrow) * gain
    row = capacity * real
    return pack(
        {
            "factor": R * models["has_factor"],
            "covariance": P * models["has_covariance"],
            "dictionary": row * models["n_inputs"],
            "alpha": row * n_outputs * models["has_factor"],  # Or else it lies where θ does.
            "theta": row * (n_outputs + models["has_counts"]),
            "energy": np.sign(capacity) * (n_outputs * real),
            "vectors": row * SCRATCH_VECTORS * (models["takes_blocks"] == 0),
        }
    )
