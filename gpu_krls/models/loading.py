"""Open a saved model."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from gpu_krls.atomic import check_writable
from gpu_krls.engines.choice import check_device
from gpu_krls.models.auto_forecaster import BaseAutoForecaster
from gpu_krls.models.base import Model
from gpu_krls.models.batch import KRLSBatch
from gpu_krls.models.classifier import BaseKRLSClassifier
from gpu_krls.models.docstrings import documented
from gpu_krls.models.forecaster import BaseForecaster
from gpu_krls.models.krls import BaseKRLS
from gpu_krls.storage import CONTRADICTIONS, damaged, read_model
from gpu_krls.storage.file_locks import lock_file, revision
from gpu_krls.training.setting_table import check_memory_limit

Kinds = tuple[type[Model], ...]

BASE_KINDS: Kinds = (KRLSBatch, BaseKRLS, BaseKRLSClassifier, BaseForecaster, BaseAutoForecaster)
"""They open in half the time of the estimators."""


def _estimators() -> Kinds:
    from gpu_krls.models.estimators import KRLS, AutoForecaster, Forecaster, KRLSClassifier

    return KRLSBatch, KRLS, KRLSClassifier, Forecaster, AutoForecaster


@documented
def load(path: str | PathLike[str], device: str = "auto", memory_limit: int | None = None) -> Any:
    """Open a saved model, on any device. No code in the file is run.

    Parameters
    ----------
    path : str or path-like
        A file that a model's `save`, or the command's `--save`, has written.
    {device}
    {memory_limit}

    Returns
    -------
    KRLS, KRLSClassifier, Forecaster, AutoForecaster or KRLSBatch
        The model, which can predict and go on learning.

    Raises
    ------
    ModelFileError
        If the file is not a saved model, is damaged, or is from a newer release.

    Examples
    --------
    >>> from gpu_krls import KRLS, datasets, load
    >>> X, y = datasets.nonlinear_regression(100)
    >>> KRLS().fit(X, y).save("model.krls")
    >>> load("model.krls").predict(X[:5]).shape
    (5,)
    """
    return load_as(_estimators(), path, device, memory_limit)


@documented
def updating(
    path: str | PathLike[str], device: str = "auto", memory_limit: int | None = None
) -> AbstractContextManager[Any]:
    """Load a model for a `with` block, and save it again unless the block fails.

    Other updates of the same file wait their turn, so none of them is lost.

    Parameters
    ----------
    path : str or path-like
        The file of a saved model.
    {device}
    {memory_limit}

    Returns
    -------
    context manager
        It gives the model, as `load` returns it.

    Examples
    --------
    >>> from gpu_krls import KRLS, datasets, load, updating
    >>> X, y = datasets.nonlinear_regression(100)
    >>> KRLS().fit(X[:90], y[:90]).save("model.krls")
    >>> with updating("model.krls") as model:
    ...     model = model.partial_fit(X[90:], y[90:])
    >>> load("model.krls").samples_seen_
    100
    """
    return updating_as(_estimators(), path, device, memory_limit)


def load_as(
    kinds: Kinds, path: str | PathLike[str], device: str, memory_limit: int | None = None
) -> Any:
    machine = {"device": check_device(device), "memory_limit": check_memory_limit(memory_limit)}
    # Before the contents, so that a change between the two counts as one since the load.
    source = Path(path).resolve()
    its_revision = revision(source) if source.is_file() else None
    header, arrays = read_model(path)
    try:
        kind = {kind.KIND: kind for kind in kinds}[header["class"]]
        model = kind.from_contents(header, arrays, machine)
    except CONTRADICTIONS as error:
        raise damaged(path, error) from error
    model._loaded_from = source, its_revision
    return model


@contextmanager
def updating_as(
    kinds: Kinds, path: str | PathLike[str], device: str, memory_limit: int | None = None
) -> Iterator[Any]:
    check_writable(path)
    with lock_file(Path(path).resolve()):
        model = load_as(kinds, path, device, memory_limit)
        yield model
        model.save(path)
