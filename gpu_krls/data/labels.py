"""A classifier's labels, and the one-hot targets that stand for them."""

import re
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpu_krls.data.cells import MISSING_WORDS
from gpu_krls.data.codes import codes_are_real
from gpu_krls.data.table import Table, folded
from gpu_krls.engines.interface import Floats
from gpu_krls.text import choose_remedy, quoted_list

MAX_CLASSES = 1000
_WHOLE_NUMBER = re.compile(r"([+-]?(?:0|[1-9][0-9]{0,17}))(?:[.,]0)?")


def check_labels(y: Any) -> NDArray:
    """Return one label for each row. `y` must be on the host."""
    if y is None:
        raise ValueError("KRLSClassifier requires y to be passed, but the target y is None")
    values = np.asarray(y, object if isinstance(y, list | tuple) else None)
    labels = np.atleast_1d(values)
    if labels.ndim > 1:
        from sklearn.utils.validation import column_or_1d  # The command need not wait for this.

        labels = column_or_1d(labels, warn=True)
    if (is_missing := pd.isna(labels)).any():
        raise ValueError(f"y has NaN or no label in row {is_missing.argmax()}. Drop such rows.")
    if labels.dtype == object:
        kind = pd.api.types.infer_dtype(labels)
        if kind.startswith("mixed") and kind != "mixed-integer-float":
            raise ValueError("Unknown label type: y mixes types. Convert it with astype(str).")
        is_numeric = kind in ("integer", "floating", "boolean", "mixed-integer-float")
        labels = np.array(labels.tolist()) if is_numeric else labels
    if labels.dtype.kind == "f" and not (np.isfinite(labels) & (labels == labels.round())).all():
        raise ValueError(
            "Unknown label type: y is continuous, or holds infinity. Use KRLS for a regression, or "
            "convert the labels with astype(str)."
        )
    return labels


def find_classes(labels: NDArray, remedy: str = "") -> NDArray:
    """Return the distinct labels, sorted."""
    classes = np.unique(labels)
    if len(classes) < 2:
        found = f"one class, {quoted_list(classes.tolist())}" if len(classes) else "no rows"
        raise ValueError(f"a classifier needs two or more classes, and y has {found}.{remedy}")
    if len(classes) > MAX_CLASSES:
        raise ValueError(f"y has {len(classes):,} classes; the limit is {MAX_CLASSES:,}")
    return classes


def encode_labels(labels: NDArray, classes: NDArray) -> Floats:
    """Return one-hot targets of shape (rows, classes)."""
    indices = pd.Index(classes).get_indexer(pd.Index(labels))
    if (indices < 0).any():
        remedy = choose_remedy(", or name all classes in the first partial_fit, as classes=", "")
        raise ValueError(
            f"the model has no class {quoted_list(pd.unique(labels[indices < 0]).tolist())}, but "
            f"only {quoted_list(classes.tolist())}. Fit it again with every class{remedy}."
        )
    return (indices[:, None] == np.arange(len(classes))).astype(np.float64)


def read_labels(
    table: Table, position: int, missing: Sequence[str], classes: NDArray | None = None
) -> pd.Series:
    """Return a file's labels as objects, with None for a row that has no label.

    Cells that differ in letter case or spacing alone, or are the same number, are one class. They
    take the matching one of a model's `classes`, or else their most frequent spelling.
    """
    codes, cells = table.distinct(position)
    texts = [cell.strip() for cell in cells]
    keys = [*map(_get_label_key, texts)]
    missing_keys = {"", *(_get_label_key(word) for word in missing if folded(word) != "none")}
    if not codes_are_real(missing):
        missing_keys |= MISSING_WORDS - {"none"}
    labels: dict[Any, Any] = {}
    exact = {}
    if classes is not None:
        labels = {_get_label_key(str(label)): label for label in classes.tolist()}
        exact = {str(label): label for label in classes.tolist()}
    are_integers = all(isinstance(key, int) for key in set(keys) - missing_keys)
    for index in np.argsort(-np.bincount(codes, minlength=len(cells)), kind="stable").tolist():
        if keys[index] not in missing_keys:
            labels.setdefault(keys[index], keys[index] if are_integers else texts[index])
    by_cell = [exact.get(text, labels.get(key)) for text, key in zip(texts, keys, strict=True)]
    return pd.Series(np.array(by_cell, object)[codes], dtype=object)


def _get_label_key(text: str) -> int | str:
    match = _WHOLE_NUMBER.fullmatch(text)
    return int(match[1]) if match else folded(text)


def encode_class_weight(class_weight: Any, classes: NDArray) -> list[float] | str | None:
    """Return None, "balanced", or a weight for each class."""
    if class_weight is None or (isinstance(class_weight, str) and class_weight == "balanced"):
        return class_weight
    if not isinstance(class_weight, Mapping):
        raise ValueError(f"class_weight must be None, 'balanced' or a dict, not {class_weight!r}")
    labels = classes.tolist()
    weights = [class_weight.get(label, 1.0) for label in labels]
    # A fold may lack a class, so a further key is a mistake only if some class has no key.
    unknown = [key for key in class_weight if key not in labels]
    if unknown and not all(label in class_weight for label in labels):
        raise ValueError(
            f"class_weight has {quoted_list(unknown)}, but the classes are {quoted_list(labels)}"
        )
    if not all(
        isinstance(weight, Real) and 0 <= float(weight) < np.inf for weight in weights
    ) or not any(weights):
        raise ValueError(
            f"class_weight must hold numbers of at least 0, and not all 0: {class_weight!r}"
        )
    return [*map(float, weights)]
