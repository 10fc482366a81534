"""All that needs a real GPU, within a set time and with no network: python -m bench.gpu_check"""

import argparse
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).parents[1]

_PYTEST = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "-p", "no:cacheprovider"]
_EVERY_KERNEL = [*_PYTEST, "tests/engines/test_kernel_safety.py"]
# In a process of its own, so that this one holds no memory on the GPU.
_PROBE = """
import sys
from gpu_krls import DeviceError
from gpu_krls.engines.cuda.runtime import open_gpu
try:
    print(open_gpu("cuda").name)
except DeviceError as error:
    sys.exit(str(error))
"""
_PACKAGES = (
    "numpy scipy numba scikit-learn pandas pyarrow narwhals matplotlib joblib psutil rich "
    "threadpoolctl filelock pytest hypothesis nvtx polars openpyxl pooch distributed himalaya "
    "torch gpytorch jax"
)
_MAX_TEST_WORKERS = 10
_SPARE_SECONDS = 10  # to start and to write the verdicts


@dataclass(frozen=True)
class Step:
    name: str
    command: Sequence[str]
    weight: float  # its share of the time. With 0 it runs in the background, beside all the others.
    environment: Mapping[str, str] = field(default_factory=dict)


def steps(options: argparse.Namespace) -> list[Step]:
    """The most telling first. Each benchmark checks its results before it times them."""
    data = ["--data", str(options.data.resolve())] if options.data else []

    def bench(name: str, weight: float, *words: str) -> Step:
        results = options.out.resolve().with_name(f"{options.out.stem}-{name}.json")
        command = [sys.executable, "-m", "bench", "--device", "cuda", "--json", str(results)]
        return Step(name, [*command, *data, *words], weight)

    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    # CuPy makes calls that it expects to fail.
    strictness = "--error-exitcode", "1", "--report-api-errors", "no"
    files = {"GPU_KRLS_DATA": data[1]} if data else {}
    against = ["against", "--against", str(options.against.resolve())] if options.against else []
    workers = ["-n", str(min(os.cpu_count() or 1, _MAX_TEST_WORKERS))] if find_spec("xdist") else []
    doctor = [sys.executable, "-m", "gpu_krls", "doctor", "--device"]
    return [
        bench("benchmark", 5, "large_models", "streams", "gpu_sweep"),
        bench("workloads", 12, "workloads"),
        *([bench("against", 9, *against)] if against else []),
        Step("tests", [*_PYTEST, *workers], 18, files),
        bench("tuning", 9, "tuning", "profile"),
        *(
            # To memcheck, CuPy's pool is one allocation.
            Step(
                tool,
                [sanitizer, "--tool", tool, *strictness, *_EVERY_KERNEL],
                5,
                {"GPU_KRLS_NO_POOL": "1"},
            )
            for tool in ("memcheck", "racecheck", "synccheck")
        ),
        bench("peers", 13, "workload_peers", "gpu_peers"),
        bench("himalaya", 5, "gpu_himalaya"),
        bench("choice", 20, "device_choice"),
        Step("doctor", [*doctor, "cuda"], 3),
        # Each of these keeps one core busy for a minute or two, and hardly uses the GPU.
        Step("compile", [*doctor, "cpu"], 0),
        bench("verify", 0, "verified_grid"),
    ]


def versions() -> str:
    """Read without importing any, so that it shows why an import fails."""
    found = {(one.name or "").lower().replace("_", "-"): one for one in metadata.distributions()}
    names = [*_PACKAGES.split(), *sorted(n for n in found if re.search("^cupy|nvrtc|cusolver", n))]
    each = (f"{name} {found[name].version if name in found else 'absent'}" for name in names)
    return f"Python {platform.python_version()}, {', '.join(each)}"


def _run(step: Step, seconds: float, log: TextIO) -> str:
    environment = {**os.environ, "GPU_KRLS_REQUIRE_GPU": "1", "PYTHONUNBUFFERED": "1"}
    try:
        process = subprocess.Popen(
            step.command,
            cwd=ROOT,
            env=environment | dict(step.environment),
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    except OSError as error:
        return f"FAILED: {error}"
    try:
        return "FAILED" if process.wait(max(seconds, 0)) else "passed"
    except subprocess.TimeoutExpired:
        return "FAILED: out of time"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _run_and_capture(step: Step, seconds: float) -> tuple[str, float, str]:
    """Return the step's verdict, its duration and its output."""
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        verdict = _run(step, seconds, output)
        output.seek(0)
        return verdict, time.monotonic() - start, output.read()


def run_steps(chosen: Sequence[Step], deadline: float, log: TextIO) -> bool:
    """Each gets its share of the time that is left, so one that hangs starves no other."""
    verdicts = []

    def report(step: Step, verdict: str, seconds: float) -> None:
        verdicts.append(verdict)
        for file in log, sys.stdout:
            print(f"{step.name}: {verdict} ({seconds:.0f} s)", file=file, flush=True)

    foreground = [step for step in chosen if step.weight]
    background = [step for step in chosen if not step.weight]
    with ThreadPoolExecutor() as pool:
        seconds = deadline - time.monotonic()
        futures = [pool.submit(_run_and_capture, step, seconds) for step in background]
        for index, step in enumerate(foreground):
            print(f"\n=== {step.name}", file=log, flush=True)
            start = time.monotonic()
            share = step.weight / sum(later.weight for later in foreground[index:])
            verdict = _run(step, share * (deadline - start), log)
            report(step, verdict, time.monotonic() - start)
        for step, future in zip(background, futures, strict=True):
            verdict, seconds, output = future.result()
            print(f"\n=== {step.name}\n{output}", end="", file=log)
            report(step, verdict, seconds)
    return all(verdict == "passed" for verdict in verdicts)


def _options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument(
        "steps",
        nargs="*",
        help="default: all of benchmark, workloads, against, tests, tuning, memcheck, racecheck, "
        "synccheck, peers, himalaya, choice, doctor, compile and verify",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default="gpu-check.txt",
        help="the log, with the figures as JSON beside it; default: gpu-check.txt",
    )
    parser.add_argument("--seconds", type=float, default=570, help="for all steps; default: 570")
    parser.add_argument(
        "--data", type=Path, help="the directory with uci/ and the sunspot, Niño and kafbox files"
    )
    parser.add_argument(
        "--against", type=Path, metavar="FOLDER", help="another checkout, to time beside this one"
    )
    options = parser.parse_args(arguments)
    if options.data and not options.data.is_dir():
        parser.error(f"{options.data} is no folder")
    if options.against and not (options.against / "gpu_krls").is_dir():
        parser.error(f"{options.against} is no checkout of gpu_krls")
    if not options.seconds > _SPARE_SECONDS:
        parser.error(f"--seconds must be above {_SPARE_SECONDS}")
    if options.out.is_dir():
        parser.error(f"--out must name a file, and {options.out} is a folder")
    if "against" in options.steps and not options.against:
        parser.error("the step against needs --against FOLDER")
    names = [step.name for step in steps(options)]
    if unknown := set(options.steps) - set(names):
        parser.error(f"there is no step {unknown.pop()}, only {', '.join(names)}")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = _options(arguments)
    deadline = time.monotonic() + options.seconds - _SPARE_SECONDS
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text("")
    with options.out.open("a", encoding="utf-8") as log:
        for file in log, sys.stdout:
            print(versions(), file=file, flush=True)
        verdict = _run(Step("GPU", [sys.executable, "-c", _PROBE], 0), options.seconds / 4, log)
        print([verdict, *options.out.read_text("utf-8").splitlines()[1:]][-1], flush=True)
        if verdict != "passed":
            return 1
        chosen = [step for step in steps(options) if step.name in (options.steps or [step.name])]
        passed = run_steps(chosen, deadline, log)
    print(f"Everything is in {options.out}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
