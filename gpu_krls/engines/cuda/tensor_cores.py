"""The check that a program with tensor cores passes before its first use."""

import warnings
from dataclasses import replace

import numpy as np

from gpu_krls.engines.cuda.programs import CHECKED_SIZE, Geometry, program
from gpu_krls.engines.cuda.runtime import Gpu
from gpu_krls.engines.interface import Precision
from gpu_krls.engines.table import float_types
from gpu_krls.errors import DeviceWarning


def get_checked_geometry(
    gpu: Gpu, name: str, precision: Precision, promoted: bool, geometry: Geometry
) -> Geometry:
    """Return `geometry`, or its scalar form if this program's tensor cores give wrong products."""
    if not geometry.float64_mma:
        return geometry
    code = program(name, precision, promoted, geometry)
    if code.source not in gpu.check_results:
        values = np.random.default_rng(0).uniform(-1, 1, (2, CHECKED_SIZE, CHECKED_SIZE))
        mismatch = gpu.full(1, 0, np.int32)
        kernels = "check_real", "check_gain"
        thread_counts = geometry.threads(precision, promoted)
        dtypes = float_types(precision, promoted)
        for kernel, thread_count, dtype in zip(kernels, thread_counts, dtypes, strict=True):
            gpu.launch(code, kernel, 1, thread_count, gpu.upload(values, dtype), mismatch)
        gpu.check_results[code.source] = not gpu.download(mismatch)[0]
        if not gpu.check_results[code.source]:
            warnings.warn(
                f"A test product on the tensor cores of {gpu.name} differs from the scalar one, "
                "so the slower scalar products are used.",
                DeviceWarning,
                stacklevel=2,
            )
    if gpu.check_results[code.source]:
        return geometry
    return replace(Geometry(), block=geometry.block, tile=geometry.tile, slice=geometry.slice)
