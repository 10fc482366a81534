"""`Engine.evidence` on a GPU: the launches of kernels/cholesky.cu and kernels/evidence.cu.

Every row is admitted, so all sizes are known in advance. A batch takes one workspace, two uploads
and one download, and no record is read back.
"""

from collections.abc import Sequence

import numpy as np

from gpu_krls.engines.cuda.programs import (
    CALL,
    EVIDENCE_ROWS,
    MODEL_THREADS,
    WARP,
    Geometry,
    program,
    tasks,
)
from gpu_krls.engines.cuda.runtime import Gpu, address_of
from gpu_krls.engines.interface import FIRST_WIDTH, Floats, Integers, Samples
from gpu_krls.engines.table import Offsets, Records, divide_up, pack, row_start

_GEOMETRY = Geometry()
_TILE = _GEOMETRY.tile


def compute_layout(records: Records, output_count: int, row_step: int) -> tuple[Offsets, Integers]:
    """Return the offset of each array in a model's workspace, and its size in bytes."""
    capacity = records["capacity"].astype(np.int64)
    return pack(
        {
            "factor": 8 * row_start(capacity, row_step),
            "dictionary": 8 * capacity * records["n_inputs"],
            "theta": 8 * capacity * output_count,
            "alpha": 8 * capacity * output_count,
            "vectors": 8 * (_TILE * _TILE + capacity * max(_TILE, output_count)),
        }
    )


def compute_evidence(
    gpu: Gpu,
    samples: Samples,
    records: Records,
    transforms: Sequence[Floats],
    offsets: Offsets,
    sizes: Integers,
) -> Floats:
    """Return the terms of the models of `records`, each of which has its rows as its `size`.

    `transforms` are those of `Call`, on the host. The rest is from `compute_layout`.
    """
    column_count = transforms[0].shape[1]
    output_count = transforms[-1].shape[1]
    strip_counts = divide_up(records["size"], EVIDENCE_ROWS)
    strips = tasks(np.arange(len(records)), strip_counts)
    workspace = gpu.empty(int(sizes.sum()), np.uint8)
    partial_sums = gpu.empty((len(strips), 2, FIRST_WIDTH + column_count), np.float64)
    addresses = address_of(workspace) + sizes.cumsum() - sizes
    for name, offset in offsets.items():
        records[name] = addresses + offset
    table, strip_list, *device_transforms = gpu.upload_together([records, strips, *transforms])
    call_fields = *map(address_of, samples), 0, *map(address_of, device_transforms)
    call_sizes = column_count, output_count, output_count, _TILE
    call = gpu.upload_records(np.array([(*call_fields, *call_sizes)], CALL))
    code = program("evidence", "double", False, _GEOMETRY)

    def launch_step(kernel: str, splits: int, threads: int, top: int = 0) -> None:
        arguments = table, call, np.int32(splits), np.int32(top)
        gpu.launch(code, kernel, len(records) * splits, threads, *arguments)

    side = int(divide_up(records["size"].max(), _TILE))
    launch_step("gather_rows", side, _TILE)
    launch_step("evaluate_triangle", _count_tiles(side), MODEL_THREADS)
    for block in range(side):
        top = block * _TILE
        launch_step("factorize_diagonal", 1, MODEL_THREADS, top)
        launch_step("solve_panel", side, _TILE, top)
        trailing_tiles = _count_tiles(side) - _count_tiles(block + 1)
        launch_step("update_trailing", trailing_tiles, _GEOMETRY.float64_threads, top)
    launch_step("solve_alpha", output_count, MODEL_THREADS)
    gpu.launch(code, "evidence", len(strips), WARP, strip_list, table, call, partial_sums)
    with gpu.phase("wait"):
        terms = np.add.reduceat(gpu.download(partial_sums), strip_counts.cumsum() - strip_counts)
    terms[np.isnan(terms[:, 0, 0])] = np.nan
    return terms


def _count_tiles(side: int) -> int:
    """In a lower triangle of `side` rows of tiles."""
    return side * (side + 1) // 2
