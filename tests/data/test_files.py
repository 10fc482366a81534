"""Files as people save them give the clean file's values, or a message that names the cause."""

import io
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gpu_krls.data.codes import suspected_code
from gpu_krls.data.files import read_table
from gpu_krls.data.table import FileOptions
from tests.data import reading
from tests.data.reading import as_series, read_file
from tests.support import assert_close, shared_file

DATES = pd.date_range("2021-01-25", periods=20)
VALUES = (1500 + 900 * np.sin(np.arange(20))).round(2)
FRAME = pd.DataFrame({"date": DATES, "shop": "Café, Nord", "sales": VALUES})
CLEAN = FRAME.to_csv(index=False)


UNDATED = FRAME.assign(date=[f"n{row}x" for row in range(20)]).rename(columns={"date": "label"})
SPACED = FRAME.assign(shop=7, cost=1.5).to_string(index=False)


def read(path, *options):
    return as_series(read_file(path, *options)[0])


def with_line(text, number, line):
    lines = text.splitlines()
    return "\n".join([*lines[: number - 1], line, *lines[number - 1 :]]) + "\n"


@pytest.fixture
def read_text(tmp_path):
    def run(text, *options):
        return as_series(reading.read_text(tmp_path, text, *options or ["--target", "sales"])[0])

    return run


def assert_is_clean(series):
    assert series.index.tolist() == DATES.tolist()
    assert_close(series, VALUES, 0)


VARIANTS = {
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "pipes": FRAME.to_csv(index=False, sep="|"),
    "spaces": FRAME.drop(columns="shop").to_string(index=False),
    "decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "thousands": FRAME.assign(sales=[f"{v:,.2f}" for v in VALUES]).to_csv(index=False),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title": "Sales for 2021\n\n" + CLEAN,
    "padded title": "Sales,,\n,,\n" + CLEAN + ",,\nSource: the till,,\n",
    "comments": '# a "quote, and 3, commas\n#\n' + CLEAN,
    "commented header": "# " + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n  \n"),
    "letter case": CLEAN.replace("date,shop,sales", "DATE,Shop, Sales "),
    "separator hint": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "row numbers": FRAME.to_csv(),
    "units": with_line(CLEAN, 2, ",,EUR"),
    "units with dashes": with_line(CLEAN, 2, "-,-,(thousands)"),
    "groups above": "When,Where,How much\n" + CLEAN,
    "notes above": "Shop,Nord,\nMade,2024-01-05,\n\n" + CLEAN,
    "three header rows": CLEAN.replace("date,shop,sales", "Price,shop,sales\nTicker,Z,Z\nDate,,"),
    "wrapped name": CLEAN.replace("shop", '"the\nshop"'),
    "wrapped cell": CLEAN.replace("Café, Nord", "Café,\nNord, 2"),
    "space after commas": FRAME.to_csv(index=False).replace(',"', ', "').replace('",', '", '),
    "joined files": with_line(CLEAN, 9, "date,shop,sales"),
    "comment within": with_line(CLEAN, 9, "# closed, for, a, day, 1"),
    "trailing commas": CLEAN.replace("\n", ",\n").replace("sales,", "sales"),
    "short rows": FRAME.assign(note="").to_csv(index=False).replace(",\n", "\n", 12),
    "R's row numbers": FRAME.set_axis(range(1, 21)).to_csv(index_label=False),
    "currency": FRAME.assign(sales=[f"${v:,.2f}" for v in VALUES]).to_csv(index=False),
    "estimates": CLEAN.replace(str(VALUES[3]), f"{VALUES[3]}*"),
    "remarks after spaces": SPACED + "  Provisional",
    "units under spaces": "A title of four words\n" + with_line(SPACED, 2, "  EUR  EUR"),
    "footnote with a comma": CLEAN + "Source: the till, Nord\n",
    "total": CLEAN + f"Total,,{VALUES.sum()}\n",
    "old Mac": CLEAN.replace("\n", "\r"),
    "descending": FRAME[::-1].to_csv(index=False),
    "parts": FRAME.assign(year=DATES.year, month=DATES.month, day=DATES.day)
    .drop(columns="date")
    .to_csv(),
    **{
        spelling: FRAME.to_csv(index=False, date_format=spelling)
        for spelling in (
            "%d/%m/%Y",
            "%m/%d/%y",
            "%d.%m.%Y %H:%M",
            "%b %d, %Y",
            "%d-%b-%Y",
            "%Y%m%d",
        )
    },
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_give_the_clean_values(read_text, variant):
    assert_is_clean(read_text(VARIANTS[variant]))


def test_other_formats_give_the_clean_values(tmp_path):
    FRAME.to_excel(tmp_path / "a.xlsx", index=False, startrow=2)
    FRAME.set_index("date").to_parquet(tmp_path / "a.parquet")
    np.save(tmp_path / "a.npy", VALUES)
    for name in "a.xlsx", "a.parquet":
        assert_is_clean(read(tmp_path / name, "--target", "sales"))
    assert_close(read(tmp_path / "a.npy"), VALUES, 0)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1.5\n2.5\n-3\n", [1.5, 2.5, -3]),
        ("sales\n1,5\n2,25\n3\n", [1.5, 2.25, 3]),
        ('Title\n""\nsales\n1.5\n""\n2.5\nNA\n\n', [1.5, np.nan, 2.5, np.nan]),
        ("sales\n\n1\n\n2\n\n4\n", [1, 2, 4]),
        ("sales\n1.5\n#DIV/0!\n2.5\n", [1.5, np.nan, 2.5]),
        (",sales\n0,5\n1,3\n2,4\n", [5, 3, 4]),
        ("time,sales\n2020.5,2\n2020.25,1\n", [1, 2]),
    ],
)
def test_a_lone_column_needs_no_name(read_text, text, values):
    np.testing.assert_array_equal(read_text(text, "--seed", "0"), values)


def test_of_two_readings_of_dates_the_evenly_spaced_one_is_taken(read_text):
    months = pd.date_range("2020-01-01", periods=30, freq="MS")
    for spelling in "%d/%m/%Y", "%m/%d/%Y":
        text = pd.DataFrame({"when": months, "sales": 1.5}).to_csv(
            index=False, date_format=spelling
        )
        assert read_text(text).index.tolist() == months.tolist()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            CLEAN.replace(str(VALUES[3]), "about 5"),
            "line 5, column 'sales': 'about 5' is not a number",
        ),
        (CLEAN.replace(str(VALUES[0]), "oops"), "line 2, column 'sales': 'oops' is not a number"),
        (CLEAN + "Rest,,99\n", "line 22, column 'date': 'Rest' is not a date"),
        ("sales\n1\n2\n\n3\n", "line 4 is blank.*--blank-lines missing"),
        ('sales,note\n1,a\n2,"b\n3,c\n4,d\n', "opens a quote .* in line 3"),
        ('sales,note\n1,a\n2,"\n3,c\n4,"\n5,e\n', "opens a quote .* in line 3"),
        ('note,sales\na,1\nb,2\nc,3\n"d,4\n', "opens a quote .* in line 5"),
        ('a,sales\n"x\ny",1\nb,2\nc,two\nd,3\n', "line 5, column 'sales'"),
        (SPACED.replace(f" {VALUES[4]} ", " "), "3 cells in line 6.*Write NA"),
        (CLEAN.replace("shop,sales", "sales,shop"), "holds text, and must hold numbers"),
        ("sales\n5%\n0.07\n0.08\n", "'5%' is not a number"),
        (CLEAN + "2021-02-14,x,1,2\n", "4 cells in line 22, but 3 columns"),
        (
            CLEAN.replace("sales", "price"),
            "no column 'sales'; its columns are 'date', 'shop', 'price'",
        ),
        (CLEAN.replace("shop", "sales"), "'sales' names columns 2 and 3"),
        ("a;sales\n1;1,340\n2;1,558\n", "'1,340' may start decimals or divide thousands"),
        ("a;sales\n1;1.340\n2;960\n", "'1.340' may start decimals or divide thousands"),
        ("date,sales\n01/02/2020,1\n01/03/2020,2\n", "may be 2020-02-01 or 2020-01-02"),
        ("date,sales\n", "has no numbers"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(read_text, text, message):
    with pytest.raises(ValueError, match=message):
        read_text(text)


def test_other_encodings_and_damaged_files_are_named(tmp_path):
    (tmp_path / "a.csv").write_bytes(CLEAN.encode("cp1252"))
    with pytest.raises(ValueError, match=r"not utf-8 text.*--encoding"):
        read(tmp_path / "a.csv")
    assert_is_clean(read(tmp_path / "a.csv", "--encoding", "cp1252"))
    for name in "a.xlsx", "a.parquet", "a.npy":
        (tmp_path / name).write_bytes(b"not what it says")
        with pytest.raises(ValueError, match=f"{name} cannot be read as"):
            read(tmp_path / name)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with open(tmp_path / "huge.csv", "wb") as file:
        file.truncate(2**28 + 1)
    with pytest.raises(ValueError, match="over the limit of 256 MiB"):
        read(tmp_path / "huge.csv")


@pytest.mark.parametrize(
    ("meaning", "values"), [("missing", [1, 2, np.nan, 3]), ("skip", [1, 2, 3])]
)
def test_a_blank_line_in_one_column_means_what_the_user_says(read_text, meaning, values):
    np.testing.assert_array_equal(read_text("v\n1\n2\n\n3\n\n", "--blank-lines", meaning), values)


@pytest.mark.parametrize("label", ["Total", "GRAND TOTAL", "Yhteensä", ""])
def test_a_total_is_left_out_by_line(tmp_path, label):
    text = UNDATED.to_csv(index=False) + f"{label},,{VALUES.sum():.2f}\n"
    panel, notes = reading.read_text(tmp_path, text)
    assert_close(panel.values[:, 0], VALUES, 0)
    assert "Totals are left out of" in notes
    assert "line 22" in notes


def lines_kept(tmp_path, frame, **options):
    frame.to_csv(path := tmp_path / "a.csv", index=False)
    with warnings.catch_warnings(action="ignore"):
        return read_table(str(path), FileOptions(**options)).lines.tolist()


@pytest.mark.parametrize(
    "label", ["Subtotal", "Total", "Average", "Max", "Min", "Sum", "Year total"]
)
@pytest.mark.parametrize(("n", "n_columns"), [(5, 36), (12, 1), (300, 2)])
def test_a_name_that_only_sounds_like_a_total_is_data(tmp_path, label, n, n_columns):
    random = np.random.default_rng(n)
    frame = pd.DataFrame(random.normal(50, 9, (n, n_columns)).round(2)).add_prefix("v")
    for names in [*"a" * (n - 1), label], random.choice(["a", label], n):
        frame.insert(0, "kind", names)
        assert len(lines_kept(tmp_path, frame)) == n
        del frame["kind"]


@pytest.mark.parametrize("on_top", [False, True])
@pytest.mark.parametrize("sizes", [(3, 4), (1, 5, 2, 9)])
def test_rows_whose_numbers_sum_up_others_are_left_out(tmp_path, on_top, sizes):
    random, rows = np.random.default_rng(0), []
    groups = np.split(values := random.uniform(1, 90, (sum(sizes), 2)), np.cumsum(sizes)[:-1])
    for group in groups:
        own = [*(["item", *row] for row in group), ["Subtotal", *group.sum(axis=0)]]
        rows += own[::-1] if on_top else own
    rows += [["Total", values[:, 0].sum(), 7], ["Average", *values.mean(axis=0)]]
    frame = pd.DataFrame(rows, columns=["kind", "sold", "price"]).round(1)
    assert lines_kept(tmp_path, frame) == (frame.index[frame["kind"] == "item"] + 2).tolist()
    frame = pd.DataFrame({"kind": ["Max", "Mini", "Pro", "Total"], "sold": [5, 30, 12, 47]})
    assert lines_kept(tmp_path, frame) == [2, 3, 4]


def test_a_total_beside_years_is_one_unless_it_is_a_series(tmp_path):
    houses = pd.DataFrame({"name": [*"abc", "Total"], "year": [1970, 1990, 1983, 1981]})
    assert lines_kept(tmp_path, houses.assign(price=[30, 41, 52, 123])) == [2, 3, 4]
    shops = pd.DataFrame({"shop": ["a", "b", "Total"] * 2, "year": np.repeat([2020, 2021], 3)})
    assert len(lines_kept(tmp_path, shops.assign(sold=[30, 41, 71, 35, 42, 77]))) == 6


def test_a_models_own_category_is_never_a_total_and_its_accents_may_differ(run):
    random = np.random.default_rng(0)
    kinds, x = random.choice(["caf\u00e9", "Average", "bar"], 200), random.normal(size=200)
    pd.DataFrame({"kind": kinds, "x": x, "y": x + 50 * (kinds == "bar")}).to_csv("a.csv")
    run("sweep a.csv --features all --width 2 --penalty 0.01 --no-verify --save model")
    Path("b.csv").write_text("kind,x\ncaf\u00e9,0\ncafe\u0301,1\nbar,2\nAverage,1\n", "utf-8")
    found = pd.read_csv(io.StringIO(run("predict model b.csv").out))["prediction"]
    assert_close(found, [0, 1, 52, 1], 0.3)


def test_an_id_is_one_series_however_its_accent_is_stored(tmp_path):
    frame = FRAME.assign(shop=["Zu\u0308rich", "Z\u00fcrich"] * 10)[["shop", "date", "sales"]]
    panel, _ = reading.read_text(tmp_path, frame.to_csv(index=False), "--id", "shop")
    assert panel.lengths.tolist() == [20]


@pytest.mark.parametrize(
    "real",
    [
        [49, 79, 129, 149, 199, 229, 999, 999],
        [2.99, 3.49, 4.99, 5.49, 6.99, 7.99, 8.49, 9.99, 12.99, 15, 19.99, 99.99, 99.99],
        [199, 250, 299, 499, 799, 1299, 9999],
        [*range(4, 18), -1, -1],
    ],
)
def test_prices_and_returns_are_no_codes(real):
    assert suspected_code(np.array(real, float)) is None
    assert suspected_code(np.r_[np.arange(18.0, 90), 999]) == 999
    assert suspected_code(np.r_[np.arange(50.0, 300), -1, -1]) == -1


@pytest.mark.parametrize(
    "names", [["#1001", "#1002"], ["#7", "8"], ["Total", "North"], ["NA", "EU"]]
)
def test_odd_ids_are_ids(tmp_path, names):
    frames = [FRAME.assign(shop=name)[["shop", "date", "sales"]] for name in names]
    panel, notes = reading.read_text(
        tmp_path, pd.concat(frames).to_csv(index=False), "--id", "shop"
    )
    assert (panel.names, panel.lengths.tolist(), notes) == (names, [20, 20], "")


def test_a_row_that_is_commented_out_is_named(tmp_path):
    panel, notes = reading.read_text(tmp_path, CLEAN.replace("2021-01-27", "#2021-01-27"))
    assert panel.n_rows == 19
    assert "start with # are left out" in notes
    assert "line 4" in notes


def test_columns_under_a_group_are_named_by_both_rows(tmp_path):
    wide = pd.DataFrame(np.c_[VALUES, -VALUES, 2 * VALUES, 3 * VALUES], DATES.rename("Date"))
    wide.columns = pd.MultiIndex.from_product(
        [["Close", "High"], ["A", "B"]], names=["Price", "Ticker"]
    )
    merged = wide.to_csv().replace("Close,Close,High,High", "Close,,High,")
    for text in wide.to_csv(), merged:
        panel, _ = reading.read_text(tmp_path, text, "--target", "all")
        assert panel.names == ["Close A", "Close B", "High A", "High B"]
        assert panel.schema.time == ["Date"]


def test_the_header_can_be_given(tmp_path):
    text = "7,8\n101,102\n" + "".join(f"{v},{-v}\n" for v in VALUES)
    panel, notes = reading.read_text(tmp_path, text, "--skip-rows=1", "--header=1", "--target=102")
    assert_close(panel.values[:, 0], -VALUES, 0)
    assert "skips 1 line" in notes
    panel, _ = reading.read_text(
        tmp_path, "NA,0,1\n" + "1,2,3\n" * 3, "--header=none", "--target=3"
    )
    assert panel.n_rows == 4


@pytest.mark.parametrize("times", [range(2001, 2011), pd.date_range("2020", periods=10, freq="MS")])
def test_times_across_the_top_give_a_series_for_each_row(tmp_path, times):
    frame = pd.DataFrame(VALUES.reshape(2, 10), pd.Index(["Peru", "Mali"], name="land"), times)
    text = "Source,Made up\n\n" + frame.to_csv()
    panel, _ = reading.read_text(tmp_path, text)
    assert panel.names == ["Peru", "Mali"]
    assert as_series(panel).index.tolist() == 2 * list(times)
    assert_close(panel.values[:, 0], VALUES, 0)
    with pytest.raises(ValueError, match="across the top"):
        reading.read_text(tmp_path, text, "--target", "3")


def test_a_workbooks_error_cells_are_missing(tmp_path):
    cells = [*VALUES[:3], "#N/A", "#DIV/0!", *VALUES[5:]]
    FRAME.assign(sales=cells, shop="#REF!").to_excel(tmp_path / "a.xlsx", index=False)
    np.testing.assert_array_equal(
        read(tmp_path / "a.xlsx"), np.r_[VALUES[:3], np.nan, np.nan, VALUES[5:]]
    )


def test_series_that_would_be_spliced_are_refused(read_text):
    text = pd.DataFrame({"shop_id": np.repeat([1, 2], 10), "sales": VALUES}).to_csv(index=False)
    with pytest.raises(ValueError, match="--id shop_id"):
        read_text(text)
    assert len(read_text(text, "--id", "none")) == 20


def test_only_a_usual_code_that_stands_apart_is_suspected():
    random = np.random.default_rng(0)
    ordinary = random.normal(20, 5, 500)
    assert suspected_code(np.r_[ordinary, -200, -200]) == -200
    assert suspected_code(np.r_[ordinary, 9999]) == 9999
    assert suspected_code(np.r_[100 * ordinary, -200, -200]) == -200
    assert suspected_code(np.array([-999.0]), ordinary) == -999
    for values in (
        ordinary,
        np.r_[ordinary, 500, 500],
        np.r_[1000 + ordinary, 0, 0, 0],
        np.r_[20 * ordinary, 999, 999],
        np.r_[np.round(ordinary), 99],
        random.integers(-1, 30, 500) * 1.0,
    ):
        assert suspected_code(values) is None


def test_the_air_quality_file_reads_as_it_is():
    path = shared_file("data/AirQualityUCI.csv")
    panel, _ = read_file(path, "--target", "t", "--missing=-200")
    assert (panel.n_rows, panel.n_incomplete, panel.values[0, 0]) == (9357, 366, 13.6)
    hours = pd.date_range("2004-03-10 18:00", periods=9357, freq="h")
    assert as_series(panel).index.tolist() == hours.tolist()
    with pytest.raises(ValueError, match="-200 occurs 366 times"):
        read(path, "--target", "T")


@pytest.mark.parametrize(
    ("cell", "value"), [("($1,200.5)", -1200.5), ("12,5-", -12.5), ("₹1,50,000.5", 150_000.5)]
)
def test_numbers_as_accounts_write_them(tmp_path, cell, value):
    text = "date;v\n" + "".join(f"2024-01-{day};{cell}\n" for day in range(10, 20))
    assert reading.read_text(tmp_path, text)[0].values[:, 0].tolist() == [value] * 10


def test_a_format_that_is_not_read_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"\.zip files are not read"):
        read_file(tmp_path / "sales.csv.zip")
