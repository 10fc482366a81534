"""Threads that work on one model together. They meet at a board: integers at an address.

The leader posts a step in parts, and takes parts itself until none is left. So it never waits for
a helper that has not come, only for a part that one has begun.
"""

import sys
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from gpu_krls.engines.cpu.jit import inlined

MOST_THREADS = 8

# The first slots are for the leader to describe its step. Each counter has its own cache line.
_THREADS, _DISMISSED, _UNTAKEN, _UNFINISHED, _SLOTS = 15, 24, 25, 40, 48

_SPINS_BEFORE_YIELDING = 2000


class Board:
    def __init__(self, n_threads: int) -> None:
        self._slots = np.zeros(_SLOTS, np.int64)
        self._slots[_THREADS], self.address = n_threads, self._slots.ctypes.data

    def dismiss_helpers(self) -> None:
        self._slots[_DISMISSED] = 1


def _slot(builder: Any, args: Any) -> Any:
    return builder.gep(builder.inttoptr(args[0], args[0].type.as_pointer()), [args[1]])


@intrinsic
def _read(_: Any, board: Any, slot: Any) -> Any:
    """The value, after which all that its writer did before is seen too."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(_slot(builder, args), "acquire", 8)

    return types.int64(types.int64, types.intp), generate


@intrinsic
def _add(_: Any, board: Any, slot: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.atomic_rmw("add", _slot(builder, args), args[2], "acq_rel")

    return types.void(types.int64, types.intp, types.int64), generate


@intrinsic
def _replace(_: Any, board: Any, slot: Any, old: Any, new: Any) -> Any:
    """If the slot still holds `old`. Returns whether it did."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _slot(builder, args)
        return builder.extract_value(builder.cmpxchg(pointer, *args[2:], "acq_rel", "acquire"), 1)

    return types.boolean(types.int64, types.intp, types.int64, types.int64), generate


@intrinsic
def _yield_core(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if sys.platform != "win32":
            kind = ir.FunctionType(ir.IntType(32), [])
            builder.call(cgutils.get_or_insert_function(builder.module, kind, "sched_yield"), [])

    return types.void(), generate


@inlined
def _pause(spins: int) -> int:
    """Steps follow each other within microseconds, but a busy machine needs the core back."""
    if spins > _SPINS_BEFORE_YIELDING:
        _yield_core()
    return spins + 1


@inlined
def n_threads(board: int) -> int:
    """Address 0 is no board."""
    return _read(board, _THREADS) if board else 1


@inlined
def post(board: int, n_parts: int) -> None:
    _add(board, _UNFINISHED, n_parts)
    _add(board, _UNTAKEN, n_parts)


@inlined
def take_part(board: int) -> int:
    """Returns how many were left, which is 0 if none could be taken."""
    left = _read(board, _UNTAKEN)
    while left and not _replace(board, _UNTAKEN, left, left - 1):
        left = _read(board, _UNTAKEN)
    return left


@inlined
def await_part(board: int) -> int:
    """As `take_part`, for a helper: 0 only when it is dismissed."""
    spins, left = 0, take_part(board)
    while not (left or _read(board, _DISMISSED)):
        spins, left = _pause(spins), take_part(board)
    return left


@inlined
def finish_part(board: int) -> None:
    _add(board, _UNFINISHED, -1)


@inlined
def await_all(board: int) -> None:
    spins = 0
    while _read(board, _UNFINISHED):
        spins = _pause(spins)
