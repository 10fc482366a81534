"""Compiles the emulator, and CUDA source for it, with g++. Builds are kept by content."""

import ctypes
import functools
import hashlib
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build" / "emulator"
COMMON = ["g++", "-std=c++17", "-fPIC", "-fno-strict-aliasing", "-Wall", "-Wno-unknown-pragmas"]
FLAGS = {
    "fast": ["-O2", "-ftree-vectorize"],
    "checked": [
        "-O1",
        "-fsanitize=thread,bounds,alignment",
        "--param=tsan-instrument-func-entry-exit=0",
    ],
    "counted": ["-O1", "-ffixed-xmm15"],
}


def _run(command):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"g++ failed:\n{done.stderr[:4000]}")


def _count_multiplications(assembly):
    """Count before each one, in a register that g++ was told to leave, setting no flags."""

    def counted(match):
        counter = f"multiplications+{8 * (match[1] == 's')}(%rip)"
        add = f"movq {counter}, %xmm15; paddq counting_step(%rip), %xmm15; movq %xmm15, {counter}"
        return f"\t{add}\n{match[0]}"

    assembly.write_text(re.sub(r"^\tmuls([sd])\t", counted, assembly.read_text(), flags=re.M))


def _library(sources, flags):
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the emulator needs Linux and g++")
    headers = [path.read_text() for path in sorted(HERE.glob("*.h"))]
    key = hashlib.sha256(repr((sources, headers, COMMON, flags)).encode()).hexdigest()[:20]
    target = BUILD / f"{key}.so"
    if not target.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
            parts = [Path(scratch, f"{number}.s") for number in range(len(sources))]
            for source, path in zip(sources, parts, strict=True):
                path.with_suffix(".cpp").write_text(source)
                _run([*COMMON, *flags, "-I", HERE, "-S", path.with_suffix(".cpp"), "-o", path])
                if "__global__" in source and re.search(r"(\.comm\t|\.bss\.)_ZZ", path.read_text()):
                    # g++ drops the section there, and the memory would go unchecked.
                    raise RuntimeError("declare __shared__ memory outside templates")
                if flags == FLAGS["counted"]:
                    _count_multiplications(path)
            # Linked without the sanitizer flags, so that the hooks are checker.cpp's.
            _run(["g++", "-shared", "-Wl,-Bsymbolic", *parts, "-o", Path(scratch, "built.so")])
            Path(scratch, "built.so").replace(target)
    return str(target)


@functools.cache
def machine():
    sources = [(HERE / name).read_text() for name in ("scheduler.cpp", "checker.cpp")]
    # PyDLL keeps the GIL: there is one emulated device, and it runs one launch at a time.
    library = ctypes.PyDLL(_library(sources, ["-O2"]), mode=ctypes.RTLD_GLOBAL)
    library.launch.restype = ctypes.c_char_p
    library.note_allocation.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    library.forget_allocation.argtypes = [ctypes.c_void_p]
    library.finish_trace.restype = ctypes.c_size_t
    return library


def kernel_names(source):
    return re.findall(r"__global__ void\s+(?:__launch_bounds__\([\w, ]+\)\s+)?(\w+)\(", source)


@functools.cache
def compile_kernels(source, mode="fast"):
    machine()
    if mode == "counted" and platform.machine() != "x86_64":
        pytest.skip("the emulator counts only x86-64 instructions")
    launchers = "".join(f"EMULATE({name})\n" for name in kernel_names(source))
    text = f'#include "cuda.h"\n{source}\n{launchers}'
    return ctypes.CDLL(_library([text], FLAGS[mode]))
