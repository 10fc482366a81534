"""Memory is counted as CuPy's pool gives it out, so a job that does not fit loses nothing."""

import numpy as np
import pytest

from gpu_krls import KRLSBatch, NotEnoughMemoryError
from tests.emulator import emulated_gpu
from tests.support import assert_close, smooth_problem

X, y = smooth_problem(400, 6)
MIB = 2**20


def learn_or_refuse(cupy, squeeze):
    """Every row is admitted. Returns whether the later ones were learned."""
    batch = KRLSBatch(0.3, n_models=2, device="cuda")
    batch.update(X[:250], y[:250])
    before = batch.predict(X[:9])
    squeeze(cupy.pool.used)
    try:
        batch.update(X[250:], y[250:])
    except NotEnoughMemoryError as error:
        message = str(error)
    else:
        assert batch.dictionary_size.tolist() == [400, 400]
        return True
    assert "Nothing was learned" in message
    assert batch.samples_seen.tolist() == [250, 250]
    assert_close(batch.predict(X[:9]), before, 0)
    return False


@pytest.mark.parametrize("cause", ["device", "pool limit", "fragments"])
def test_a_job_is_learned_or_refused_whole_however_much_is_free(cause):
    outcomes = []
    for spare in 1, 2, 3, 3.5, 4, 5, 6, 12:
        with emulated_gpu() as cupy:

            def squeeze(used, spare=spare, cupy=cupy):
                total = used + int(spare * MIB)
                if cause == "device":
                    cupy.pool.memory = cupy.reported_memory = total
                elif cause == "pool limit":
                    cupy.pool.limit = total
                else:
                    cupy.pool.fragments = cupy.pool.memory - total

            outcomes.append(learn_or_refuse(cupy, squeeze))
    assert outcomes == sorted(outcomes)
    assert (outcomes[0], outcomes[-1]) == (False, True)


def test_memory_that_the_pool_holds_idle_counts_as_free(emulator):
    def squeeze(used):
        emulator.pool.idle = emulator.pool.memory - used

    assert learn_or_refuse(emulator, squeeze)


def test_memory_that_another_librarys_pool_holds_counts_as_free(emulator):
    def squeeze(used):
        emulator.reported_memory, emulator.allocator = used, lambda size: None

    assert learn_or_refuse(emulator, squeeze)


def test_the_models_are_counted_as_the_driver_rounds_them(emulator):
    batch = KRLSBatch(0.3, n_models=3, device="cuda")
    batch.update(*smooth_problem(450))
    engine = batch._engine
    counted = engine._held_bytes - engine._workspace_bytes(engine.table).sum()
    assert counted == 6 * MIB
    assert 0 <= emulator.pool.used - counted < MIB / 10


def test_streams_that_fill_most_of_the_device_still_take_the_short_way(emulator):
    batch = KRLSBatch(0.3, max_dictionary=128, n_models=60, device="cuda")
    batch.update(X[:130], y[:130])
    emulator.pool.memory = emulator.reported_memory = int(1.7 * emulator.pool.used)
    batch._engine.available_bytes()
    emulator.waits = emulator.memory_queries = 0
    batch.update(X[130:131], y[130:131])
    assert (emulator.waits, emulator.memory_queries) == (1, 0)


def test_streams_that_nearly_fill_the_device_go_on(emulator):
    batch = KRLSBatch(2.0, 1e-2, max_dictionary=64, n_models=30, device="cuda")
    batch.update(X[:100], y[:100])
    emulator.pool.memory = emulator.reported_memory = int(1.2 * emulator.pool.used)
    assert np.isfinite(batch.update(X[100:101], y[100:101])).all()


def test_memory_that_another_program_takes_is_named_and_leaves_whole_models(emulator):
    batch = KRLSBatch(0.3, device="cuda")
    emulator.pool.memory = MIB  # It still reports that gigabytes are free.
    with pytest.raises(MemoryError, match=r"looked free.* Only some of the rows") as caught:
        batch.update(X, y)
    assert not isinstance(caught.value, NotEnoughMemoryError)
    emulator.pool.memory, seen = 2**30, batch.samples_seen[0]
    expected = KRLSBatch(0.3, device="cpu").update(X, y)
    assert_close(batch.update(X[seen:], y[seen:]), expected[:, seen:], 1e-9)


def test_data_that_does_not_fit_is_named(emulator):
    batch = KRLSBatch(device="cuda")
    emulator.pool.limit = 10_000
    with pytest.raises(NotEnoughMemoryError, match=r"cuda:0 is out of memory.*fewer rows"):
        batch.update(X, y)


@pytest.mark.parametrize("m", [256, 512])
def test_a_mixed_model_holds_two_packed_triangles(device, m):
    held, data = {}, smooth_problem(m, 1)
    for precision in "mixed", "double":
        batch = KRLSBatch(1e-6, precision=precision, device=device)
        batch.update(*data)
        assert batch.dictionary_size.tolist() == [m]
        held[precision] = batch._engine._layout(batch._engine.table)[1][0]
    assert held["mixed"] < 6.6 * m**2
    assert held["mixed"] < 0.77 * held["double"]
