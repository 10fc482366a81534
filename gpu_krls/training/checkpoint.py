"""A folder of finished shards, from which a run resumes."""

import hashlib
import os
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gpu_krls.storage.archive import DAMAGE, read_archive, write_archive
from gpu_krls.training.jobs import Jobs, Outcomes, Wanted

_VERSION = 3


def fingerprint(jobs: Jobs, wanted: Wanted) -> str:
    """Of the data, the splits and the settings. The device may change between runs."""
    digest = hashlib.sha256(repr((_VERSION, *wanted)).encode())
    for array in *jobs.data, *vars(jobs).values(), *vars(jobs.specs).values():
        if isinstance(array, np.ndarray):
            digest.update(repr(array.shape).encode())
            digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return digest.hexdigest()[:32]


class Checkpoint:
    """A file per shard, named after its batch's number and fingerprint."""

    def __init__(
        self, folder: str | os.PathLike[str], number: int, jobs: Jobs, wanted: Wanted
    ) -> None:
        self._folder = Path(folder)
        if self._folder.is_file():
            raise ValueError(f"a checkpoint is a folder, and {folder} is a file")
        self._folder.mkdir(parents=True, exist_ok=True)
        self._prefix = f"plan{number}-{fingerprint(jobs, wanted)}"
        self._files = sorted(self._folder.glob(f"plan{number}-*.shard"))
        if not all(file.name.startswith(self._prefix) for file in self._files):
            raise ValueError(
                f"the checkpoint in {folder} is from other data, splits or settings, or another "
                "release. Name another folder, or delete that one to start again. Shuffled splits "
                "repeat only with a seed."
            )

    def finished(self) -> Iterator[Outcomes]:
        for file in self._files:
            try:
                outcomes = Outcomes(**read_archive(file)[1])
            except (*DAMAGE, TypeError):
                warnings.warn(f"{file} is damaged, so its part is done again.", stacklevel=2)
                file.unlink()
            else:
                yield outcomes

    def add(self, outcomes: Outcomes) -> None:
        file = self._folder / f"{self._prefix}-{uuid.uuid4().hex[:12]}.shard"
        try:
            write_archive(file, {"version": _VERSION}, outcomes._asdict())
        except OSError as error:
            raise OSError(
                f"the checkpoint in {self._folder} cannot be written: {error.strerror}. What it "
                "holds is safe; mend that and run the sweep again to go on."
            ) from error
