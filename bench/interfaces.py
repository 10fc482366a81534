"""Each interface that users call, on a small and a large input, beside any other checkout."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from bench import calls, commands, dlib_peer
from bench.calls import Job
from bench.checkout import Checkout
from bench.harness import Row, Run, race

_ROUNDS = 7
_LONG_SECONDS = 2  # Work that takes longer is timed only once more.


def _dlib_row_seconds() -> float:
    """Inside one C++ loop, so with no cost for a call from Python."""
    X, y = calls.one_stream(1000)
    model = dlib_peer.Dlib(*calls.ROW_SETTING[:2]).update(X, y)
    return race({"": lambda: model.update(X[-1000:], y[-1000:])}, _ROUNDS)[""].seconds / 1000


def _timed(run: Run, jobs: Iterable[Job]) -> Iterator[Row]:
    with ExitStack() as stack:
        ours = stack.enter_context(Checkout(Path(__file__).parents[1]))
        other = stack.enter_context(Checkout(run.against)) if run.against else None
        for job in jobs:
            found, contenders = ours.prepare(job.make), {"ours": ours.repeat}
            try:
                expected = other and other.prepare(job.make)
            except (AttributeError, RuntimeError):  # The other checkout lacks this feature.
                expected = None
            if other and expected is not None:
                contenders["other"] = other.repeat
                if job.is_comparable:
                    np.testing.assert_allclose(found, expected, 1e-4, 1e-4, False, job.label)
            times = race(contenders, 1)
            if not run.quick and max(one.seconds for one in times.values()) < _LONG_SECONDS:
                times = race(contenders, _ROUNDS - 2)
            own = times["ours"].seconds
            row: Row = {"work": job.label, "ms a call": 1000 * own / job.calls}
            if "other" in times:
                row["× the other checkout"] = times["other"].seconds / own
            if job.label == "KRLSBatch.update, one row" and dlib_peer.library():
                row["× dlib"] = _dlib_row_seconds() * job.calls / own
            yield row | {"spread": max(one.spread for one in times.values())}


def python_calls(run: Run) -> Iterator[Row]:
    return _timed(run, calls.jobs(run.quick, _ROUNDS))


def command_calls(run: Run) -> Iterator[Row]:
    return _timed(run, commands.jobs(run.quick))
