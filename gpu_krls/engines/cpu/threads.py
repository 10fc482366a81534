"""Spread models over the cores."""

import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.interruption import signals_held

# In the unit of `cost`, of which a core does about 10¹⁰ a second.
_LEAST_WORK_PER_THREAD = 3e6  # Less is not worth a thread's wake-up.
_WORK_PER_TASK = 3e8  # More tasks even out wrong guesses at cost, but each takes the GIL.
_MOST_TASKS_PER_THREAD = 16

_limit = ContextVar("threads", default=0)
_pool = functools.cache(ThreadPoolExecutor)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


@contextmanager
def using_threads(n_jobs: int | None) -> Iterator[None]:
    """For this thread's calls. `n_jobs` is as in scikit-learn, but None sets no limit."""
    import joblib

    token = _limit.set(_limit.get() if n_jobs is None else joblib.effective_n_jobs(n_jobs))
    try:
        yield
    finally:
        _limit.reset(token)


@functools.cache
def _usable_cores() -> int:
    import joblib  # Only now, since a short prediction never asks.

    return joblib.cpu_count()


def thread_count() -> int:
    """All usable cores, unless OMP_NUM_THREADS is set, as joblib and Dask do for workers."""
    if limit := _limit.get():
        return limit
    setting = os.environ.get("OMP_NUM_THREADS", "")
    return int(setting) if setting.isdecimal() and int(setting) else _usable_cores()


def is_light(cost: float) -> bool:
    """Whether this much work stays on one thread."""
    return cost < 2 * _LEAST_WORK_PER_THREAD


@contextmanager
def helped_by(
    n_helpers: int, helper: Callable[[], object], dismiss: Callable[[], None]
) -> Iterator[None]:
    """Other threads run `helper` during the block. It must return once `dismiss` is called."""
    futures: list[Future[object]] = []
    with signals_held():  # The block is short, and no helper may outlive it.
        try:
            futures += (_pool(thread_count()).submit(helper) for _ in range(n_helpers))
            yield
        finally:
            dismiss()
            for future in futures:
                if not future.cancel():
                    future.result()


def run_in_threads(
    work: Callable[[Integers], Iterable[None]],
    models: Integers,
    cost: Floats,
    report: Callable[[], None],
    task_size: int = 1,
) -> None:
    """Do `work` for groups of models. It yields whenever it can be stopped."""
    threads = min(thread_count(), len(models), int(cost.sum() / _LEAST_WORK_PER_THREAD))
    if threads <= 1:
        for _ in work(models):
            report()
        return

    rounds = int(
        np.clip(cost.sum() / threads / task_size / _WORK_PER_TASK, 1, _MOST_TASKS_PER_THREAD)
    )
    n_tasks = min(rounds * threads, len(models))
    # Dealt from the dearest, to and fro, so that every task gets a like share.
    turn = np.arange(len(models)) % (2 * n_tasks)
    task = np.empty(len(models), int)
    task[np.argsort(-cost, kind="stable")] = np.minimum(turn, 2 * n_tasks - 1 - turn)
    stopping = threading.Event()

    def finish(group: Integers) -> None:
        for _ in () if stopping.is_set() else work(group):
            if stopping.is_set():
                return

    pending: set[Future[None]] = set()
    try:
        with signals_held():
            for number in range(n_tasks):
                pending.add(_pool(thread_count()).submit(finish, models[task == number]))
        while pending:
            done, pending = wait(pending, timeout=0.1, return_when=FIRST_EXCEPTION)
            for future in done:
                future.result()
            report()
    finally:
        with signals_held():  # A second Ctrl-C must not leave threads at work on the models.
            stopping.set()
            wait(pending)
