"""Times as they were given, before a calendar is laid over them."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from gpu_krls.engines.interface import Integers


@dataclass(frozen=True)
class Times:
    index: pd.Index  # dates, periods or whole numbers
    offsets: Integers | None = None  # seconds ahead of UTC, where each gave its own; `index` is UTC
    date_format: str | None = None  # of the days, if they were text or numbers
    parts: tuple[str, ...] = ()  # what each column held, if there were several

    def __len__(self) -> int:
        return len(self.index)

    def take(self, rows: Any) -> Self:
        offsets = None if self.offsets is None else self.offsets[rows]
        return replace(self, index=self.index[rows], offsets=offsets)

    @property
    def counts(self) -> Integers:
        """Numbers that sort as the times do."""
        return self.index.to_numpy(np.int64) if self.index.dtype.kind == "i" else self.index.asi8

    @property
    def flavour(self) -> str:
        if isinstance(self.index, pd.PeriodIndex):
            return f"periods of {self.index.freqstr}"
        if isinstance(self.index, pd.DatetimeIndex):
            return "dates" if self.index.tz is None else "dates with a time zone"
        return "whole numbers"

    def local(self) -> pd.DatetimeIndex:
        """What the clock on the wall showed."""
        local = self.index if self.index.tz is None else self.index.tz_localize(None)
        return local if self.offsets is None else local + self.offsets.astype("m8[s]")

    def text(self, row: int) -> str:
        one = self.take([row])
        return describe(one.index if one.offsets is None else one.local())[0]


def describe(times: pd.Index) -> list[str]:
    """As people write them: with no time of day if all are at midnight."""
    return times.astype(str).tolist()
