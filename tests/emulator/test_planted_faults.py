"""The emulator catches faults planted in the project's own kernels."""

import numpy as np
import pytest

from gpu_krls import KRLSBatch
from gpu_krls.engines.cuda.programs import TENSOR_GEOMETRY
from gpu_krls.engines.cuda.runtime import Gpu, open_gpu
from gpu_krls.engines.cuda.tensor_cores import get_checked_geometry
from tests.emulator import emulated_gpu
from tests.emulator.build import compile_kernels
from tests.emulator.device import KernelFault
from tests.support import smooth_problem

FAULTS = {
    "missing barrier": (
        "next_right.put(panels.right[side], k);\n            __syncthreads();",
        "next_right.put(panels.right[side], k);",
        "race in shared memory",
    ),
    "race between threads": (
        "shared.a[i];\n    __syncthreads();",
        "shared.a[i];\n    shared.u[0] = threadIdx.x;\n    __syncthreads();",
        "stream: race in shared memory",
    ),
    "race between blocks": (
        "model.alpha[task.output * stride + j] = sum;",
        "model.alpha[j] = sum;",
        "weights: race in global memory",
    ),
    "global overrun": (
        "(long long)PREDICT_ROWS);",
        "(long long)PREDICT_ROWS) + 1;",
        "predict: out of bounds: a read",
    ),
    "shared overrun": ("norms[BLOCK];", "norms[8];", "solve: out of bounds: an array index"),
    "skipped barrier": (
        "if (warp() != 0 || j >= m) return;",
        "if (warp() != 0 || j >= m) return; __syncthreads();",
        "weights: .* did not all reach the same barrier",
    ),
    "partial shuffle": (
        "const Real sum = warp_sum(parts[o][n]);",
        "const Real sum = lane() ? warp_sum(parts[o][n]) : 0;",
        "predict: only some lanes",
    ),
}


TENSOR_CORE_FAULTS = {
    "missing wait": ("wait_for_copies<STAGES - 2>();", "", "cp.async is copying to, with no wait"),
    "wait for too few": ("wait_for_copies<STAGES - 2>", "wait_for_copies<STAGES - 1>", "no wait"),
    "no barrier after the wait": (
        "wait_for_copies<STAGES - 2>();\n            __syncthreads();",
        "wait_for_copies<STAGES - 2>();",
        "shared memory",
    ),
}


def use_all_programs():
    X, Y = smooth_problem(40, outputs=2)
    batch = KRLSBatch(device="cuda")
    batch.update(X[:20], Y[:20])
    for row in range(20, 23):
        batch.update(X[row : row + 1], Y[row : row + 1])
    batch.update(X[:1], Y[:1])
    return batch.predict(X)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    sound, faulty, message = FAULTS[fault]
    with emulated_gpu(checked=True) as cupy:
        compile_module = cupy.RawModule
        cupy.RawModule = lambda code, options: compile_module(code.replace(sound, faulty), options)
        with pytest.raises(KernelFault, match=message):
            use_all_programs()


@pytest.mark.parametrize("fault", TENSOR_CORE_FAULTS)
def test_a_planted_fault_in_the_copy_pipeline_is_caught(fault):
    correct, faulty, message = TENSOR_CORE_FAULTS[fault]
    with emulated_gpu(checked=True, tensor_cores=True) as cupy:
        compile_module = cupy.RawModule
        cupy.RawModule = lambda code, options: compile_module(
            code.replace(correct, faulty), options
        )
        with pytest.raises(KernelFault, match=message):
            get_checked_geometry(open_gpu("cuda"), "chunk", "double", False, TENSOR_GEOMETRY)


@pytest.mark.parametrize("spoil", [int, np.float32])
def test_a_wrong_argument_type_is_caught(emulator, monkeypatch, spoil):
    launch = Gpu.launch

    def spoiled(gpu, *arguments):
        launch(gpu, *(spoil(a) if isinstance(a, np.int32) else a for a in arguments))

    monkeypatch.setattr(Gpu, "launch", spoiled)
    with pytest.raises(KernelFault, match="assign: wrong argument types"):
        use_all_programs()


def test_new_memory_is_poisoned_and_stays_on_the_device(emulator):
    array = emulator.empty(4, np.float32)
    assert np.isnan(emulator.asnumpy(array)).all()
    with pytest.raises(TypeError, match="Implicit conversion"):
        np.asarray(array)
    with pytest.raises(TypeError):
        np.ones(4) + array


def test_a_launch_runs_only_when_its_own_stream_is_waited_for(emulator):
    source = 'extern "C" __global__ void mark(int* flag) { flag[threadIdx.x] = 1; }'
    flag = emulator.full(32, 0, np.int32)
    with emulator.cuda.Stream(non_blocking=True) as stream:
        emulator.RawModule(source, ()).get_function("mark")((1,), (32,), (flag,))
    assert not emulator.asnumpy(flag).any()
    stream.synchronize()
    assert emulator.asnumpy(flag).all()


def test_shared_memory_that_could_not_be_checked_is_refused():
    source = """
        template <typename T> __device__ T passed(T value) {
            __shared__ T held[32];
            return held[threadIdx.x] = value, held[0];
        }
        extern "C" __global__ void hidden(int* out) { *out = passed(1); }
    """
    with pytest.raises(RuntimeError, match="outside templates"):
        compile_kernels(source, "checked")


def test_memory_of_an_abandoned_stream_is_forgotten():
    """A record that outlived its memory would cut a later allocation at that address in two."""
    source = """
        extern "C" __global__ void peek(long long address, int* out) {
            out[threadIdx.x] = *(int*)address;
        }
    """
    with emulated_gpu(checked=True) as cupy:
        peek = cupy.RawModule(source, ()).get_function("peek")
        out = cupy.empty(32, np.int32)
        with cupy.cuda.Stream(non_blocking=True) as stream:
            array = cupy.empty(32, np.int32)
            address = np.int64(array.data.ptr)
            peek((1,), (32,), (address, out))
            del array
        stream.queue.clear()  # as after a fault
        peek((1,), (32,), (address, out))
        with pytest.raises(KernelFault, match="outside any allocation"):
            cupy.asnumpy(out)
