"""KRLSBatch: many independent models that learn together."""

import warnings
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpu_krls.engines.base import Engine
from gpu_krls.engines.choice import check_device, choose_device, following_data
from gpu_krls.engines.cost import online_cost
from gpu_krls.engines.interface import Array, Integers, ModelState
from gpu_krls.errors import ModelFailedWarning
from gpu_krls.models.base import Model
from gpu_krls.models.batch_input import BatchInput, check_weighted, read_input
from gpu_krls.models.batch_settings import (
    PER_MODEL_SETTINGS,
    complete_settings,
    concatenate_settings,
    is_per_model,
)
from gpu_krls.models.docstrings import documented
from gpu_krls.models.engine_arrays import engine_arrays, read_engine
from gpu_krls.models.locking import locked
from gpu_krls.storage.migrations import Arrays, Header
from gpu_krls.training.arrays import on_host
from gpu_krls.training.changes import apply_changes, changed, refusal
from gpu_krls.training.runner import Runner
from gpu_krls.training.setting_table import (
    ENGINE_SETTINGS,
    MAY_CHANGE,
    check,
    check_count,
    check_memory_limit,
)
from gpu_krls.training.settings import checked_per_model, specs_of


@documented
class KRLSBatch(Model):
    """Many independent KRLS models that learn together, one per setting or data stream.

    The batch does no scaling or tuning, and learns every row in order. Each setting is one value
    for all models, or a sequence of shape (models,). Only `n_models`, `precision`, `device` and
    `memory_limit` are always for the whole batch. With `device="auto"` it chooses at its first
    update, and moves to a GPU if data arrives there.

    Parameters
    ----------
    width : float or array-like, default=1.0
        {width}
        A width for each input takes the shape (1, inputs) or (models, inputs).
    threshold : float, "auto" or array-like, default="auto"
        {threshold}
        "auto" is 1e-4.
    ridge : float, "auto" or array-like, default="auto"
        {ridge}
    kernel : str or array-like, default="gaussian"
        {kernel}
    max_dictionary : int, "auto" or array-like, default="auto"
        {max_dictionary}
    n_models : int, optional
        The number of models. By default it is the length of the settings, or else that of the model
        axis of the first data, or else 1.
    {precision}
    {device}
    {memory_limit}
    penalty : float, "auto" or array-like, default="auto"
        {penalty}
        With "ald", "auto" is 0.
    linear : float or array-like, default=0.0
        {linear}
    degree : int or array-like, default=3
        {degree}
    method : str or array-like, default="ald"
        {method}
    forgetting : float, "auto" or array-like, default="auto"
        {forgetting}
    transition : float, "auto" or array-like, default="auto"
        {transition}
    drift : float, "auto" or array-like, default="auto"
        {drift}
    step : float, "auto" or array-like, default="auto"
        {step}
    coherence : float, "auto" or array-like, default="auto"
        {coherence}
    radius : float, "auto" or array-like, default="auto"
        {radius}
    n_inputs : int or array-like, optional
        How many of the first columns of `X` a model reads, so that one matrix of lags serves every
        number of lags. By default it reads all.

    Attributes
    ----------
    {properties}

    See Also
    --------
    KRLS : Is one model that scales its inputs and tunes itself.

    References
    ----------
    {engel}
    {lee}
    {method_papers}

    Examples
    --------
    Three widths learn the same rows:

    >>> from gpu_krls import KRLSBatch, datasets
    >>> X, y = datasets.nonlinear_regression(200)
    >>> batch = KRLSBatch(width=[2, 4, 8], threshold=1e-3)
    >>> batch.update(X, y).shape
    (3, 200)
    >>> batch.predict(X[:5]).shape
    (3, 5)

    Ten streams each learn twenty rows of their own:

    >>> streams = KRLSBatch(width=4, max_dictionary=8)
    >>> streams.update(X.reshape(10, 20, 3), y.reshape(10, 20)).shape
    (10, 20)
    >>> streams.dictionary_size.tolist()
    [8, 8, 8, 8, 8, 8, 8, 8, 8, 8]
    """

    KIND = "KRLSBatch"

    def __init__(
        self,
        width: ArrayLike = 1.0,
        threshold: Any = "auto",
        ridge: Any = "auto",
        kernel: Any = "gaussian",
        max_dictionary: Any = "auto",
        n_models: int | None = None,
        precision: str = "mixed",
        device: str = "auto",
        memory_limit: int | None = None,
        *,
        penalty: Any = "auto",
        linear: ArrayLike = 0.0,
        degree: ArrayLike = 3,
        method: Any = "ald",
        forgetting: Any = "auto",
        transition: Any = "auto",
        drift: Any = "auto",
        step: Any = "auto",
        coherence: Any = "auto",
        radius: Any = "auto",
        n_inputs: ArrayLike | None = None,
    ) -> None:
        given = locals()
        self._given = {name: given[name] for name in (*PER_MODEL_SETTINGS, "n_models")}
        self._columns, self._n_models = checked_per_model(self._given)
        self.precision = check("precision", precision)
        self.memory_limit = check_memory_limit(memory_limit)
        self._device = device if check_device(device) == "auto" else choose_device(device)
        self._engine: Engine | None = None
        self._output_shape: tuple[int, ...] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ENGINE_SETTINGS:
            raise AttributeError(f"a batch's {name} is changed with set_params({name}=…)")
        super().__setattr__(name, value)

    @property
    def n_models(self) -> int | None:
        """int or None: The number of models, once the settings or the first data have fixed it."""
        return self._n_models if self._engine is None else len(self._engine.specs)

    @property
    def device(self) -> str:
        """str: The device that holds the models. It may be "auto" until the first update."""
        return self._device if self._engine is None else self._engine.device

    @property
    @locked
    def dictionary_size(self) -> Integers:
        """ndarray of shape (models,): The number of entries in each model's dictionary."""
        if self._engine is None:
            return np.zeros(self.n_models or 1, np.int64)
        return self._engine.dictionary_size

    @property
    @locked
    def samples_seen(self) -> Integers:
        """ndarray of shape (models,): How many rows each model has learned."""
        return self.dictionary_size if self._engine is None else self._engine.samples_seen

    @property
    @locked
    def status(self) -> NDArray[np.str_]:
        """ndarray of str of shape (models,): The state of each model's arithmetic.

        It is "ok", "promoted" if P had to become float64, or "failed" if the model broke down and
        now predicts NaN.
        """
        return np.full(self.n_models or 1, "ok") if self._engine is None else self._engine.status

    @documented
    @locked
    def update(
        self,
        X: Array,
        y: Array,
        mask: Array | None = None,
        sample_weight: Array | None = None,
        *,
        return_std: bool = False,
        return_novelty: bool = False,
    ) -> Any:
        """Learn the rows in order, and return each one's prediction from before it was learned.

        Parameters
        ----------
        {batch_rows}
        y : array of shape (rows,) or (models, rows), with or without a last axis of outputs
            The targets. They have a model axis only when `X` has one.
        {mask}
        sample_weight : array of shape (rows,) or (models, rows), optional
            How many samples each row counts as. With 0 it is predicted, and not learned. Only the
            method "ald" takes weights other than 1.
        return_std : bool, default=False
            Whether to return standard deviations too, as `predict` would have given them.
        return_novelty : bool, default=False
            Whether to return each row's γ too.

        Returns
        -------
        mean : array of shape (models, rows) or (models, rows, outputs)
            The predictions, with NaN for skipped rows. It is a CuPy array if `X` or `y` is on a
            GPU.
        std : array of the same shape
            Only with `return_std`. It is NaN for a model's first sample.
        novelty : array of shape (models, rows)
            Only with `return_novelty`: the part of κ(x, x) that the dictionary did not explain. For
            a radial kernel it is near 0 at a familiar input, and near 1 at one unlike all before.

        Warns
        -----
        ModelFailedWarning
            If some models break down numerically. The others go on.
        """
        if y is None:
            raise ValueError("y must be an array of real numbers, not None")
        data = read_input(X, y, mask, self.n_models, sample_weight)
        engine = self._fitting(self._engine or self._new_engine(data), data)
        if return_std:
            engine.require_deviations()
        if data.weights is not None:
            check_weighted(data, engine.specs)
        samples = engine.load(data.X, data.Y, data.row_numbers, data.weights, data.row_numbers)
        in_detail = bool(return_std or return_novelty)
        failed_before, shape = engine.failed, (data.n_models, data.n_rows, *data.output_shape)
        try:
            n_results = data.n_models * data.n_rows
            results = engine.learn(
                samples, data.rows, n_results, not data.gpu, data.check, in_detail
            )
        finally:
            # A first call that is refused must not fix the batch's shape.
            if self._engine is None and (engine.samples_seen.any() or engine.failed.any()):
                self._engine, self._output_shape = engine, data.output_shape
        if engine is not self._engine or data.output_shape != self._output_shape:
            self._engine, self._output_shape = engine, data.output_shape
        if (failed := engine.failed) is not failed_before:
            self._warn_of(np.flatnonzero(failed & ~failed_before))
        if not in_detail:
            return results.reshape(shape)
        results, count = results.reshape(*shape[:2], -1), results.shape[1] // 2
        mean, std = (slice(count), slice(count, -1)) if data.output_shape else (0, 1)
        parts = (mean, std, -1) if return_std else (mean, -1)
        return tuple([results[:, :, part] for part in parts[: None if return_novelty else -1]])

    @documented
    @locked
    def predict(self, X: Array, mask: Array | None = None, return_std: bool = False) -> Array:
        """Predict the targets of these rows, without learning them.

        A model that has learned nothing predicts 0, with a standard deviation of NaN. Until the
        first update the result has no axis of outputs.

        Parameters
        ----------
        {batch_rows}
        {mask}
        return_std : bool, default=False
            Whether to return standard deviations too. Every model must then have the method "ald"
            with a penalty above 0, or "tracker" or "extended".

        Returns
        -------
        mean : array of shape (models, rows) or (models, rows, outputs)
            The predictions, with NaN for skipped rows. It is a CuPy array if `X` is on a GPU.
        std : array of the same shape
            The standard deviation of a new observation at each row. It is returned only with
            `return_std`.
        """
        data = read_input(X, None, mask, self.n_models)
        engine = self._fitting(self._engine or self._new_engine(data), data)
        data.check()
        samples = engine.load(data.X, None, data.row_numbers, None, data.row_numbers)
        shape = data.n_models, data.n_rows, *self._output_shape
        return engine.answers(samples, data.rows, shape, return_std, not data.gpu)

    @documented
    @locked
    def state(self, model: int = 0) -> ModelState:
        """Return what one model has learned.

        Parameters
        ----------
        model : int, default=0
            The number of the model, from 0.

        Returns
        -------
        {state}
        """
        engine = self._learned
        return engine.export(range(len(engine.specs))[model])

    @locked
    def select(self, models: ArrayLike | slice) -> Self:
        """Return a batch of copies of some models, which go on as they would here.

        Parameters
        ----------
        models : slice, or array-like of int or bool, of shape (chosen,) or (models,)
            Their numbers, from 0, in any order and with any repeats. Or a flag for each model.

        Returns
        -------
        KRLSBatch
            The new batch, on the same device.
        """
        count = self.n_models or 1
        picks: Any = models if isinstance(models, slice) else np.atleast_1d(on_host(models))
        try:
            chosen = np.arange(count)[picks]
            if chosen.ndim > 1 or not chosen.size:
                raise IndexError
        except IndexError:
            raise ValueError(
                f"models must pick some of {count}, as a list of their numbers or a flag for each"
            ) from None
        params: dict[str, Any] = self.get_params() | {"n_models": len(chosen)}
        for name, values in self._columns.items():
            if is_per_model(values):
                params[name] = values[chosen].tolist()
        other = type(self)(**params)
        other._engine = self._engine and self._engine.copy(chosen)
        other._output_shape = self._output_shape
        return other

    @documented
    @locked
    def append_models(self, count: int, **settings: Any) -> Self:
        """Add empty models after the last one. The existing models are unchanged.

        From then on, an `X`, `y`, `mask` or `sample_weight` with a model axis must include them. A
        batch whose `n_models` is still None counts as one model.

        Parameters
        ----------
        count : int
            The number of models to add.
        **settings
            Their settings, as the constructor takes them: each is one value, or `count` values. An
            omitted setting takes the batch's value, so it is required if the models differ in it.

        Returns
        -------
        {self}
        """
        count = check_count("count", count)
        old_count = self.n_models or 1
        new_columns = complete_settings(self._columns, settings, count)
        engine = self._engine
        column_count = None
        if engine is not None:
            column_count = engine.specs.n_columns
            specs = specs_of(new_columns, count, column_count, engine.specs.n_outputs)
            engine = engine.renewed(old_count + np.arange(count), specs)
        counts = old_count, count
        given = self._given | concatenate_settings(self._columns, new_columns, counts, column_count)
        columns, model_count = checked_per_model(given)
        # One call, so that Ctrl-C cannot separate the settings from the engine.
        vars(self).update(_given=given, _columns=columns, _n_models=model_count, _engine=engine)
        return self

    def get_params(self) -> dict[str, Any]:
        """Return the constructor's arguments, as they now are.

        Returns
        -------
        dict
            The values by name.
        """
        machine = {"device": self._device, "memory_limit": self.memory_limit}
        return self._given | {"precision": self.precision} | machine

    @documented
    @locked
    def set_params(self, **params: Any) -> Self:
        """Change some settings, from the next row on.

        Once the batch has learned, only `threshold`, `max_dictionary`, `forgetting`, `transition`,
        `drift`, `step`, `coherence` and `radius` can change. An automatic ridge stays as it is.

        Parameters
        ----------
        **params
            The new values, as the constructor takes them.

        Returns
        -------
        {self}
        """
        used = self.get_params()
        if unknown := sorted(params.keys() - used.keys()):
            raise ValueError(f"a batch has no setting {unknown[0]!r}, but {', '.join(used)}")
        other = type(self)(**used | params)
        if (engine := self._engine) is not None:
            for name in changed(used | params, used):
                if name not in MAY_CHANGE:
                    raise refusal(name, used[name])
            if other.n_models not in (None, count := len(engine.specs)):
                raise ValueError(f"the settings are for {other.n_models} models, and not {count}")
            specs = specs_of(other._columns, count, engine.specs.n_columns, 1)
            apply_changes(engine, {name: vars(specs)[name] for name in params.keys() & MAY_CHANGE})
        vars(self).update(vars(other), _engine=engine, _output_shape=self._output_shape)
        return self

    def contents(self) -> tuple[Header, Arrays]:
        header = {"precision": self.precision, "params": self._given}
        return header | {"output_shape": self._output_shape}, engine_arrays(self._learned)

    @classmethod
    def from_contents(cls, header: Header, arrays: Arrays, machine: Header) -> Self:
        batch = cls(**header["params"], precision=header["precision"], **machine)
        batch._engine = read_engine(header, arrays, machine)
        batch._output_shape = tuple(header["output_shape"])
        return batch

    def __sklearn_is_fitted__(self) -> bool:
        return self._engine is not None

    @property
    def _learned(self) -> Engine:
        if self._engine is None:
            raise ValueError("this batch has learned nothing yet: call update first")
        return self._engine

    def _new_engine(self, data: BatchInput) -> Engine:
        n_outputs = data.output_shape[0] if data.output_shape else 1
        specs = specs_of(self._columns, data.n_models, data.X.shape[1], n_outputs)
        data.check()  # before any rows are tried to choose the device
        device = data.gpu if data.gpu and self._device == "auto" else self._device
        estimate = partial(online_cost, specs, data.rows.counts, data.inputs_of)
        return Runner(device, self.memory_limit).engine(specs, self.precision, estimate)

    def _fitting(self, engine: Engine, data: BatchInput) -> Engine:
        """The engine, once the data is known to fit it. An automatic one follows data to a GPU."""
        if data.X.shape[1] != (n_columns := engine.specs.n_columns):
            raise ValueError(f"X has {data.X.shape[1]} columns, but the batch has {n_columns}")
        if data.Y is not None and data.Y.shape[1] != (n_outputs := engine.specs.n_outputs):
            raise ValueError(f"y has {data.Y.shape[1]} outputs, but the batch has {n_outputs}")
        if data.gpu is None or data.gpu == engine.device:
            return engine
        if (moved := following_data(engine, self._device, data.gpu)) is engine:
            raise ValueError(f"the data is on {data.gpu}, but the batch is on {engine.device}")
        self._engine = moved
        return moved

    @staticmethod
    def _warn_of(failed: Integers) -> None:
        if len(failed):
            named = ", ".join(map(str, failed[:10])) + (", …" if len(failed) > 10 else "")
            warnings.warn(
                f"model {named} broke down numerically and now predicts NaN ({len(failed)} in "
                "all). A larger ridge or threshold, or standardised inputs, usually prevents this.",
                ModelFailedWarning,
                stacklevel=4,
            )
