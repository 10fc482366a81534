"""The paper's sweeps, beside other libraries, and on more cores."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from bench import sweep_peers
from bench.harness import Row, Run, checked_search, race, setting
from bench.sweep_peers import Peer
from gpu_krls import KRLSBatch
from gpu_krls.engines.cpu.threads import using_threads
from gpu_krls.engines.interface import Floats
from gpu_krls.paper.cases import CASES

_LONG_SECONDS = 5


def beside_peers(
    run: Run, name: str, peers: Mapping[str, Peer], ours: Peer = sweep_peers.ours
) -> Iterator[Row]:
    """A row for each, with its test RMSE. Ours comes first."""
    case, data, (search, _) = CASES[name], run.case_data(name), checked_search(run, name)
    truth, own_seconds = case.rows(data).test_y, None
    for label, peer in {"gpu_krls": ours, **peers}.items():
        found: list[Floats] = []
        work = {
            "": partial(lambda peer, found: found.append(peer(case, data, search)), peer, found)
        }
        timing = race(work, 1)[""]
        if timing.seconds < _LONG_SECONDS:  # The first run was the warm-up.
            timing = race(work, run.repeats)[""]
        own_seconds = own_seconds or timing.seconds
        yield {
            "case": name,
            "contender": label,
            "seconds": timing.seconds,
            "× our time": timing.seconds / own_seconds,
            "test RMSE": float(np.sqrt(np.mean((found[-1] - truth) ** 2))),
            "spread": timing.spread,
        }


def sweeps(run: Run) -> Iterator[Row]:
    for name in CASES:
        if run.case_data(name) is not None:
            has_peers = run.device == "cpu" and not run.quick
            yield from beside_peers(run, name, sweep_peers.on_a_cpu() if has_peers else {})


def defaults(run: Run) -> Iterator[Row]:
    """`KRLS()` beside the fastest peer."""
    peers = {} if run.quick else {"Nystroem + RidgeCV": sweep_peers.nystroem}
    for name in CASES:
        if run.case_data(name) is not None:
            yield from beside_peers(run, name, peers, sweep_peers.default_model)


def two_cores(run: Run) -> Iterator[Row]:
    def on(n_threads: int, work: Callable[[], Floats], results: dict[int, Floats]) -> None:
        with using_threads(n_threads):
            results[n_threads] = work()

    def sweep(name: str) -> Callable[[], Floats]:
        search, arguments = checked_search(run, name)
        return lambda: search.fit(*arguments).cv_results_["rmse"]

    def model(name: str) -> Callable[[], Floats]:
        rows = run.rows(name, 20_000)
        return lambda: KRLSBatch(*setting(CASES[name]), device="cpu").update(rows.X, rows.y)

    for label, make, name, repeats in (
        ("lorenz sweep", sweep, "lorenz", 1),
        ("sunspot sweep", sweep, "sunspots", 15),
        ("one mackey-glass model", model, "mackey-glass", 5),
    ):
        if run.case_data(name) is None:
            continue
        work, results = make(name), {}
        times = race({n: partial(on, n, work, results) for n in (1, 2)}, run.repeats * repeats)
        np.testing.assert_array_equal(results[2], results[1])
        yield {
            "work": f"{label} on two cores",
            "seconds": times[2].seconds,
            "× one core": times[1].seconds / times[2].seconds,
            "spread": max(times[1].spread, times[2].spread),
        }


def two_workers(run: Run) -> Iterator[Row]:
    from dask.distributed import Client, LocalCluster

    search, arguments = checked_search(run, "nonlinear")
    expected, seconds = search.cv_results_["rmse"], {}
    for n_workers in 1, 2:
        options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        with LocalCluster(n_workers=n_workers, **options) as cluster, Client(cluster) as client:
            client.run(_warm_up)
            search.set_params(client=client)
            seconds[n_workers] = race({"": partial(search.fit, *arguments)}, 1)[""].seconds
        np.testing.assert_array_equal(search.cv_results_["rmse"], expected)
    yield {
        "work": "nonlinear sweep on two Dask workers",
        "seconds": seconds[2],
        "× one worker": seconds[1] / seconds[2],
    }


def _warm_up() -> None:
    import gpu_krls

    gpu_krls.SweepCV(gpu_krls.KRLS(threshold=0.1), {"width": [0.1]}).fit(
        np.arange(500.0)[:, None], np.arange(500.0)
    )
