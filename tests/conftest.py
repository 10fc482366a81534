import os
from types import SimpleNamespace

import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits

from gpu_krls import DeviceError
from gpu_krls.cli.main import main
from gpu_krls.engines.cuda import runtime
from gpu_krls.engines.cuda.runtime import open_gpu
from tests.emulator import emulated_gpu

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
# Tests run side by side, where BLAS's threads would only wait for each other.
threadpool_limits(1, "blas")
os.environ["OPENBLAS_NUM_THREADS"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            open_gpu("cuda")
        except DeviceError as error:
            if os.environ.get("GPU_KRLS_REQUIRE_GPU"):
                raise
            pytest.skip(str(error).split(" (")[0])
        if os.environ.get("GPU_KRLS_NO_POOL"):
            __import__("cupy").cuda.set_allocator(None)


@pytest.fixture(autouse=True)
def _own_compiled_mark(tmp_path_factory, monkeypatch, request):
    """The emulator must not tell a real GPU that its kernels are cached."""
    mark = tmp_path_factory.getbasetemp() / f"compiled-{id(request.node)}"
    monkeypatch.setattr(runtime, "_compiled_mark", lambda: mark)


@pytest.fixture
def emulator():
    """device="cuda" is the emulator, whose stand-in for CuPy this is."""
    with emulated_gpu() as cupy:
        yield cupy


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def cupy(request):
    """CuPy, or its stand-in."""
    return (
        request.getfixturevalue("emulator") if request.param == "emulated" else __import__("cupy")
    )


@pytest.fixture(params=["cpu", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on every engine."""
    if request.param == "emulated":
        request.getfixturevalue("emulator")
    return "cpu" if request.param == "cpu" else "cuda"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        code = main(line.split())
        out, err = capsys.readouterr()
        assert code == status, err
        return SimpleNamespace(out=out, err=err)

    return run
