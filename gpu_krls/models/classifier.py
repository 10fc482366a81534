"""KRLSClassifier: a regression on one-hot targets, with a link to probabilities."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpu_krls.data.labels import check_labels, encode_class_weight, encode_labels, find_classes
from gpu_krls.engines.arrays import select_device
from gpu_krls.engines.cuda.runtime import open_gpu
from gpu_krls.engines.interface import Array, Floats
from gpu_krls.models.docstrings import documented
from gpu_krls.models.engine_arrays import require
from gpu_krls.models.krls import BaseKRLS
from gpu_krls.models.locking import locked
from gpu_krls.models.table_model import TableModel
from gpu_krls.storage.migrations import Arrays, Header
from gpu_krls.text import quoted_list
from gpu_krls.training.arrays import gpu_of, on_host
from gpu_krls.training.settings import Params

_GROWTH_TO_CALIBRATE = 1.1  # of the rows


def create_table_params(params: Params, classes: NDArray) -> dict[str, Any]:
    """Return a classifier's arguments as the pipeline takes them."""
    class_weight = encode_class_weight(params["class_weight"], classes)
    by_id = (params["series_settings"] or {}).values()
    if any(isinstance(settings.get("class_weight"), dict) for settings in by_id):
        raise ValueError("in series_settings or with per_series, class_weight cannot be a dict")
    return {**BaseKRLS()._parameters(), **params, "adaptive": True, "class_weight": class_weight}


def compute_decisions(log_probabilities: Floats) -> Floats:
    """Return the log-odds of the second of two classes, or else the log-probabilities."""
    is_binary = log_probabilities.shape[1] == 2
    return log_probabilities[:, 1] - log_probabilities[:, 0] if is_binary else log_probabilities


@dataclass(eq=False, repr=False)
class BaseKRLSClassifier(TableModel):
    """All of `estimators.KRLSClassifier` that needs no scikit-learn to predict."""

    KIND = "KRLSClassifier"

    _: KW_ONLY
    width: Any = "auto"
    penalty: Any = "auto"
    kernel: str = "auto"
    max_dictionary: Any = "auto"
    threshold: Any = "auto"
    ridge: Any = "auto"
    linear: Any = "auto"
    degree: int = 3
    squash: Any = "auto"
    focus: Any = "auto"
    local_models: Any = "auto"
    class_weight: Any = None
    drop_outliers: bool = True
    scale: bool = True
    id_col: Any = None
    series_settings: Any = None
    precision: str = "mixed"
    solver: Any = "auto"
    device: str = "auto"
    memory_limit: int | None = None
    verbose: bool = False

    classes_: NDArray = field(init=False)

    @property
    @locked
    def settings_(self) -> dict[str, Any]:
        """dict: The settings with which it learned, as `KRLSClassifier` takes them."""

        def select(settings: Params) -> dict[str, Any]:
            return {name: settings[name] for name in self._parameters() if name in settings}

        settings = select(super().settings_)
        for name, own in settings.get("series_settings", {}).items():
            settings["series_settings"][name] = select(own)
        return settings

    @documented
    @locked
    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Forget any earlier rows, and learn these.

        Parameters
        ----------
        {rows}
        {labels}
        {sample_weight}

        Returns
        -------
        {self}
        """
        labels = check_labels(on_host(y))
        self._start_classes(X, labels, sample_weight, find_classes(labels), whole=True)
        return self

    @documented
    @locked
    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Learn further rows, or the first ones.

        The probabilities are calibrated again whenever the model tunes itself again, and for most
        models whenever the rows have grown by a tenth.

        Parameters
        ----------
        {rows}
        {labels}
        classes : array-like of shape (classes,), optional
            All the labels that will ever come. The first call needs them if its `y` lacks any.
        {sample_weight}

        Returns
        -------
        {self}
        """
        labels = check_labels(on_host(y))
        declared = None if classes is None else find_classes(check_labels(on_host(classes)))
        earlier_count = 1
        if not self.__sklearn_is_fitted__():
            if declared is None:
                declared = find_classes(labels, " Name them all with classes=.")
            self._start_classes(X, labels, sample_weight, declared, whole=False)
        elif declared is None or declared.tolist() == self.classes_.tolist():
            earlier_count = self.samples_seen_
            self._learn_further_rows(X, encode_labels(labels, self.classes_), sample_weight)
        else:
            raise ValueError(
                f"classes is {quoted_list(declared.tolist())}, but the model has "
                f"{quoted_list(self.classes_.tolist())}"
            )
        steps = np.log([earlier_count, self.samples_seen_]) // np.log(_GROWTH_TO_CALIBRATE)
        if self._parts.lone and steps[1] > steps[0]:
            self._parts.lone.update_link()
        return self

    @documented
    @locked
    def predict(self, X: ArrayLike) -> Any:
        """Return the most probable class of each row.

        Parameters
        ----------
        {rows}

        Returns
        -------
        ndarray of shape (rows,)
            Some of `classes_`. Numeric labels are a CuPy array if `X` lies on a GPU.
        """
        indices = self._predict_logs(X).argmax(axis=1)
        labels = self.classes_[indices]
        return _move_result(labels, X) if labels.dtype.kind in "biuf" else labels

    @documented
    @locked
    def predict_proba(self, X: ArrayLike) -> Any:
        """Return each class's calibrated probability, after any `class_weight`.

        Parameters
        ----------
        {rows}

        Returns
        -------
        ndarray of shape (rows, classes)
            In the order of `classes_`. If `X` lies on a GPU this is a CuPy array on it.
        """
        return _move_result(np.exp(self._predict_logs(X)), X)

    @documented
    @locked
    def decision_function(self, X: ArrayLike) -> Any:
        """Return scores that rank the rows as `predict_proba` does, and do not saturate.

        Parameters
        ----------
        {rows}

        Returns
        -------
        ndarray of shape (rows,) or (rows, classes)
            With two classes, the log-odds of the second. With more, the log-probabilities.
        """
        return _move_result(compute_decisions(self._predict_logs(X)), X)

    @documented
    @locked
    def count_seen(self, X: ArrayLike, y: ArrayLike) -> int:
        """Count how many of the first of these rows the model has already learned.

        Parameters
        ----------
        {rows}
        {labels}

        Returns
        -------
        int
            The number of leading rows to skip, as for `KRLS.count_seen`.
        """
        self._require_fitted()
        return self._count_seen(X, encode_labels(check_labels(on_host(y)), self.classes_))

    def contents(self) -> tuple[Header, Arrays]:
        header, arrays = super().contents()
        if isinstance(self.class_weight, dict):  # JSON would turn its keys into text.
            weights = [*map(self.class_weight.get, self.classes_.tolist())]
            header["params"]["class_weight"] = weights
        if self.classes_.dtype == object:
            if not all(isinstance(label, str | int) for label in self.classes_):
                raise TypeError(
                    f"labels such as {self.classes_[0]!r} cannot be saved. Fit on y.astype(str), "
                    "or pickle the model."
                )
            return header | {"classes": self.classes_.tolist()}, arrays
        return header, arrays | {"classes": self.classes_}

    @classmethod
    def from_contents(cls, header: Header, arrays: Arrays, machine: Header) -> Self:
        model = super().from_contents(header, arrays, machine)
        model.classes_ = (
            np.array(header["classes"], object) if "classes" in header else arrays["classes"]
        )
        require(model.classes_.shape == model._output_shape, "the number of classes")
        if isinstance(model.class_weight, list):
            pairs = zip(model.classes_.tolist(), model.class_weight, strict=True)
            model.class_weight = {label: weight for label, weight in pairs if weight is not None}
        return model

    def _get_table_params(self) -> dict[str, Any]:
        return create_table_params(self._parameters(), self.classes_)

    def _start_classes(
        self, X: Any, labels: NDArray, weights: Any, classes: NDArray, whole: bool
    ) -> None:
        params = create_table_params(self._parameters(), classes)
        self._start(
            X, encode_labels(labels, classes), weights, params, whole, {"classes_": classes}
        )

    def _predict_logs(self, X: Any) -> Floats:
        """Return the log-probabilities, on the host."""
        self._require_fitted()
        features, ids, parts, _ = self._read_rows(X)
        with select_device(features):
            scores = on_host(parts.predict(features, ids, False, False)[0])
            return parts.models[0].compute_log_probabilities(features, ids, scores)


def _move_result(values: NDArray, X: Any) -> Array:
    gpu = gpu_of(X)
    return values if gpu is None else open_gpu(gpu).upload(values)
