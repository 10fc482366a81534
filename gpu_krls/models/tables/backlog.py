"""What a KRLS notes of the rows that it has learned."""

from typing import NamedTuple, Self

import numpy as np

from gpu_krls.data.seen_rows import Hashes, latest_hashes, row_hashes
from gpu_krls.engines.interface import Floats
from gpu_krls.models.tables.stream import Stream, plan_update
from gpu_krls.preprocessing.dataset import Dataset
from gpu_krls.training.settings import Settings

MOST_WAITING_ROWS = 256


class Backlog(NamedTuple):
    """To note a row takes longer than to learn it, so routine ones wait and are noted together."""

    stream: Stream
    hashes: Hashes  # of the latest rows
    waiting: tuple[Floats, ...] = ()  # inputs and targets, side by side
    n_waiting: int = 0

    @classmethod
    def loaded(cls, stream: Stream, hashes: Hashes) -> Self:
        """Format 2 hashed rows as they were encoded, which a fresh start may change."""
        if stream.held.categories:
            old, new = (row_hashes(rows.labelled_rows()) for rows in (stream.encoded, stream.held))
            known = dict(zip(old.tolist(), new.tolist(), strict=True))
            hashes = np.array([known.get(one, one) for one in hashes.tolist()], np.uint64)
        return cls(stream, hashes)

    def with_routine(self, rows: Floats) -> Self:
        return type(self)(*self[:2], (*self.waiting, rows), self.n_waiting + len(rows))

    def caught_up(self, settings: Settings) -> Self:
        if not self.waiting:
            return self
        rows, n_inputs = np.concatenate(self.waiting), self.stream.held.X.shape[1]
        data = Dataset(rows[:, :n_inputs], rows[:, n_inputs:], np.ones(len(rows)))
        stream = plan_update(self.stream, data, settings).stream
        return type(self)(stream, latest_hashes(self.hashes, rows))
