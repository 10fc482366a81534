"""Tensor cores are used only on sm_90, and only after a check of their products."""

import pytest

from gpu_krls import KRLS, DeviceWarning
from tests.emulator import emulated_gpu
from tests.support import assert_close, smooth_problem


def fit_and_predict(device):
    X, y = smooth_problem(200)
    return KRLS(1, 0.05, solver="direct", device=device).fit(X, y).predict(X)


@pytest.mark.parametrize("tensor_cores", [False, True])
def test_each_program_with_tensor_cores_is_checked_once(tensor_cores):
    with emulated_gpu(tensor_cores=tensor_cores) as cupy:
        fit_and_predict("cuda")
        check_count = cupy.launches["check_real"]
        assert_close(fit_and_predict("cuda"), fit_and_predict("cpu"), 1e-9)
    assert cupy.launches["check_real"] == check_count
    assert (check_count > 0) == tensor_cores


def test_wrong_tensor_core_products_give_a_warning_and_the_scalar_result():
    correct = "sums[r + n / 2][c + n % 2] = d[n];"
    transposed = "sums[r + n % 2][c + n / 2] = d[n];"
    with emulated_gpu(tensor_cores=True) as cupy:
        compile_module = cupy.RawModule
        cupy.RawModule = lambda code, options: compile_module(
            code.replace(correct, transposed), options
        )
        with pytest.warns(DeviceWarning, match="tensor cores of emulated GPU differs"):
            actual = fit_and_predict("cuda")
    assert_close(actual, fit_and_predict("cpu"), 1e-9)
