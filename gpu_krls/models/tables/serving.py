"""What a KRLS caches in order to predict a few rows quickly. None of it is saved or copied."""

from dataclasses import dataclass
from typing import Any

from gpu_krls.models.tables.parts import Parts
from gpu_krls.models.tables.row_reader import RowReader

_MAX_CPU_ROWS = 32  # A GPU's launches and waits take longer than a CPU does for so many rows.
_CALLS_TO_REPAY_COPY = 64  # of a model that is being updated


@dataclass
class ServingCache:
    reader: RowReader | None = None
    cpu_parts: Parts | None = None
    calls_until_copy: int = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def invalidate_models(self) -> None:
        self.cpu_parts = None
        self.calls_until_copy = _CALLS_TO_REPAY_COPY

    def choose_parts(self, parts: Parts, row_count: int) -> Parts:
        """Return `parts`, which are on a GPU, or for a few host rows their copy on the CPU."""
        if row_count > _MAX_CPU_ROWS:
            return parts
        if self.calls_until_copy:
            self.calls_until_copy -= 1
            return parts
        self.cpu_parts = self.cpu_parts or parts.copy_to_cpu()
        return self.cpu_parts
