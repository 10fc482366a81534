"""How a classifier's winning settings did on the rows that were held out."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gpu_krls.engines.interface import Floats, Integers
from gpu_krls.text import number_text

_BIN_COUNT = 10


@dataclass(frozen=True)
class Classification:
    classes: NDArray
    y_true: Integers  # (rows,): indices into `classes`
    probabilities: Floats  # (rows, classes)

    @classmethod
    def from_search(cls, search: Any) -> Self:
        problem = search.scores_.problem
        probabilities = search.out_of_fold()
        is_tested = ~np.isnan(probabilities).any(axis=1)
        return cls(problem.classes, problem.Y[is_tested].argmax(axis=1), probabilities[is_tested])

    def count_confusions(self) -> Integers:
        """Return the counts of rows by true class and predicted class."""
        class_count = len(self.classes)
        cells = self.y_true * class_count + self.probabilities.argmax(axis=1)
        return np.bincount(cells, minlength=class_count**2).reshape(class_count, class_count)

    def tabulate_confusion(self, max_classes: int) -> tuple[list[str], list[list[str]]]:
        """Return a header and rows of text, for the most frequent classes."""
        counts = self.count_confusions()
        shown = np.sort(np.argsort(-counts.sum(axis=1), kind="stable")[:max_classes])
        names = [str(label) for label in self.classes[shown]]
        rows = zip(names, counts[np.ix_(shown, shown)].tolist(), strict=True)
        return ["true class", *names], [[name, *(f"{n:,}" for n in row)] for name, row in rows]

    def compute_reliability(self) -> tuple[Floats, Floats, Integers]:
        """Return each bin's mean probability, its observed frequency and its size.

        All classes' probabilities are pooled. Of two classes, only the second's are taken.
        """
        columns = slice(int(len(self.classes) == 2), None)
        is_true = (self.y_true[:, None] == np.arange(len(self.classes)))[:, columns].ravel()
        probabilities = self.probabilities[:, columns].ravel()
        bins = np.minimum(probabilities * _BIN_COUNT, _BIN_COUNT - 1).astype(np.int64)
        _, bins, sizes = np.unique(bins, return_inverse=True, return_counts=True)
        return np.bincount(bins, probabilities) / sizes, np.bincount(bins, is_true) / sizes, sizes

    def as_dict(self) -> dict[str, Any]:
        counts = self.count_confusions()
        frequencies = counts.sum(axis=1) / len(self.y_true)
        true_probabilities = self.probabilities[np.arange(len(self.y_true)), self.y_true]
        return {
            "classes": self.classes.tolist(),
            "accuracy": counts.trace() / len(self.y_true),
            "log_loss": -np.log(true_probabilities.clip(np.finfo(float).eps)).mean(),
            "baseline_accuracy": frequencies.max(),
            "baseline_log_loss": -np.log(frequencies[self.y_true]).mean(),
            "confusion_matrix": counts,
        }

    def describe(self) -> list[str]:
        figures = self.as_dict()
        return [
            f"On held-out rows the accuracy is {figures['accuracy']:.1%} and the log loss "
            f"{number_text(figures['log_loss'])}. The classes' frequencies alone give "
            f"{figures['baseline_accuracy']:.1%} and {number_text(figures['baseline_log_loss'])}."
        ]
