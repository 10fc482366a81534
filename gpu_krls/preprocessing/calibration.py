"""What the segments' rows decide before any model is trained: outliers, order, encoding, scaling.

Each stage takes all segments in one call, and leaves a table that lies on a GPU there.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from gpu_krls.data.outliers import FAR, FAR_INPUT
from gpu_krls.engines.arrays import has_nan, move_like, take_rows
from gpu_krls.engines.interface import LIGHTEST_WEIGHT, Array, Floats, Integers
from gpu_krls.preprocessing.dataset import Dataset
from gpu_krls.preprocessing.duplicates import count_copies, count_draws
from gpu_krls.preprocessing.encoder import fit_encoding
from gpu_krls.preprocessing.encoding import Encoding
from gpu_krls.preprocessing.ordering import mix_rows
from gpu_krls.preprocessing.outliers import find_outliers
from gpu_krls.preprocessing.scaling import (
    Options,
    compute_ends,
    compute_statistics,
    compute_target_means,
    create_scaling,
    create_squashed_scaling,
)
from gpu_krls.preprocessing.segments import Columns, Segments, concatenate_each
from gpu_krls.training.scaling import Scaling
from gpu_krls.training.settings import Settings, is_classifier

_NO_LIMIT = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Outliers:
    """The rows that have an outlier. They decide little, and may be learned in part."""

    rows: Segments
    ranks: Integers  # each one's index among its segment's training rows
    weights: Floats
    has_far_input: NDArray[np.bool_]  # (rows, inputs)
    has_far_target: NDArray[np.bool_]  # (rows, outputs)


@dataclass(frozen=True)
class Calibrations:
    """Every list of rows indexes `X` and `Y`.

    Those are the caller's own arrays if no segment needs an encoding. Otherwise they have each
    segment's rows as that segment encodes them.
    """

    X: Array
    Y: Floats
    outputs: Integers | None  # each segment's column of Y, unless all segments have all columns
    train: Segments  # as they were given
    rows: Segments  # that calibrate, in the order in which they are learned
    weights: Floats
    draw_counts: Integers | None  # of each of `rows`, for a classifier: see `count_draws`
    later: Segments  # that are learned after those
    later_weights: Floats
    scored: Segments
    outliers: Outliers
    is_spiky: NDArray[np.bool_]  # Among very many columns most rows may have an outlier.
    encoding: Encoding
    scaling: Scaling
    squashed: Scaling  # the same with any heavy tails squashed
    input_ends: Floats  # (2, segments, inputs): of the rows without an outlier
    target_ends: Floats
    _targets: dict[int, Floats] = field(default_factory=dict)

    @property
    def draw_weights(self) -> Floats:
        """The weight of one of the observations that each of `rows` stands for."""
        return self.weights if self.draw_counts is None else self.weights / self.draw_counts

    @property
    def has_heavy_tails(self) -> NDArray[np.bool_]:
        return np.any(self.squashed.squash > 0, axis=1)

    def get_scaling(self, segments: Integers, squashes: NDArray[np.bool_]) -> Scaling:
        """Return the stacked scalings of these segments, each squashed or not."""
        plain = self.scaling.take(segments)
        if self.squashed is self.scaling:
            return plain
        pairs = zip(self.squashed.take(segments), plain, strict=True)
        return Scaling._make([np.where(squashes[:, None], *pair) for pair in pairs])

    def get_targets(self, segment: int) -> Floats:
        """Return a segment's columns of Y, as the same object each time."""
        if self.outputs is None:
            return self.Y
        output = int(self.outputs[segment])
        if output not in self._targets:
            self._targets[output] = np.ascontiguousarray(self.Y[:, output : output + 1])
        return self._targets[output]

    def gather_targets(self, rows: Integers, segments: Integers) -> Floats:
        """Return the targets of `rows`, each of which is in the matching one of `segments`."""
        return self.Y[rows] if self.outputs is None else self.Y[rows, self.outputs[segments], None]

    def create_table(self, rows: Integers, segments: Integers) -> tuple[Array, Floats, Integers]:
        """Return an X and a Y for one engine, and where `rows` are in them.

        The rows are copied only if their `segments` have different targets, and once for each.
        """
        if self.outputs is None or np.ptp(self.outputs[segments]) == 0:
            return self.X, self.get_targets(segments[0]), rows
        _, first, index = np.unique(self.outputs[segments] * len(self.X) + rows, True, True)
        rows = rows[first]
        return take_rows(self.X, rows), self.gather_targets(rows, segments[first]), index

    def append_rows(self, X: Floats, Y: Floats) -> tuple[Self, Integers]:
        """Return a copy whose table has these rows too, and their indices."""
        all_X = np.concatenate([self.X, move_like(X, self.X)])
        all_Y = np.concatenate([self.Y, np.broadcast_to(Y, (len(Y), self.Y.shape[1]))])
        return replace(self, X=all_X, Y=all_Y, _targets={}), np.arange(len(self.X), len(all_X))


def get_calibration_key(settings: Settings) -> tuple:
    """Return all that preprocessing reads of these settings, in the order of `Options`."""
    is_adaptive = bool(settings["adaptive"])
    return (
        is_adaptive,
        is_adaptive and bool(settings["drop_outliers"]),
        bool(settings["scale"]),
        bool(settings["squash"]),
        "width" in settings["open"] and not (settings["scale"] or is_adaptive),
        settings["calibration"] or _NO_LIMIT,
    )


def calibrate_segments(
    data: Dataset,
    train: Segments,
    settings: Sequence[Settings],
    settings_index: Integers | None = None,
    outputs: Integers | None = None,
    later: Segments | None = None,
    scored: Segments | None = None,
    merges_duplicates: bool = True,
) -> Calibrations:
    """Segment i has `settings[settings_index[i]]`, or the first, and the target `outputs[i]`.

    Its `later` rows are learned in order, after those of `train`, and decide nothing. Its `scored`
    rows are only encoded.
    """
    index = np.zeros(len(train), np.int64) if settings_index is None else settings_index
    keys = zip(*map(get_calibration_key, settings), strict=True)
    options = Options._make([np.array(values)[index] for values in keys])
    later = later or Segments.create_empty(len(train))
    scored = scored or Segments.create_empty(len(train))

    # From here on a row is a position in `source`, so that each segment has rows of its own.
    source = concatenate_each(train, later, scored)[0]
    positions = source.with_rows(np.arange(len(source.rows)))
    X, Y, weights = _create_columns(data, source, outputs)
    is_train = source.ranks < train.counts.repeat(source.counts)
    is_scored = source.ranks >= (train.counts + later.counts).repeat(source.counts)
    is_early = is_train & (source.ranks < options.max_rows.repeat(source.counts))
    max_weights = source.reduce(np.maximum, weights * is_early)
    if not max_weights.all():
        raise ValueError("sample_weight must have a value above zero in the calibration rows")
    is_weighted = weights > (LIGHTEST_WEIGHT * max_weights).repeat(source.counts)

    is_judged = is_weighted & options.drops_outliers.repeat(source.counts)
    judged = positions.select(is_judged & is_train)
    far_rows, is_far, is_spiky = _find_far_rows(X, Y, judged, data.categories)
    is_learned = is_weighted & ~is_scored
    is_learned[far_rows] = False
    if len(later.rows):
        judged = positions.select(is_judged & ~is_scored)
        later_far_rows = _find_far_rows(X, Y, judged, data.categories)[0]
        is_learned[later_far_rows[~is_train[later_far_rows]]] = False

    rows, row_weights, merged_counts = _order_rows(
        X, Y, positions, is_learned & is_early, weights, options, data.categories
    )
    is_later = (is_learned & ~is_early) | ~(is_train | is_scored)
    later = positions.select(is_later)
    draw_counts = None
    if is_classifier(settings[0]):
        draw_counts, order = count_draws(X, rows, count_copies(rows, row_weights, merged_counts))
        rows = rows.with_rows(rows.rows[order])
        draw_counts = draw_counts[order]
        row_weights = row_weights[order]
        merged_counts = merged_counts[order]
    encoding, crossed = fit_encoding(X, Y, rows, row_weights, merged_counts, data.categories)
    inputs, targets, data_rows = data.X, data.Y, source.rows
    if not encoding.is_plain or has_nan(data.X):
        owners = source.owners if len(source) > 1 else None
        inputs = encoding.encode(take_rows(data.X, source.rows), owners)
        if len(crossed.rows):
            inputs[crossed.rows, crossed.inputs] = crossed.values
        targets = np.ascontiguousarray(Y.gather(positions.rows).T)
        data_rows, outputs, X = positions.rows, None, Columns.from_table(inputs)

    feature = encoding.pad(encoding.feature)
    is_input = encoding.pad(np.ones(len(encoding.feature), bool))
    far_owners = source.owners[far_rows]
    far = Segments(far_rows, np.bincount(far_owners, minlength=len(source)))
    statistics = compute_statistics(X, rows, row_weights, options)
    offset = compute_target_means(Y, rows, row_weights)
    scaling = create_scaling(statistics, offset, feature, is_input, options)
    far_ends = _merge_ends(statistics.ends, compute_ends(X, far))
    may_squash = is_input & options.may_squash[:, None]
    squashed = create_squashed_scaling(X, rows, statistics, far_ends, scaling, may_squash)
    inliers = positions.select(is_learned)
    later_ends = compute_ends(X, positions.select(is_learned & is_later))

    if not merges_duplicates:
        is_later |= is_learned
        is_later[rows.rows] = False
        later = positions.select(is_later)
        row_weights = weights[rows.rows]
    is_far_input = np.take_along_axis(is_far, feature[far_owners], 1)
    is_far_input &= encoding.pad(~encoding.is_mark)[far_owners]

    def map_rows(segments: Segments) -> Segments:
        return segments.with_rows(data_rows[segments.rows])

    return Calibrations(
        X=inputs,
        Y=targets,
        outputs=outputs,
        train=map_rows(positions.select(is_train)),
        rows=map_rows(rows),
        weights=row_weights,
        draw_counts=draw_counts,
        later=map_rows(later),
        later_weights=weights[later.rows] * is_learned[later.rows],
        scored=map_rows(positions.select(is_scored)),
        outliers=Outliers(
            rows=map_rows(far),
            ranks=source.ranks[far_rows],
            weights=weights[far_rows],
            has_far_input=is_far_input,
            has_far_target=is_far[:, data.X.shape[1] :],
        ),
        is_spiky=is_spiky,
        encoding=encoding,
        scaling=scaling,
        squashed=squashed,
        input_ends=_merge_ends(statistics.ends, later_ends),
        target_ends=compute_ends(Y, inliers),
    )


def _create_columns(
    data: Dataset, source: Segments, outputs: Integers | None
) -> tuple[Columns, Columns, Floats]:
    """Return the features, the targets and the weights, by position in `source`."""
    X = Columns.from_table(data.X, source.rows)
    Y = Columns.from_table(data.Y, source.rows)
    weights = data.weights[source.rows]
    if outputs is not None:
        Y = Columns(Y.values.reshape(1, -1), source.rows + len(data) * outputs[source.owners])
        weights = weights * ~np.isnan(Y.values[0, Y.row_map])
    return X, Y, weights


def _find_far_rows(
    X: Columns, Y: Columns, segments: Segments, categories: Sequence[int]
) -> tuple[Integers, NDArray[np.bool_], NDArray[np.bool_]]:
    """Return the rows with an outlier, and which of their features and targets are outliers.

    Also whether most of each segment's rows have one. Such a segment has none set aside.
    """
    input_rows, input_columns = find_outliers(X, segments, FAR_INPUT, categories)
    target_rows, target_columns = find_outliers(Y, segments, FAR)
    rows, row_index = np.unique(np.r_[input_rows, target_rows], return_inverse=True)
    is_far = np.zeros((len(rows), len(X) + len(Y)), bool)
    is_far[row_index, np.r_[input_columns, len(X) + target_columns]] = True
    owners = np.searchsorted(
        segments.counts.cumsum(), np.searchsorted(segments.rows, rows), "right"
    )
    is_spiky = 2 * np.bincount(owners, minlength=len(segments)) >= segments.counts.clip(1)
    return rows[~is_spiky[owners]], is_far[~is_spiky[owners]], is_spiky


def _order_rows(
    X: Columns,
    Y: Columns,
    positions: Segments,
    is_selected: NDArray[np.bool_],
    weights: Floats,
    options: Options,
    categories: Sequence[int],
) -> tuple[Segments, Floats, Integers]:
    """An adaptive model's rows are merged and shuffled. A plain model's stay as they are."""
    is_mixed = options.is_adaptive.repeat(positions.counts)
    selected = positions.select(is_selected & is_mixed)
    mixed, mixed_weights, merged_counts = mix_rows(X, Y, selected, weights, categories)
    if options.is_adaptive.all():
        return mixed, mixed_weights, merged_counts
    plain = positions.select(is_selected & ~is_mixed)
    rows, order = concatenate_each(plain, mixed)
    merged_counts = np.r_[np.ones_like(plain.rows), merged_counts][order]
    return rows, np.r_[weights[plain.rows], mixed_weights][order], merged_counts


def _merge_ends(first: Floats, second: Floats) -> Floats:
    return np.array([np.fmin(first[0], second[0]), np.fmax(first[1], second[1])])
