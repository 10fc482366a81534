"""gpu-krls doctor"""

import platform
from argparse import Namespace
from collections.abc import Callable
from importlib import metadata
from typing import Any

import numpy as np

from gpu_krls import __version__
from gpu_krls.cli.display import progress_shown
from gpu_krls.datasets import mackey_glass
from gpu_krls.engines.choice import check_device
from gpu_krls.engines.cpu.threads import thread_count
from gpu_krls.engines.cuda.runtime import gpu_count, open_gpu
from gpu_krls.engines.cuda.sources import KERNEL_FOLDER
from gpu_krls.errors import DeviceError
from gpu_krls.models.batch import KRLSBatch
from gpu_krls.models.estimators import KRLS, Forecaster
from gpu_krls.reference import Kernel, ReferenceKRLS

_PACKAGES = (
    "numpy",
    "scipy",
    "numba",
    "scikit-learn",
    "pandas",
    "distributed",
    "nvtx",
    "cupy",
    "cupy-cuda12x",
    "cupy-cuda13x",
    "nvidia-cuda-nvrtc",
    "nvidia-cuda-nvrtc-cu12",
    "nvidia-cusolver",
    "nvidia-cusolver-cu12",
)
_TOLERANCE = 1e-4


def _largest_error(device: str) -> float:
    """Over growth, blocks, single samples, predictions and the direct solver."""
    windows = np.lib.stride_tricks.sliding_window_view(mackey_glass(706), 7)
    X, y, widths = windows[:, :-1], windows[:, -1], [0.4, 1.0]
    batch = KRLSBatch(widths, 1e-3, ridge=1e-6, device=device)
    found = [
        batch.update(X[:600], y[:600]),
        batch.update(X[600:603], y[600:603]),
        batch.predict(X[603:]),
    ]
    expected = []
    for width in widths:
        reference = ReferenceKRLS(Kernel(width), 1e-3, 1e-6)
        expected.append(np.r_[reference.update(X[:603], y[:603]), reference.predict(X[603:])])
    model = KRLS(widths[0], 1e-3, 1e-6, scale=False, solver="direct", device=device)
    direct_errors = model.fit(X[:603], y[:603]).predict(X[603:]) - expected[0][603:]
    return float(np.abs(np.append(np.hstack(found) - expected, direct_errors)).max())


def _compile(device: str, progress: Callable[[float], None]) -> None:
    """All that a fit can need, so that later runs start at once, in an image too."""
    windows = np.lib.stride_tricks.sliding_window_view(mackey_glass(406), 7)
    X, y = windows[:, :-1], windows[:, -1]
    # The first model outgrows its memory. The second is promoted once it has entries.
    settings: dict[str, Any] = {"width": 0.1, "method": ["ald", "ald", "tracker"]}
    settings |= {"penalty": [0.01, 1e4, 0], "max_dictionary": [400, 400, 9], "device": device}
    for done, precision in enumerate(("mixed", "double", "single"), 1):
        batch = KRLSBatch(**settings, precision=precision)
        for rows in slice(40), slice(40, 41), slice(41, None):
            batch.update(X[rows], y[rows])
        batch.predict(X[:2], return_std=True)
        progress(done / 4)
    KRLS(0.1, 1e-3, precision="double", solver="direct", device=device).fit(X[:40], y[:40])
    Forecaster(4, calibration=20, device=device).fit(
        y[:150] + np.arange(150) ** 2 % 7
    ).predict_interval()


def _find_gpus(wanted: str) -> list[str]:
    usable = []
    try:
        for device in [wanted] if ":" in wanted else [f"cuda:{i}" for i in range(gpu_count())]:
            gpu = open_gpu(device)
            print(f"{gpu.device}: {gpu.name}, {gpu.free_bytes() / 2**30:.1f} GiB free")
            usable.append(gpu.device)
    except DeviceError as error:
        if wanted != "auto":
            raise
        print(error, "" if usable else "Work runs on the CPU.")
    return usable


def run(args: Namespace) -> int:
    print(f"gpu-krls {__version__}, Python {platform.python_version()}, {platform.platform()}")
    installed = {
        (package.name or "").lower().replace("_", "-"): package
        for package in metadata.distributions()
    }
    print(
        "packages:", ", ".join(f"{n} {installed[n].version}" for n in _PACKAGES if n in installed)
    )
    print(f"kernels: {len(list(KERNEL_FOLDER.glob('*.cu*')))} files in {KERNEL_FOLDER}")
    print(f"cpu: {thread_count()} threads")
    devices = [] if check_device(args.device) == "cpu" else _find_gpus(args.device)
    passed = True
    for device in ["cpu", *devices]:
        with progress_shown(f"Checking {device}") as progress:
            error = _largest_error(device)
            _compile(device, progress)
        passed &= error < _TOLERANCE
        verdict = "ok" if error < _TOLERANCE else "WRONG: do not use this device"
        print(f"accuracy on {device}: within {error:.1e} of the float64 reference: {verdict}")
    return 0 if passed else 1
