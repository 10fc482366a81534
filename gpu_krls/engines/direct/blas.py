"""SciPy's BLAS and LAPACK, called through ctypes so that they release the GIL and work in place.

NumPy's wheels have a second BLAS, whose idle threads would compete with these between calls.
Arrays are row-major, so Fortran sees each one transposed: a lower triangle is "U".
"""

import ctypes
import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from numba.extending import get_cython_function_address
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from gpu_krls.engines.cpu import chunks
from gpu_krls.engines.cpu.simd import VECTOR_BYTES
from gpu_krls.engines.direct.algebra import Algebra
from gpu_krls.engines.interface import Floats

_LAPACK_ROUTINES = ("dpotrf", "dtrtri")
_THIN = 16  # rows or columns of a product, up to which BLAS spends most of its time on copying


@functools.cache
def _load_routine(name: str) -> Any:
    library = "cython_lapack" if name in _LAPACK_ROUTINES else "cython_blas"
    return ctypes.CFUNCTYPE(None)(get_cython_function_address(f"scipy.linalg.{library}", name))


def call_routine(name: str, *arguments: Any) -> None:
    """Pass bytes, int and float by reference, and a matrix as its address and its row stride."""
    references: list[Any] = []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            references.append(ctypes.c_void_p(argument.ctypes.data))
            if argument.ndim == 2:
                stride = max(argument.strides[0] // argument.itemsize, argument.shape[1], 1)
                references.append(ctypes.byref(ctypes.c_int(stride)))
        elif isinstance(argument, bytes):
            references.append(argument)
        elif isinstance(argument, float):
            references.append(ctypes.byref(ctypes.c_double(argument)))
        else:
            references.append(ctypes.byref(ctypes.c_int(argument)))
    _load_routine(name)(*references)


def project_in_place(rows: Floats, factor: Floats) -> None:
    """rows = rows @ factorᵀ, for a lower triangular factor."""
    call_routine("dtrmm", b"L", b"U", b"T", b"N", len(factor), len(rows), 1.0, factor, rows)


def add_gram(gram: Floats, rows: Floats) -> None:
    """Add rowsᵀ rows to the upper triangle of `gram`, which OpenBLAS does faster than the lower."""
    call_routine("dsyrk", b"L", b"N", rows.shape[1], len(rows), 1.0, rows, 1.0, gram)


def add_product(out: Floats, scale: float, left: Floats, right: Floats) -> None:
    """out += scale · left @ right. Each operand is contiguous along one of its axes."""
    flags = []
    operands = []
    for matrix in right, left:
        is_row_major = matrix.strides[1] == matrix.itemsize
        flags.append(b"N" if is_row_major else b"T")
        operands.append(matrix if is_row_major else matrix.T)
    sizes = out.shape[1], out.shape[0], left.shape[1]
    call_routine("dgemm", *flags, *sizes, scale, *operands, 1.0, out)


def _get_stored_triangle(factor: Floats) -> tuple[bytes, Floats]:
    """Return Fortran's name for the triangle of a lower factor, and its row-major array."""
    return (b"U", factor) if factor.flags.c_contiguous else (b"L", factor.T)


class _ThreadLimit:
    """BLAS's thread count is global, so the first caller sets it and the last one restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._caller_count = 0
        self._exit_stack = ExitStack()

    @functools.cached_property
    def _controller(self) -> ThreadpoolController:
        _load_routine("dgemm")  # The controller sees only libraries that are already loaded.
        return ThreadpoolController().select(user_api="blas")

    @contextmanager
    def apply(self, max_threads: int) -> Iterator[None]:
        """Lower the thread count to `max_threads`. A lower limit that the user has set stays."""
        try:
            with self._lock:
                self._caller_count += 1
                if self._caller_count == 1:
                    counts = [library["num_threads"] for library in self._controller.info()]
                    limit = min([max_threads, *counts])
                    self._exit_stack.enter_context(self._controller.limit(limits=limit))
            yield
        finally:
            with self._lock:
                self._caller_count -= 1
                if not self._caller_count:
                    self._exit_stack.close()


limit_blas_threads = _ThreadLimit().apply


class CpuAlgebra(Algebra):
    """Symmetric matrices are read from their upper triangle, and the lower one must be 0."""

    xp = np

    def upload(self, array: NDArray) -> NDArray:
        return array

    def download(self, array: NDArray) -> NDArray:
        return array

    def multiply(self, left: Floats, right: Floats) -> Floats:
        row_count = left.shape[1]
        column_count = right.shape[2]
        if min(row_count, column_count) > _THIN or not right.size:
            products = np.zeros((len(left), row_count, column_count))
            for product, left_matrix, right_matrix in zip(products, left, right, strict=True):
                add_product(product, 1.0, left_matrix, right_matrix)
            return products
        if row_count > _THIN >= column_count and not left.flags.c_contiguous:
            return self.multiply(right.swapaxes(1, 2), left.swapaxes(1, 2)).swapaxes(1, 2)
        padded_count = column_count + -column_count % (VECTOR_BYTES // 8)
        if padded_count > column_count or not right.flags.c_contiguous:
            padded = np.zeros((*right.shape[:2], padded_count))
            padded[:, :, :column_count] = right
            right = padded
        products = np.zeros((len(left), row_count, padded_count))
        for matrices in zip(products, np.ascontiguousarray(left), right, strict=True):
            chunks.multiply_thin(*matrices)
        return products[:, :, :column_count]

    def multiply_by_transpose(self, matrices: Floats) -> Floats:
        _, row_count, column_count = matrices.shape
        products = np.zeros((len(matrices), row_count, row_count))
        for product, matrix in zip(products, np.ascontiguousarray(matrices), strict=True):
            call_routine("dsyrk", b"U", b"T", row_count, column_count, 1.0, matrix, 0.0, product)
        return products

    def factorize(self, matrices: Floats) -> Floats:
        transposes = np.ascontiguousarray(matrices)
        status = np.zeros(1, np.intc)
        for transpose in transposes:
            call_routine("dpotrf", b"L", len(transpose), transpose, status)
            if status[0]:
                transpose[0, 0] = np.nan
        return transposes.swapaxes(1, 2)

    def solve_triangular(self, factors: Floats, right: Floats, transposed: bool = False) -> Floats:
        solutions = np.array(right, order="C")
        for factor, solution in zip(factors, solutions, strict=True):
            triangle, stored = _get_stored_triangle(factor)
            flags = b"R", triangle, b"T" if transposed != (triangle == b"L") else b"N", b"N"
            call_routine("dtrsm", *flags, solution.shape[1], len(factor), 1.0, stored, solution)
        return solutions

    def invert_triangular(self, factors: Floats) -> Floats:
        for factor in factors:
            triangle, stored = _get_stored_triangle(factor)
            call_routine("dtrtri", triangle, b"N", len(factor), stored, np.zeros(1, np.intc))
        return factors

    def decompose_symmetric(self, matrices: Floats) -> tuple[Floats, Floats]:
        return np.linalg.eigh(matrices.swapaxes(1, 2))
