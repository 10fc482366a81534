"""Runs each section in a process of its own, prints a table for it, and writes all as JSON."""

import argparse
import importlib
import json
import os
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

# Per section: its module, and whether it is held to one core.
SECTIONS = {
    "python_calls": ("interfaces", True),
    "command_calls": ("interfaces", False),
    "one_model": ("one_model", True),
    "long_runs": ("one_model", True),
    "prediction": ("one_model", True),
    "tables": ("tables", True),
    "further_tables": ("tables", True),
    "frames": ("tables", True),
    "defaults": ("sweeps", True),
    "ladder": ("tables", True),
    "local_models": ("local_models", True),
    "local_growth": ("local_models", True),
    "classifiers": ("classifiers", True),
    "mistyped_targets": ("robustness", True),
    "claims": ("robustness", True),
    "coverage": ("robustness", True),
    "ids": ("many", True),
    "id_growth": ("many", True),
    "targets": ("many", True),
    "leave_one_out": ("many", True),
    "sweeps": ("sweeps", False),
    "two_cores": ("sweeps", False),
    "two_workers": ("sweeps", False),
    "large_models": ("batches", False),
    "streams": ("batches", True),
    "methods": ("methods", True),
    "detail": ("methods", True),
    "budgets": ("drift", True),
    "long_window": ("drift", True),
    "narrow_budgets": ("drift", True),
    "growth": ("growth", False),
    "forecasts": ("forecasts", True),
    "forecast_jobs": ("forecasts", True),
    "rules": ("rules", True),
    "forecast_growth": ("forecasts", False),
    "files": ("files", False),
    "workloads": ("whole_calls", False),
    "verified_grid": ("whole_calls", False),
    "workload_peers": ("whole_calls", False),
    "device_choice": ("whole_calls", False),
    "solvers": ("against", True),
    "host_time": ("host_time", True),
    "against": ("against", True),
    "emulated": ("emulated", True),
    "gpu_sweep": ("gpu", False),
    "gpu_peers": ("gpu", False),
    "gpu_himalaya": ("gpu", False),
    "tuning": ("gpu", False),
    "profile": ("gpu", False),
}
_ON_A_GPU = (
    "prediction",
    "sweeps",
    "large_models",
    "streams",
    "budgets",
    "workloads",
    "verified_grid",
    "workload_peers",
    "device_choice",
    "gpu_peers",
    "gpu_himalaya",
    "tuning",
    "profile",
)
_NEED_A_CHECKOUT = ("against", "solvers", "host_time")
_NEED_A_GPU = ("workload_peers", "device_choice")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "sections", nargs="*", help=f"default: all that suit the device, of {', '.join(SECTIONS)}"
    )
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument(
        "--data",
        help="the folder with the sunspot and Niño files, regression/, uci/, frames/ and series/; "
        "without it they are left out",
    )
    parser.add_argument(
        "--against", metavar="FOLDER", help="another checkout, to time beside this one"
    )
    parser.add_argument("--json", default="build/bench.json", help="default: build/bench.json")
    parser.add_argument(
        "--quick", action="store_true", help="a test of the benchmark, not a result"
    )
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.sections) - SECTIONS.keys():
        parser.error(f"there is no section {unknown.pop()}")
    for name in set(_NEED_A_CHECKOUT) & set(options.sections):
        if not options.against:
            parser.error(f"the section {name} needs --against FOLDER")
    return options


def _measure(name: str, options: argparse.Namespace) -> dict[str, Any]:
    from threadpoolctl import threadpool_info

    from bench.harness import Run, limits

    run = Run(options.device, options.data, options.quick, options.against)
    rows = []
    for row in getattr(importlib.import_module(f"bench.{SECTIONS[name][0]}"), name)(run):
        rows.append(row)
        print(f"{name}: {', '.join(map(_cell, row.values()))}", file=sys.stderr)  # as it goes
    blas = {
        f"{lib['prefix']} {lib['version']} {lib.get('architecture')}"
        for lib in threadpool_info()
        if lib["user_api"] == "blas"
    }
    used_limits = any("share of limit" in row for row in rows)
    return {
        "rows": rows,
        "blas": sorted(blas),
        "limits": vars(limits(options.device)) if used_limits else None,
    }


def _machine(device: str) -> dict[str, Any]:
    from gpu_krls import __version__
    from gpu_krls.engines.cpu.simd import VECTOR_BYTES
    from gpu_krls.engines.cpu.threads import thread_count
    from gpu_krls.engines.cuda.runtime import open_gpu

    described = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    model = re.search(r"model name\s*: (.*)", described)
    return {
        "cpu": model[1] if model else platform.processor(),
        "cores": thread_count(),
        "vector bits": VECTOR_BYTES * 4,
        "gpu": open_gpu(device).name if device == "cuda" else None,
        "python": platform.python_version(),
        "gpu_krls": __version__,
    } | {name: metadata.version(name) for name in ("numpy", "scipy", "numba", "scikit-learn")}


def _cell(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def main() -> int:
    options = _options()
    if options.child:
        print(json.dumps(_measure(options.sections[0], options)))
        return 0
    from gpu_krls.cli.display import print_table

    on_a_cpu = [name for name, (module, _) in SECTIONS.items() if module not in ("gpu", "against")]
    on_a_cpu = [name for name in on_a_cpu if name not in _NEED_A_GPU]
    usual = [*(_ON_A_GPU if options.device == "cuda" else on_a_cpu)]
    usual += _NEED_A_CHECKOUT[: 1 if options.device == "cuda" else 2] if options.against else []
    results, failed = {"machine": _machine(options.device), "quick": options.quick}, False
    print(results["machine"], flush=True)
    # The first two would hold some of the peers to older vector instructions.
    unwanted = "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE"
    environment = {name: value for name, value in os.environ.items() if name not in unwanted}
    flags = [word for word in sys.argv[1:] if word not in options.sections]
    for name in options.sections or usual:
        one_core = (
            {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"} if SECTIONS[name][1] else {}
        )
        command = [sys.executable, "-m", "bench", name, "--child", *flags]
        child = subprocess.run(
            command, env=environment | one_core, stdout=subprocess.PIPE, text=True
        )
        print(f"\n{name}{', one core' if one_core else ''}{': FAILED' if child.returncode else ''}")
        if child.returncode:
            failed = True
            continue
        results[name] = json.loads(child.stdout.splitlines()[-1])
        rows = results[name]["rows"]
        header = list(dict.fromkeys(key for row in rows for key in row))
        print_table(
            header, ([_cell(row.get(key, "")) for key in header] for row in rows), sys.stdout
        )
        Path(options.json).parent.mkdir(parents=True, exist_ok=True)
        Path(options.json).write_text(
            json.dumps(results, indent=1, ensure_ascii=False) + "\n", "utf-8"
        )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
