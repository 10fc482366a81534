"""Texts that several docstrings share, and the decorator that puts them in place."""

import inspect
import re
from textwrap import indent
from typing import TypeVar

Documented = TypeVar("Documented")

_PLACE = re.compile(r"^( *)\{(\w+)\}$", re.MULTILINE)


def documented(target: Documented) -> Documented:
    """Replace each line of a docstring that is only `{name}` by that text of `TEXTS`.

    In a class, `{properties}` lists its public properties, whose docstrings read "type: text".
    """

    def filled(place: re.Match[str]) -> str:
        margin, name = place.groups()
        text = _properties(target) if name == "properties" else inspect.cleandoc(TEXTS[name])
        return indent(text, margin)

    if target.__doc__:  # Under `python -OO` there is none.
        target.__doc__ = _PLACE.sub(filled, target.__doc__)
    return target


def _properties(kind: object) -> str:
    entries: list[str] = []
    for name, member in inspect.getmembers_static(kind):
        if isinstance(member, property) and not name.startswith("_") and member.__doc__:
            type_name, _, text = inspect.cleandoc(member.__doc__).partition(": ")
            entries += f"{name} : {type_name}", indent(text.replace("\n\n", "\n"), "    ")
    return "\n".join(entries)


TEXTS = {
    # What a setting means. Each class adds its own type and default.
    "width": """
        How far apart two inputs may be and still count as alike. It is β in the Gaussian kernel
        exp(−‖x − x'‖² / 2β²). A smaller width follows finer detail, and needs a larger
        dictionary.
    """,
    "threshold": """
        How new a sample must be to join the dictionary, which is the set of samples that the
        model keeps. It lies between 0 and 1, and a lower one is more accurate and slower. It is
        only for the method "ald".
    """,
    "ridge": """
        The number that is added to the diagonal of the dictionary's kernel matrix. With the
        method "ald" it keeps the arithmetic safe: "auto" is max(threshold / 1000, 1e-9), and 0
        gives the model as first published. With the other methods it is the regulariser or the
        noise: it must be above 0, and "auto" is 0.01. "quantized" takes `penalty` in its place.
    """,
    "penalty": """
        The regulariser of the methods "ald" and "quantized". The model minimises its squared
        errors plus this many times its squared norm, as KernelRidge does with `alpha`. A larger
        penalty gives a smoother model, and 0 is plain least squares. With "quantized" it must be
        above 0, and "auto" is 0.01.
    """,
    "kernel": """
        The measure of likeness. "gaussian" suits smooth functions, and "matern52", "matern32"
        and "laplace" suit ever rougher ones. "manhattan" suits steps, as trees do. "polynomial"
        and "linear" need standardised inputs. "rbf" is another name for "gaussian".
    """,
    "linear": """
        This many times x·x' / β² is added to the kernel, so that the model follows a trend
        beyond its data. That needs centred inputs.
    """,
    "degree": """
        The power in the polynomial kernel, `(1 + x·x' / β²) ** degree`, from 1 to 16.
    """,
    "max_dictionary": """
        The most entries that a dictionary may have, up to 20,000. Memory and the time per
        sample grow as the square of its size, except with "knlms". With "ald", "knlms" and
        "quantized" a full dictionary takes no more entries but its weights go on learning, and
        "auto" is 2,000. With the other methods it is the budget, and "auto" is 100.
    """,
    "method": """
        How the model learns. "ald" admits a sample only if it is new enough, and never forgets.
        "quantized" counts a sample as its nearest entry, if one is near. "knlms" takes a gradient
        step, and keeps no matrix. The other four follow drift: they admit every sample, and drop
        an entry once the budget is full. "sliding_window" drops the oldest, and "fixed_budget" the
        one that the others predict best. "tracker" and "extended" do the latter, and also forget a
        little at each sample.
    """,
    "forgetting": """
        How much the methods "tracker" and "extended" retain at each sample, above 0 and at most 1.
        They remember about 1 / (1 − forgetting) samples. "auto" is 0.999.
    """,
    "transition": """
        The method "extended" takes the function to shrink by this factor at each sample. It is
        above 0 and at most 1, and "auto" is 0.999.
    """,
    "drift": """
        The method "extended" takes the function to change at each sample, with this many times the
        variance of the noise. "auto" is 0.001.
    """,
    "step": """
        The share of each error that the method "knlms" corrects, between 0 and 2. "auto" is 0.5.
    """,
    "coherence": """
        With the method "knlms" a sample joins the dictionary if its normalised likeness to every
        entry is at most this, which lies between 0 and 1. "auto" is 0.9.
    """,
    "radius": """
        The method "quantized" counts a sample as its nearest entry if that lies within this
        distance, in the inputs' units after any scaling. "auto" is 0.3.
    """,
    # Whole entries, which are the same wherever they stand.
    "precision": """
        precision : {"mixed", "double", "single"}, default="mixed"
            "mixed" keeps the matrix P in float32 for as long as that is safe, and the rest in
            float64. "double" keeps everything in float64. "single" keeps everything in float32,
            and is there to study how that fails.
    """,
    "solver": """
        solver : {"auto", "direct", "recursive"}, default="auto"
            How a fit or a sweep computes its model, which differs only by rounding. "direct" solves
            the normal equations in float64, and "recursive" updates the model row by row. "auto"
            takes the one that is estimated to be faster. Predictions that are made while rows are
            learned, as by `Forecaster.fit`, always come from the recursion.
    """,
    "device": """
        device : str, default="auto"
            Where the work is done: "cpu", "cuda", "cuda:N" for GPU number N, or "auto", which
            takes the device that is estimated to finish sooner.
    """,
    "memory_limit": """
        memory_limit : int, optional
            The most bytes that the models may take. By default it is what is free on the
            device. Work that needs more raises `NotEnoughMemoryError`.
    """,
    "horizon": """
        horizon : int, default=1
            How many steps ahead it forecasts.
    """,
    "reading_options": """
        freq : str or pandas offset, optional
            The step between values, such as "B" or "15min". By default it is the index's own,
            or is found from the times.
        id_col : str or list of str, optional
            The column or columns that name the series in a long table. By default it is
            `unique_id`.
        time_col : str or list of str, optional
            The column or columns that hold the times. By default it is the one that looks like
            time. With "none", each row is one step.
        target_col : str or list of str, optional
            The column or columns to forecast. By default it is `y`. A frame with no such column
            is taken to have a column per series.
        date_format : str, optional
            The format of times that are text, such as "%d/%m/%Y". By default it is found from
            them. "number" says that a value such as 20240131 is a count and not a date.
        repeats : {"sum", "mean", "last"}, optional
            How rows with the same time are combined. By default they must agree.
        absent : {"zero", "missing"}, optional
            What a time with no row means. By default its value is missing.
        missing : number, str or list of them, optional
            The codes, such as -999, that mean no value. By default a value that looks like such
            a code is refused. "none" says that it is real.
        max_gap : int, optional
            The most steps by which the times may jump ahead. By default a jump that looks like
            a mistyped date is refused.
    """,
    "reading": """
        **reading
            Any of the constructor's arguments from `freq` to `max_gap`, for this call only.
    """,
    "series_data": """
        y : array, Series or DataFrame
            One series of shape (times,), a wide table of shape (times, series), or a long table
            with the columns `unique_id`, `ds` and `y`. A frame may be from pandas, Polars or
            Arrow, and an array may lie on a GPU. NaN and missing times are gaps.
    """,
    "past_inputs": """
        X : array or DataFrame of shape (times, inputs), optional
            Other inputs of a single series, with a row for each value of `y`. For many series,
            put them in further columns of a long table.
    """,
    "known_inputs": """
        X : array or DataFrame of shape (times, inputs), optional
            Inputs of a single series that are known in advance. Rows beyond the end of `y` give
            them for the horizon. For many series, put them in further columns of a long table.
    """,
    "future_inputs": """
        X : array or DataFrame of shape (horizon, inputs), optional
            The known inputs for the steps ahead, if the model does not have them yet. For many
            series it is a long table with no `y`. The model does not keep them.
    """,
    "all_new": """
        all_new : bool, default=False
            Whether to take every value as new. By default, values with no times that
            unmistakably repeat the last ones are passed over.
    """,
    "level": """
        level : float, default=0.9
            The share of the values that the intervals should hold, between 0 and 1.
    """,
    "series": """
        series : str or int, optional
            The name of a series. By default it is the first.
    """,
    "rows": """
        X : array-like, sparse matrix or frame of shape (rows, features)
            The features, in which NaN is a gap. A frame of pandas, Polars or Arrow may also hold
            text, categories and dates. A sparse matrix is made dense. With an array on a GPU, from
            CuPy, PyTorch or JAX, `device="auto"` takes that GPU.
    """,
    "labels": """
        y : array-like of shape (rows,)
            Each row's class: text, whole numbers or booleans.
    """,
    "targets": """
        y : array-like of shape (rows,) or (rows, outputs)
            The targets. Among several, NaN is a gap that costs only its own target the row.
    """,
    "sample_weight": """
        sample_weight : array-like of shape (rows,), optional
            The weight of each row, 0 or more. A weight of 2 counts as the row twice. Only the
            method "ald" takes weights.
    """,
    "batch_rows": """
        X : array of shape (rows, inputs) or (models, rows, inputs)
            The rows that all models share, or each model's own. It is a NumPy array, or an
            array on a GPU such as CuPy's.
    """,
    "mask": """
        mask : array of bool of shape (models, rows), optional
            A model skips the rows where this is False, whatever they hold.
    """,
    "search": """
        search : SweepCV
            A fitted sweep.
    """,
    "backtest_table": """
        table : DataFrame
            The rows that `backtest` returned.
    """,
    "svm_rows": """
        X : array-like of shape (rows, features)
            The features, in their own units.
    """,
    "svm_classes": """
        y : array-like of shape (rows,)
            The class of each row. There must be exactly two classes.
    """,
    "svm_step": """
        step : float, default=1/32
            The learning rate γ, above 0 and at most 1. In fixed point it is a shift, so it must
            be a power of two.
        regularization : float, default=1/16
            The weight decay λ. In fixed point it must be 0, or a power of two that is at most
            1.
    """,
    "epochs": """
        epochs : int, default=10
            How many times training goes through the rows, each time in a new order.
    """,
    "svm_bits": """
        input_bits, weight_bits : int
            The widths B_X of the inputs and B_F of the weights.
    """,
    "krls_bits": """
        kernel_bits, weight_bits : int
            The widths of the kernel values k and of the weights α, from 2 to 48.
    """,
    # Results and attributes.
    "self": """
        self
            This estimator.
    """,
    "forecast": """
        ndarray, Series or DataFrame
            A model of a one-dimensional array gives an array of shape (horizon,), and a model
            of a Series gives a Series indexed by time. A model of a table gives a pandas frame
            of series × horizon rows, with the columns `unique_id`, `ds` and `forecast`. A
            series with no forecast has NaN.
    """,
    "interval": """
        DataFrame
            It has a row for each series and step, with the columns `forecast`, `lower` and
            `upper`. For one series it is indexed by time, and for a table it also has the
            columns `unique_id` and `ds`. A bound is NaN if there are too few earlier errors.
    """,
    "past_table": """
        DataFrame
            It has a row for each of the latest times, which are its index, and the columns `y`,
            `forecast`, `lower` and `upper`. Each bound comes only from errors that were known
            before that forecast. `attrs["series"]` is the name of the series.
    """,
    "state": """
        ModelState
            A copy in NumPy arrays. For a dictionary of m entries, `dictionary` has the shape
            (m, inputs) and holds the entries less the inputs' centre. `factor` is R, of shape
            (m, m), where RᵀR is the inverse of the kernel matrix with its ridge. `theta` is θ,
            of shape (m, outputs), and the weights are RᵀRθ. `covariance` is P, of shape (m, m),
            for the method "ald".
    """,
    "figure": """
        matplotlib.figure.Figure
            A new figure, made without pyplot. Its `savefig` writes it to a file.
    """,
    "schema_": """
        schema_ : Schema
            How the data was read: which columns are the targets, times, ids and other inputs.
    """,
    "cell_hashes_": """
        cell_hashes_ : ndarray of shape (rows,)
            Hashes by which a model saved in format 1 recognises the rows that it had learned
            from files. For any other model it is empty.
    """,
    # Sources.
    "lee": """
        - J. Lee, D. S. Nikolopoulos and H. Vandierendonck, "Mixed-Precision Kernel Recursive
          Least Squares", IEEE Transactions on Neural Networks and Learning Systems, 2020.
    """,
    "engel": """
        - Y. Engel, S. Mannor and R. Meir, "The kernel recursive least-squares algorithm", IEEE
          Transactions on Signal Processing 52(8), 2004.
    """,
    "method_papers": """
        - The sliding window is that of Van Vaerenbergh, Vía and Santamaría (2006), the fixed
          budget that of Van Vaerenbergh, Santamaría, Liu and Príncipe (2010), and the tracker
          that of Van Vaerenbergh, Lázaro-Gredilla and Santamaría (2012).
        - "knlms" is from Richard, Bermudez and Honeine (2009), "quantized" from Chen, Zhao, Zhu
          and Príncipe (2013), and "extended" from Liu, Park, Wang and Príncipe (2009).
    """,
    "sakr": """
        - C. Sakr, A. Patil, S. Zhang, Y. Kim and N. Shanbhag, "Minimum Precision Requirements
          for the SVM-SGD Learning Algorithm", slides of the talk at ICASSP 2017.
    """,
}
