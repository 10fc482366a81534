"""Compiles CUDA source as CuPy would, with no GPU. Only this file uses CuPy's private API."""

import io
import re
from unittest import SkipTest, mock

from gpu_krls.engines.cuda.programs import FILES, Geometry, program
from gpu_krls.engines.cuda.sources import Program

ARCHITECTURES = (75, 80, 90, 120)


def _compile(source, target, kind, *options):
    try:
        from cupy.cuda import compiler
    except ImportError:
        raise SkipTest("needs the nvrtc, cuda12 or cuda13 extra") from None
    log = io.StringIO()
    with mock.patch.object(
        compiler, "_get_arch_for_options_for_nvrtc", return_value=(f"-arch={target}", kind)
    ):
        options = (*Program.OPTIONS, "-ftz=true", *options)
        code, _ = compiler.compile_using_nvrtc(source, options, log_stream=log)
    return code, log.getvalue().replace("\0", "")


def resources(source, architecture):
    """Per kernel, its registers and its bytes of spills and shared memory. Warnings are errors."""
    _, log = _compile(source, f"sm_{architecture}", "cubin", "--ptxas-options=-v")
    assert "warning" not in log, log
    kernels = {}
    for name, text in re.findall(r"entry function '(\w+)'(.*?Used[^\n]*)", log, re.DOTALL):
        shared = re.search(r"(\d+) bytes smem", text)
        kernels[name] = {
            "registers": int(re.search(r"Used (\d+) registers", text)[1]),
            "spills": sum(map(int, re.findall(r"(\d+) bytes spill", text))),
            "shared": int(shared[1]) if shared else 0,
        }
    return kernels


def ptx_by_kernel(source):
    code, _ = _compile(source, "compute_90", "ptx")
    parts = re.split(r"\.entry (\w+)\(", code.decode())
    return dict(zip(parts[1::2], parts[2::2], strict=True))


if __name__ == "__main__":
    for name in FILES:
        source = program(name, "mixed", name == "filter", Geometry()).source
        for kernel, used in resources(source, 90).items():
            print(f"{kernel:14} {used}")
