"""Models that move together share allocations, whose vacant bytes stay bounded."""

import copy

import numpy as np
import pytest

from gpu_krls import KRLSBatch
from gpu_krls.engines.allocations import group_models
from gpu_krls.engines.store import ModelStore
from gpu_krls.engines.table import round_up
from tests.support import assert_close, smooth_problem

MODEL_COUNT = 24
X, y = smooth_problem(300, 6)


def create_batch(device, **settings):
    """Every row is admitted."""
    batch = KRLSBatch(np.linspace(0.2, 0.3, MODEL_COUNT), device=device, **settings)
    batch.update(X[:12], y[:12])
    return batch


def update_models(batch, models, rows):
    mask = np.zeros((batch.n_models, len(X[rows])), bool)
    mask[models] = True
    return batch.update(X[rows], y[rows], mask)


def get_distinct_allocations(batch):
    return set(batch._engine._allocations.by_model)


def count_vacant_bytes(batch):
    """From the arrays and the layout, without the engine's running totals."""
    engine = batch._engine
    allocations = engine._allocations.by_model
    arrays = {id(allocation.memory): allocation.memory for allocation in allocations}
    allocated = round_up(
        [array.size for array in arrays.values()], 1 if batch.device == "cpu" else 512
    )
    return allocated.sum() - engine._allocated(engine._layout(engine.table)[1]).sum()


def test_new_streams_take_a_few_allocations_and_transfers(emulator):
    batch = KRLSBatch(n_models=500, device="cuda")
    batch.update(X[:1], y[:1])
    assert emulator.pool.allocation_count < 40
    emulator.downloads.clear()
    emulator.uploads.clear()
    restored = copy.deepcopy(batch)
    assert len(emulator.downloads) < 10
    assert len(emulator.uploads) < 10
    assert_close(restored.predict(X[:3]), batch.predict(X[:3]), 0)


def test_sharing_changes_no_bit_while_models_outgrow_their_allocation(device, monkeypatch):
    def train_batch():
        batch = create_batch(device)
        allocation_count = len(get_distinct_allocations(batch))
        results = []
        for models in [0], [5, 1, 9], range(10, 19), [2]:
            results.append(update_models(batch, models, slice(12, 140)))
            allocations = batch._engine._allocations
            assert allocations.vacant_bytes == count_vacant_bytes(batch)
            assert allocations.vacant_bytes <= allocations.used_bytes / 4
        results.append(batch.update(X[140:143], y[140:143]))
        results += [state.covariance for state in batch._engine.states()]
        results += [batch.state(model).factor for model in (0, 3, 23)]
        return allocation_count, [result.tobytes() for result in results]

    shared_count, actual = train_batch()
    monkeypatch.setattr(ModelStore, "MIN_SHARING_MODELS", np.inf)
    separate_count, expected = train_batch()
    assert shared_count < 5
    assert separate_count == MODEL_COUNT
    assert actual == expected


def test_an_allocation_that_most_models_have_left_is_freed(device):
    batch = create_batch(device)
    first_allocations = get_distinct_allocations(batch)
    expected = batch.predict(X[:5])[[0, -1]]
    batch._engine.clear_models(np.arange(1, MODEL_COUNT - 1))
    assert not first_allocations & get_distinct_allocations(batch)
    assert_close(batch.predict(X[:5])[[0, -1]], expected, 0)


def test_streams_that_stay_behind_move_when_the_others_grow_in_a_short_call(device):
    batch = create_batch(device)
    update_models(batch, range(2, MODEL_COUNT), slice(12, 76 if device == "cpu" else 124))
    update_models(batch, [0, 1], slice(12, 14))  # The host's records of these are now stale.
    first_allocation = batch._engine._allocations.by_model[0]
    update_models(batch, range(2, MODEL_COUNT), slice(130, 138))
    if device != "cpu":  # The host's allocations are too small for one to exceed the bound.
        assert first_allocation not in get_distinct_allocations(batch)
    assert count_vacant_bytes(batch) <= batch._engine._allocations.used_bytes / 4
    expected = KRLSBatch(0.2, device="cpu")
    expected.update(X[:14], y[:14])
    assert batch.samples_seen[0] == 14
    assert_close(batch.predict(X[:14])[:1], expected.predict(X[:14]), 1e-9)


def test_a_copy_of_some_models_lets_the_rest_be_freed(emulator):
    batch = create_batch("cuda")
    used_bytes = emulator.pool.used
    expected = batch.predict(X[:5])[::3]
    batch = batch.select(slice(None, None, 3))
    assert emulator.pool.used < 0.35 * used_bytes
    assert_close(batch.predict(X[:5]), expected, 0)


def test_with_a_memory_limit_no_bytes_are_vacant(device):
    batch = create_batch(device, memory_limit=2**26)
    update_models(batch, range(9), slice(12, 140))
    assert count_vacant_bytes(batch) == 0


@pytest.mark.parametrize("count", [9, 17, 150, 1000])
def test_groups_cover_every_model_and_lose_little_to_the_drivers_pages(count):
    def round_size(sizes):
        return np.where(sizes > 2**20, round_up(sizes, 2**21), round_up(sizes, 512))

    sizes = round_size(np.random.default_rng(count).integers(60_000, 200_000, count))
    sizes[3] = 2**22
    groups = list(group_models(sizes, 2**25, round_size))
    assert sorted(np.concatenate(groups)) == list(range(count))
    totals = np.array([sizes[group].sum() for group in groups])
    assert totals.max() < 2**25 + 2**20
    assert round_size(totals).sum() <= 17 / 16 * sizes.sum()
    assert len(groups) < 4 + count / 15
