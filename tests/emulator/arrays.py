"""CuPy's array operations, computed by NumPy. Each counts as a launch, and refuses host arrays."""

import contextlib
import functools
import operator
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np
import scipy.linalg

_DISPATCHED_FUNCTIONS = (
    *("argsort", "concatenate", "empty_like", "lexsort", "pad", "partition", "quantile"),
    *("shape", "sort", "stack", "take_along_axis", "where"),
)


class DeviceArray:
    """Like CuPy's arrays, it refuses to turn into a NumPy array or to mix with one."""

    def __init__(self, values, allocation, device):
        self._values, self._allocation = values, allocation
        self.shape, self.dtype, self.ndim = values.shape, values.dtype, values.ndim
        self.size = values.size
        self.flags = values.flags
        self.data = SimpleNamespace(ptr=values.ctypes.data)
        self.device = SimpleNamespace(id=device)
        self.__cuda_array_interface__ = values.__array_interface__

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *operands, **options):
        if method != "__call__" or options:
            return NotImplemented
        return self._apply(ufunc.__name__, ufunc, *operands)

    def __array_function__(self, function, types, operands, options):
        """As CuPy does, for the functions that it is known to have."""
        if function.__name__ not in _DISPATCHED_FUNCTIONS:
            return NotImplemented
        if function is np.shape:
            return self.shape
        if function is np.empty_like:
            return self._allocation.cupy.empty(options["shape"], self.dtype)
        return self._apply(function.__name__, function, *operands, **options)

    def __bool__(self):
        raise TypeError("The truth value of a device array would wait for the device")

    def __len__(self):
        return len(self._values)

    def __getitem__(self, key):
        parts = key if isinstance(key, tuple) else (key,)
        if not any(isinstance(part, DeviceArray | np.ndarray | list) for part in parts):
            return self._view(self._values[key])
        return self._apply("take", lambda values: values[_get_host_key(key)], self)

    def __setitem__(self, key, value):
        self._apply("put", lambda out, new: out.__setitem__(_get_host_key(key), new), self, value)

    @property
    def T(self):
        return self._view(self._values.T)

    def reshape(self, *shape):
        values = self._values.reshape(*shape)
        if values.size and not np.may_share_memory(values, self._values):
            return self._apply("copy", lambda source: source.reshape(*shape), self)
        return self._view(values)

    def swapaxes(self, first, second):
        return self._view(self._values.swapaxes(first, second))

    def diagonal(self, offset, first, second):
        return self._view(self._values.diagonal(offset, first, second))

    def view(self, dtype):
        return self._view(self._values.view(dtype))

    def transpose(self, *axes):
        return self._view(self._values.transpose(*axes))

    def all(self, axis=None):
        return self._view(np.asarray(self._values.all(axis=axis)))

    def _apply(self, name, function, *operands, **options):
        return apply_operation(self._allocation.cupy, name, function, *operands, **options)

    def _view(self, values):
        return DeviceArray(values, self._allocation, self.device.id)


def _get_host_key(key):
    """CuPy takes indices from the host too."""
    if isinstance(key, tuple):
        return tuple(map(_get_host_key, key))
    return key._values if isinstance(key, DeviceArray) else key


def _define_operators():
    def define(method_name, name, function):
        def method(self, *others, **options):
            return self._apply(name, function, self, *others, **options)

        setattr(DeviceArray, method_name, method)

    for name in "add", "sub", "mul", "truediv", "matmul", "and", "or", "pow":
        function = getattr(operator, f"__{name}__")
        define(f"__{name}__", name, function)
        define(f"__r{name}__", name, lambda right, left, function=function: function(left, right))
        define(f"__i{name}__", name, getattr(operator, f"__i{name}__"))
    for name in "abs", "invert", "neg", "gt", "ge", "lt", "le", "eq", "ne", "floordiv":
        define(f"__{name}__", name, getattr(operator, name))
    for name in "any", "argmax", "argmin", "cumsum", "max", "min", "repeat", "sum", "take":
        define(name, name, getattr(np, name))
    define("copy", "copy", np.ndarray.copy)


_define_operators()


def apply_operation(cupy, name, function, *operands, **options):
    """Run `function` in stream order on the operands' values, and put its results in the pool."""

    def get_values(operand):
        if isinstance(operand, list | tuple):
            return type(operand)(map(get_values, operand))
        if isinstance(operand, np.ndarray):
            raise TypeError(f"{name}: unsupported type numpy.ndarray")
        if not isinstance(operand, DeviceArray):
            return operand
        if operand.device.id != cupy.current:
            raise ValueError(f"{name}: an operand is not on the current device")
        return operand._values

    arguments = get_values(operands)
    cupy.stream.finish_queue()
    with np.errstate(all="ignore"):
        result = function(*arguments, **options)
    cupy.operations[name] += 1
    if name == "matmul":
        cupy.count_multiplications(name, result.size * arguments[0].shape[-1])
    if result is None:
        return None
    if arguments and result is arguments[0]:
        return operands[0]
    if isinstance(result, tuple):
        return tuple(cupy.full(part.shape, part, part.dtype) for part in result)
    return cupy.full(result.shape, result, result.dtype)


def _solve_triangular(factors, right, trans, lower):
    if factors.ndim > 2:
        pairs = zip(factors, right, strict=True)
        return np.array([_solve_triangular(*pair, trans, lower) for pair in pairs])
    return scipy.linalg.blas.dtrsm(1, factors, right, lower=lower, trans_a=trans == "T")


class ArrayFunctions:
    """The functions of the `cupy` module that the direct solver calls."""

    def __init__(self):
        def define(name, function):
            return functools.partial(apply_operation, self, name, function)

        for name in "concatenate", "eye", "isnan", "maximum", "sqrt", "stack", "where":
            setattr(self, name, define(name, getattr(np, name)))
        self.linalg = SimpleNamespace(
            cholesky=define("cholesky", self._factorize), eigh=define("eigh", np.linalg.eigh)
        )
        linalg = SimpleNamespace(solve_triangular=define("trsm", _solve_triangular))
        self.cupyx = SimpleNamespace(errstate=self._errstate, scipy=SimpleNamespace(linalg=linalg))
        self._linalg_mode = threading.local()

    @contextlib.contextmanager
    def _errstate(self, linalg):
        with mock.patch.object(self._linalg_mode, "value", linalg, create=True):
            yield

    def _factorize(self, matrices):
        """As in CuPy, a failure is silent by default, and leaves a plausible matrix."""
        try:
            return np.linalg.cholesky(matrices)
        except np.linalg.LinAlgError:
            if getattr(self._linalg_mode, "value", "ignore") == "raise":
                raise
            return np.tril(matrices)

    def zeros(self, shape):
        return self.full(shape, 0, np.float64)

    def ascontiguousarray(self, array):
        if array.flags.c_contiguous:
            return array
        return apply_operation(self, "copy", np.copy, array)

    def broadcast_to(self, array, shape):
        return array._view(np.broadcast_to(array._values, shape))
