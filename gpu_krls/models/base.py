"""What all models have in common: their parameters, their copies and their files."""

import copy
import errno
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import fields
from os import PathLike, fspath
from pathlib import Path
from typing import Any, ClassVar, Self

from gpu_krls.models.locking import lock_of, locked
from gpu_krls.storage import write_model
from gpu_krls.storage.file_locks import lock_file, revision
from gpu_krls.storage.migrations import Arrays, Header


def portable(params: Mapping[str, Any]) -> Header:
    unsaved = "device", "memory_limit", "verbose"
    return {name: value for name, value in params.items() if name not in unsaved}


class Model(ABC):
    """It follows scikit-learn's conventions without importing it. An estimator is a dataclass."""

    KIND: ClassVar[str]  # its name in a saved file
    _loaded_from: tuple[Path, object] | None = None  # with the revision that it had
    _may_have_changed = True  # its settings, since it last learned. To compare them takes long.

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name[0] != "_" != name[-1]:
            vars(self).pop("_may_have_changed", None)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle is of one moment between updates.

        What they change in place has `exported`, which gives a stand-in that they leave alone.
        """
        with lock_of(self):
            items = vars(self).items()
            return {name: v.exported() if hasattr(v, "exported") else v for name, v in items}

    def __copy__(self) -> Self:
        """Two models on one engine would not take turns."""
        return copy.deepcopy(self)

    @abstractmethod
    def __sklearn_is_fitted__(self) -> bool: ...

    def _parameters(self) -> dict[str, Any]:
        """Its constructor's arguments, as they now are."""
        return {one.name: getattr(self, one.name) for one in fields(self) if one.init}  # type: ignore[arg-type]

    def _require_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            from sklearn.utils.validation import check_is_fitted

            check_is_fitted(self)

    @abstractmethod
    def contents(self) -> tuple[Header, Arrays]:
        """Export all that the model holds. `save` uses this, and it needs a fitted model.

        Returns
        -------
        header : dict
            The plain values.
        arrays : dict of ndarray
            The arrays, by name.
        """

    @classmethod
    @abstractmethod
    def from_contents(cls, header: Header, arrays: Arrays, machine: Header) -> Self:
        """Make a model from what `contents` exported. `load` uses this.

        Parameters
        ----------
        header, arrays : dict
            What `contents` returned.
        machine : dict
            The `device` and the `memory_limit` that the model is to have.

        Returns
        -------
        model
            A fitted model of this class.
        """

    @locked
    def save(self, path: str | PathLike[str]) -> None:
        """Write the model to a file that `gpu_krls.load` opens on any device.

        A file that is already there is replaced whole or not at all. A model holds some of its
        training data, so share the file as you would that data.

        Parameters
        ----------
        path : str or path-like
            The file to write.

        Raises
        ------
        FileExistsError
            If the model was loaded from this file, and the file has changed since.
        OSError
            If the model was loaded from this file, and the file system has no locks.
        """
        (header, arrays), target = self.contents(), Path(path).resolve()
        source, known = self._loaded_from or (None, None)
        with lock_file(target, is_required=source == target):
            if source == target and revision(target) not in (known, None):
                raise FileExistsError(
                    errno.EEXIST,
                    "it has changed since this model was loaded, and that update would be lost. "
                    "Load it again and repeat yours, or save to another file",
                    fspath(path),
                )
            write_model(path, {"class": self.KIND} | header, arrays)
            if source == target:
                self._loaded_from = target, revision(target)
