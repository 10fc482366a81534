"""A row means the same in any container and beside any other rows."""

import gzip
import io
import json
import warnings
from collections import namedtuple
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from sklearn.model_selection import cross_val_score

from gpu_krls import KRLS, DataWarning, Forecaster, load
from tests.support import assert_close, rmse


def create_model(**settings):
    return KRLS(3, penalty=1e-3, **settings)


def fit_column(cells, y=None):
    y = np.arange(len(cells), dtype=float) if y is None else y
    return create_model().fit(pd.DataFrame({"c": cells}), y)


def read_cells(model, cells):
    return model.inputs_for(pd.DataFrame({"c": cells}))[:, 0]


def count_days(dates):
    return (pd.to_datetime(dates) - pd.Timestamp("1970-01-01")).days.to_numpy(float)


NUMBER_SPELLINGS = [
    lambda value: f"{value:.3f}".rstrip("0").replace(".", ","),
    lambda value: f"{round(value * 3e5):,}".replace(",", "."),
    lambda value: f"${value * 300:,.0f}",
    lambda value: f"{value:.3f} kW",
    lambda value: value,
]
DATE_SPELLINGS = ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%Y-%m-%d", "%d %b %Y"]


def generate_frame(seed):
    random = np.random.default_rng(seed)
    amounts = random.uniform(1, 9, 80)
    days = pd.Timestamp("1996-01-01") + pd.to_timedelta(random.integers(1500, size=80), "D")
    kinds = random.integers(4, size=80)
    codes = random.integers(3, size=80)
    columns = {
        "amount": [*map(NUMBER_SPELLINGS[seed % 5], amounts)],
        "day": [*days.strftime(DATE_SPELLINGS[(seed + seed // 5) % 5])],
        "kind": np.array(["AA", "aa", "NA", None])[kinds].tolist(),
        "id": [2**60 + int(code) for code in codes],
    }
    for name in "amount", "day":
        columns[name][random.integers(80)] = None
    return columns, amounts + count_days(days) / 500 + 20 * kinds + 5 * codes


def create_containers(columns):
    polars = pytest.importorskip("polars")
    rows = [*zip(*columns.values(), strict=True)]
    records = [dict(zip(columns, row, strict=True)) for row in rows]
    return [
        pd.DataFrame(columns, dtype=object),
        pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
        polars.DataFrame(columns),
        pa.table(columns),
        columns,
        [dict(reversed(record.items())) for record in records],
        [*map(namedtuple("Row", columns)._make, rows)],
        [pd.Series(record, dtype=object)[::-1] for record in records],
    ]


@pytest.mark.filterwarnings("ignore:Some rows have no id", "error::gpu_krls.DataWarning")
@pytest.mark.parametrize("seed", range(10))
def test_a_prediction_depends_on_neither_container_nor_neighbours(seed, tmp_path):
    random = np.random.default_rng(seed)
    columns, y = generate_frame(seed)
    frame = pd.DataFrame(columns)
    expected = create_model(id_col="id").fit(frame, y).predict(frame)
    assert rmse(expected, y) < 0.5
    order = random.permutation(80)
    create_model(id_col="id").fit(frame.iloc[order], y[order]).save(tmp_path / "model")
    model = load(tmp_path / "model")
    for row_count in 1, 1, 2, 5, 30:
        rows = random.choice(80, row_count)
        selected = {name: [cells[row] for row in rows] for name, cells in columns.items()}
        if row_count > 2:
            selected = {name: [*cells, None] for name, cells in selected.items()}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Some rows have no id")
            for container in create_containers(selected):
                assert_close(model.predict(container)[:row_count], expected[rows], 1e-4)


@pytest.mark.parametrize(
    ("fitted", "cell", "expected"),
    [
        (["1,5", "2,25"], "2,125", 2.125),
        (["1,5", "2,25"], "250.000", 250_000),
        (["1,5", "2,25"], "2.5", 2.5),
        (["1.250.000", "900"], "250.000", 250_000),
        (["1.5", "2.25"], "2,125", 2125),
        ([1.5, 2.25], "2,125", 2125),
        (["$5", "$1,200"], "(300)", -300),
        (["5%", "7%"], "6", 6),
        (["0", "1"], "yes", 1),
    ],
)
def test_a_lone_cell_is_read_as_the_fit_was(fitted, cell, expected):
    assert read_cells(fit_column(fitted), [cell]).tolist() == [expected]


@pytest.mark.parametrize(
    ("fitted", "cells", "message"),
    [
        (["$5", "$7"], ["¥5"], r"is in ¥, and was in \$"),
        (["5 €", "7 €"], ["5 €", "6 kW"], "is in kW, and was in €"),
        (["0.05", "0.07"], ["5%"], "'5%' is not a number without a unit"),
        (["5%", "7%"], ["5%", "0.07"], "may be a fraction"),
        (["1.5", "2.25"], ["2,125", "2,5"], "the fit's decimal mark was '.'"),
        (["13/02/2024", "14/02/2024"], ["01/02/2024", "02/13/2024"], "in another order"),
        (["2024-02-13", "2024-02-14"], ["01/02/2024", "13/02/2024"], "pandas.to_datetime"),
    ],
)
def test_cells_that_contradict_the_fit_are_refused(fitted, cells, message):
    with pytest.raises(ValueError, match=message) as caught:
        read_cells(fit_column(fitted), cells)
    assert not any(name in str(caught.value) for name in ("--", "date_format", "missing"))


def test_a_date_is_read_in_the_fits_order_and_century():
    model = fit_column(["13/02/35", "25/11/61", "14/01/80", "30/06/99"])
    cells = ["01/02/36", "01/02/01", "01/02/2024", "2024-02-01", "1 Feb 2024"]
    expected = count_days(["1936-02-01", "2001-02-01", *["2024-02-01"] * 3])
    assert_close(np.concatenate([read_cells(model, [cell]) for cell in cells]), expected, 0)


@pytest.mark.parametrize("spelling", ["%d/%m/%Y", "%m/%d/%Y"])
@pytest.mark.parametrize("freq", ["MS", "QS", "WOM-1MON"])
@pytest.mark.filterwarnings("error::gpu_krls.DataWarning")
def test_evenly_spaced_dates_show_their_order(spelling, freq):
    dates = pd.date_range("2022-01-01", periods=24, freq=freq)[np.arange(24) * 7 % 24]
    cells = dates.strftime(spelling)
    assert_close(read_cells(fit_column(cells), cells), count_days(dates), 0)


@pytest.mark.parametrize("step", [1, 5])
def test_dates_that_do_not_show_their_order_are_named_in_any_row_order(step):
    dates = pd.date_range("2022-01-01", "2023-12-31")
    cells = dates[dates.day <= 7].strftime("%d/%m/%Y")[np.arange(168) * step % 168]
    with pytest.warns(DataWarning, match="may be .* pandas.to_datetime, with format='%d/%m/%Y'"):
        assert not fit_column(cells).schema_.dates


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ([None] * 3, ["red", "blue"]),
        ([None] * 3, ["2024-01-05", "2024-01-06"]),
        ([None] * 3, ["1,5 kg", "2 kg"]),
        (["4G", "5G"] * 4, ["LTE", "wifi"]),
        (["01/02/2024", "02/02/2024"], ["13/02/2024", "14/02/2024"]),
        (["2,125", "3,250"], ["2,5", "4"]),
        (["AA"] * 12, ["aa"] * 12),
    ],
)
@pytest.mark.filterwarnings("ignore::gpu_krls.DataWarning")
@pytest.mark.parametrize("id_col", [None, "id"])
def test_a_stream_reads_its_rows_as_one_call_does(first, later, id_col, tmp_path):
    cells = pd.Series(first + later * 2, dtype=object)
    X = pd.DataFrame({"x": np.sin(np.arange(len(cells))), "c": cells, "id": 7})
    y = X["x"].to_numpy() + 5 * (np.arange(len(X)) >= len(first))
    expected = create_model(id_col=id_col).fit(X, y)
    model = create_model(id_col=id_col)
    for row in range(len(X)):
        model.partial_fit(X[row : row + 1], y[row : row + 1]).save(tmp_path / "model")
        model = load(tmp_path / "model")
    assert model.schema_ == expected.schema_
    assert model.samples_seen_ == len(X)
    assert rmse(model.predict(X), y) < 0.1 + 2 * rmse(expected.predict(X), y)


def test_a_fit_leaves_only_an_empty_column_open():
    X = pd.DataFrame({"power": ["5 kW", "7 kW"], "c": np.nan})
    model = create_model().fit(X, [1, 2])
    with pytest.raises(ValueError, match="is in hp"):
        model.partial_fit(X.assign(power="9 hp"), [1, 2])
    model.partial_fit(X.assign(c=["red", "blue"]), [5, 9])
    assert_close(model.predict(X.assign(c=["red", "blue"])), [5, 9], 0.1)
    assert "first_rows" not in model.contents()[0]


@pytest.mark.parametrize("cells", [["0", "1", "2", "4+"], ["2024-01-05", "2024-01-20", "soon"]])
def test_cross_validation_completes_on_a_frame_that_fit_accepts(cells):
    X = pd.DataFrame({"x": np.sin(np.arange(60)), "c": [cells[-1], *(cells[:-1] * 30)[:59]]})
    with pytest.warns(DataWarning) as caught:
        scores = cross_val_score(create_model(), X, X["x"], error_score="raise")
    assert scores.min() > 0.9
    assert "counts as missing" in str(caught[0].message)


@pytest.mark.parametrize(
    "levels", [["AA", "Aa", "aa"], ["EU", "NA", "None"], ["a", "a ", " a"], ["01", "1", "1.0"]]
)
def test_declared_levels_are_never_merged(levels):
    codes = np.array([0, 1, 2, -1] * 2)
    X = pd.DataFrame({"c": pd.Categorical.from_codes(codes, levels)})
    assert_close(create_model().fit(X, codes).predict(X), codes, 0.05)
    model = create_model()
    for row in range(8):
        chunk = pd.DataFrame({"c": X["c"][row : row + 1].cat.remove_unused_categories()})
        model.partial_fit(chunk, codes[row : row + 1])
    if levels[1] != "a ":  # Alone, a level loses its spaces.
        assert_close(model.predict(X), codes, 0.05)


@pytest.mark.parametrize(("effect", "level_count"), [(0, 2), (3, 5)])
def test_spellings_are_merged_unless_their_targets_differ(run, effect, level_count):
    random = np.random.default_rng(0)
    codes = random.integers(5, size=300)
    X = pd.DataFrame({"c": np.array(["AA", "Aa", "aa", "NA", ""])[codes]})
    y = effect * codes + random.normal(size=300)
    model = create_model().fit(X, y)
    assert len(model.schema_.categories["c"]) == level_count
    assert rmse(model.predict(X), y) < 1.1
    X.assign(y=y).to_csv("a.csv", index=False)
    run("sweep a.csv --features all --width 3 --penalty 1e-3 --save model")
    printed = pd.read_csv(io.StringIO(run("predict model a.csv").out))
    assert_close(load("model").inputs_for(X), model.inputs_for(X), 0)
    assert_close(printed["prediction"], model.predict(X), 0.01)


def test_records_must_have_the_models_fields():
    model = create_model().fit([{"a": 1, "b": 2}, {"b": 1, "a": 3}], [0, 1])
    assert_close(model.predict({"b": 1, "a": 3}), [1], 0.01)
    assert_close(model.predict(np.array([(1, 3)], [("b", int), ("a", int)])), [1], 0.01)
    for records, message in (
        ([{"a": 1}], "lacks 'b'"),
        ([{"a": 1, "b": 2, "c": 3}], "unseen at fit time"),
        ([{"a": 1, "b": 2}, {"a": 1}], "only one of the records 0 and 1 of X has 'b'"),
    ):
        with pytest.raises(ValueError, match=message):
            model.predict(records)
    with pytest.raises(ValueError, match="fitted without names"):
        create_model().fit([[1, 2], [3, 1]], [0, 1]).predict([{"a": 1, "b": 2}])


def test_named_targets_are_matched_or_refused():
    X = np.arange(20.0)[:, None]
    Y = pd.DataFrame({"p": X[:, 0], "q": -X[:, 0]})
    model = create_model().fit(X, Y)
    for same in Y[["q", "p"]].to_dict("records"), pd.DataFrame(Y.to_numpy()):
        assert model.score(X, same) > 0.99
    with pytest.raises(ValueError, match="y has the targets 'Q', 'p', but the model has 'p', 'q'"):
        model.partial_fit(X, Y.rename(columns={"q": "Q"})[["Q", "p"]])
    assert model.samples_seen_ == 20


@pytest.mark.parametrize("start", [np.datetime64("2024-01-01"), np.timedelta64(0, "D")])
def test_numpy_times_are_read_as_days_in_any_unit(start):
    times = start + np.arange(20)[:, None] * np.timedelta64(1, "D")
    in_ns = times.astype(f"{times.dtype.kind}8[ns]")
    model = create_model().fit(in_ns, np.arange(20))
    days = times.astype(float)
    for X in times, times.astype(object), [[*row] for row in in_ns], pd.DataFrame(in_ns):
        assert_close(model.inputs_for(X), days, 0)
    assert_close(model.inputs_for(np.array([["NaT"]], in_ns.dtype)), [[np.median(days)]], 0)
    for y in in_ns[:, 0], pd.Series(in_ns[:, 0]), pd.DataFrame(in_ns):
        with pytest.raises(ValueError, match="y holds dates or durations"):
            create_model().fit(days, y)


CODES = np.arange(30) % 3
TEXT = np.array([*"abc"])[CODES].tolist()


@pytest.mark.parametrize(
    "create_column",
    [
        lambda: pd.array(pa.array(TEXT, pa.string_view()), pd.ArrowDtype(pa.string_view())),
        lambda: [int(code) * 10**20 for code in CODES],
        lambda: CODES.astype(np.uint64) * np.uint64(2**62),
        lambda: pd.Categorical(pd.to_timedelta(CODES, "D")),
        lambda: pd.array(pd.to_timedelta(CODES, "D"), pd.ArrowDtype(pa.duration("s"))),
        lambda: pd.Categorical([*(2**60 + CODES[:-1]).tolist(), None]),
    ],
)
@pytest.mark.filterwarnings("ignore:Some rows have no id")
def test_rare_column_types_are_features_and_ids(create_column):
    X = pd.DataFrame({"c": create_column(), "x": 1.0})
    assert_close(create_model().fit(X, CODES).predict(X), CODES, 0.05)
    assert_close(create_model(id_col="c").fit(X[:29], CODES[:29]).predict(X)[:29], CODES[:29], 0.05)


def test_polars_integers_of_128_bits_are_numbers():
    polars = pytest.importorskip("polars", "1.20")
    X = polars.DataFrame({"c": polars.Series(CODES, dtype=polars.Int128)})
    assert_close(create_model().fit(X, CODES).inputs_for(X)[:, 0], CODES, 0)


def test_a_forecaster_keeps_its_decimal_mark_and_currency():
    def create_frame(start, cells):
        return pd.DataFrame({"ds": pd.date_range(start, periods=len(cells)), "y": cells})

    model = Forecaster(2).fit(create_frame("2024-01-01", ["2,5 €", "2,25 €"] * 15))
    assert model.read(create_frame("2024-01-31", ["2,125 €"])).values.tolist() == [[2.125]]
    with pytest.raises(ValueError, match=r"is in \$, and was in €"):
        model.update(create_frame("2024-01-31", ["$2.5"]))


SWEEP = "sweep a.csv --features all --width 3 --penalty 1e-3"


@pytest.mark.parametrize("odd_cell", ["18.2 km/kg", "11-13"])
def test_the_command_reads_a_mixed_column_as_krls_does(run, odd_cell):
    unit = " km/l" * odd_cell.endswith("kg")
    X = pd.DataFrame({"x": np.sin(np.arange(400)), "c": [f"{n % 9}{unit}" for n in range(400)]})
    X.loc[3, "c"] = odd_cell
    X.assign(y=X["x"]).to_csv("a.csv", index=False)
    assert "'c' is taken as categories, since a.csv, line 5" in run(f"{SWEEP} --save m").err
    with pytest.warns(DataWarning, match="'c' is taken as categories"):
        expected = create_model().fit(X, X["x"])
    assert_close(load("m").inputs_for(X), expected.inputs_for(X), 0)


def test_a_later_file_is_read_as_the_first_was_or_names_the_option(run):
    days = pd.date_range("2024-01-01", periods=40)
    frame = pd.DataFrame({"x": np.arange(40) / 8, "day": days, "y": np.arange(40.0)})
    frame.to_csv("a.csv", index=False)
    run(f"{SWEEP} --save m")
    expected = run("predict m a.csv").out
    frame.to_csv("b.csv", index=False, sep=";", decimal=",", date_format="%d.%m.%Y")
    assert "--decimal ," in run("predict m b.csv --separator ;", 1).err
    assert "--date-format %d/%m/%Y" in run("predict m b.csv --decimal ,", 1).err
    assert run("predict m b.csv --decimal , --date-format %d.%m.%Y").out == expected


def test_the_command_reads_compressed_text_and_large_ids_beside_a_null(run, monkeypatch):
    ids = pd.array([*(2**60 + CODES[:-1]).tolist(), None], "Int64")
    frame = pd.DataFrame({"x": np.sin(np.arange(30)), "id": ids, "y": CODES})
    pa.parquet.write_table(pa.table(frame).replace_schema_metadata(), "a.parquet")
    Path("a.CSV.GZ").write_bytes(gzip.compress(frame[:29].to_csv(index=False).encode()))
    run("sweep a.CSV.GZ --features x --id id --width 3 --penalty 1 --save m")
    printed = pd.read_csv(io.StringIO(run("predict m a.parquet").out))
    assert_close(printed["prediction"][:29], CODES[:29], 1e-6)
    Path("cut.csv.gz").write_bytes(Path("a.CSV.GZ").read_bytes()[:-30])
    assert "cut.csv.gz cannot be read as gzip" in run("predict m cut.csv.gz", 1).err
    monkeypatch.setattr("gpu_krls.data.files.LARGEST_TEXT_FILE", 900)
    assert "over the limit" in run("predict m a.CSV.GZ", 1).err


def test_the_command_keeps_groups_in_one_fold(run):
    random = np.random.default_rng(0)
    rows = random.normal(size=(30, 3)).repeat(5, axis=0) + random.normal(0, 0.01, (150, 3))
    frame = pd.DataFrame(rows, columns=list("aby")).assign(subject=np.arange(150) // 5)
    frame.to_csv("a.csv", index=False)
    line = "sweep a.csv --features all --width 0.3 --penalty 1e-3 --json"
    assert json.loads(run(line).out)["best_rmse"] < 0.3
    assert json.loads(run(f"{line} --groups subject --save m").out)["best_rmse"] > 0.8
    assert load("m").schema_.others == ["a", "b"]
    assert "cannot keep --groups" in run(f"{line} --groups subject --prequential", 1).err
    assert "only with --features" in run("sweep a.csv --groups subject", 1).err


def test_the_command_weighs_rows_and_ranks_by_another_metric(run):
    x = np.sin(np.arange(100))
    is_reliable = np.arange(100) % 2
    frame = pd.DataFrame({"x": x, "w": is_reliable, "y": x + 5 * (1 - is_reliable)})
    frame[:80].to_csv("a.csv", index=False)
    frame[80:].to_csv("b.csv", index=False)
    line = "sweep a.csv --features all --width 3 --penalty 1e-3,10 --weights w --scoring MAE"
    assert "weighted neg_mean_absolute_error" in run(f"{line} --save m").out
    result = json.loads(run(f"{line} --json").out)
    assert -0.01 < result["best_score"] == result["results"][0]["score"]
    run("update m b.csv")
    assert_close(load("m").predict(frame[["x"]]), x, 0.01)
    assert "one of mse, rmse, mae" in run(f"{line} --scoring accuracy", 1).err
    frame.assign(w=-1).to_csv("a.csv", index=False)
    assert "line 2, column 'w': a weight must be" in run(line, 1).err


@pytest.mark.parametrize("number", [2.125, np.float32(2.125), Decimal("2.125")])
def test_a_number_among_text_keeps_its_value_under_a_decimal_comma(number):
    model = fit_column(["1,5", "2,25", "3,75"])
    assert read_cells(model, pd.Series([number, "1,5"], dtype=object)).tolist() == [2.125, 1.5]
    assert read_cells(model, pd.Series([number, "1"], dtype=object)).tolist() == [2.125, 1]


@pytest.mark.parametrize("cell", ["5%", "$5", "5 kW"])
def test_a_column_that_held_numbers_takes_no_unit_later(cell):
    X = pd.DataFrame({"c": [0.01, 0.02, 0.05]})
    for first in X, X.assign(level=["a", "b", "a"]):
        model = create_model().fit(first, [1, 2, 3])
        with pytest.raises(ValueError, match="is not a number"):
            model.predict(first.assign(c=cell))
        assert_close(model.predict(first.astype(str)), model.predict(first), 0)
    series = pd.DataFrame({"ds": pd.date_range("2024", periods=31), "y": np.arange(31) / 100})
    with pytest.raises(ValueError, match="is not a number"):
        Forecaster(lags=2).fit(series[:30]).update(series[30:].assign(y=cell))
