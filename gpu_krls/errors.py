"""What gpu_krls raises and warns of, beyond ValueError for bad input."""

WHY_LEFT_OUT = "They lie beyond all the others by ten times the others' range."


class DeviceError(RuntimeError):
    """A GPU was asked for and cannot be used. The message says why, and how to mend it.

    Examples
    --------
    >>> from gpu_krls import DeviceError, KRLSBatch
    >>> try:
    ...     batch = KRLSBatch(device="cuda:99")
    ... except DeviceError:
    ...     batch = KRLSBatch(device="cpu")
    >>> batch.device
    'cpu'
    """


class DeviceWarning(UserWarning):
    """`device="auto"` would have taken a GPU that cannot be used. The work goes on on the CPU.

    It also says when the compiled CPU engine cannot be cached.

    Examples
    --------
    To stop instead of going on slowly:

    >>> import warnings
    >>> from gpu_krls import DeviceWarning
    >>> warnings.simplefilter("error", DeviceWarning)
    """


class ModelFailedError(ArithmeticError):
    """A model broke down numerically, so it has no result to give.

    A larger `ridge` or `threshold`, or standardised inputs, usually prevents this.

    Examples
    --------
    >>> from gpu_krls import KRLS, ModelFailedError
    >>> try:
    ...     KRLS(1.0, 0.1, kernel="linear", scale=False).fit([[1e200], [2e200]], [1, 2])
    ... except ModelFailedError:
    ...     print("These inputs need scaling.")
    These inputs need scaling.
    """


class ModelFailedWarning(RuntimeWarning):
    """Some models of a batch or a sweep broke down numerically. The others are unaffected.

    Examples
    --------
    To stop at the first model that fails:

    >>> import warnings
    >>> from gpu_krls import ModelFailedWarning
    >>> warnings.simplefilter("error", ModelFailedWarning)
    """


class NotEnoughMemoryError(MemoryError):
    """A job would pass the memory limit. It was refused, and no model changed.

    Examples
    --------
    >>> from gpu_krls import KRLSBatch, NotEnoughMemoryError, datasets
    >>> try:
    ...     KRLSBatch(memory_limit=1000).update(*datasets.nonlinear_regression(500))
    ... except NotEnoughMemoryError:
    ...     print("That needs more than 1,000 bytes.")
    That needs more than 1,000 bytes.
    """


class ModelFileError(ValueError):
    """A file is not a saved model, or is damaged, or is from a newer release.

    Examples
    --------
    >>> from pathlib import Path
    >>> from gpu_krls import ModelFileError, load
    >>> size = Path("notes.txt").write_text("no model")
    >>> try:
    ...     load("notes.txt")
    ... except ModelFileError:
    ...     print("That is not a model.")
    That is not a model.
    """


class NoSplitError(ValueError):
    """A series is too short, or has too many gaps, for any split of a sweep to be scored."""


class DataWarning(UserWarning):
    """Some of the data could not be used as it is. The rest was, and the message says how.

    Examples
    --------
    To silence these warnings, and `OutlierWarning` with them:

    >>> import warnings
    >>> from gpu_krls import DataWarning
    >>> warnings.simplefilter("ignore", DataWarning)
    """


class OutlierWarning(DataWarning):
    """Some values looked like mistakes, and were not learned. `outliers_` lists such targets.

    If they are real, set `drop_outliers=False`.

    Examples
    --------
    >>> import warnings
    >>> from gpu_krls import KRLS, OutlierWarning, datasets
    >>> X, y = datasets.nonlinear_regression(100)
    >>> y[7] = 1000
    >>> with warnings.catch_warnings(action="ignore", category=OutlierWarning):
    ...     KRLS().fit(X, y).outliers_.tolist()
    [7]
    """
