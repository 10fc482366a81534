"""gpu-krls example, and the data that it writes."""

from pathlib import Path

import pandas as pd
import pytest

from gpu_krls.datasets import samples

NAMES = ["sales.csv", "tomorrow.csv", "stores.csv", "houses.csv"]


def contents(folder="."):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_it_says_what_it_wrote(run):
    lines = run("example").out.splitlines()
    assert sorted(contents()) == sorted(NAMES)
    for name, line in zip(NAMES, lines, strict=True):
        table = pd.read_csv(name)
        assert line.startswith(f"Wrote {name}: ")
        assert f", {len(table)} row" in line
        assert table.notna().all(axis=None)
    assert sum(map(len, contents().values())) < 25_000


def test_every_folder_gets_the_same_files(run):
    assert f"Wrote {Path('a/b/sales.csv')}: " in run("example a/b").out
    run("example c")
    assert contents("a/b") == contents("c")


def test_tomorrow_follows_the_sales(run):
    run("example")
    both = pd.concat(pd.read_csv(name, parse_dates=["date"]) for name in NAMES[:2])
    assert (both["date"].diff().dropna() == pd.Timedelta(days=1)).all()


def test_a_second_run_writes_only_what_is_missing(run):
    run("example")
    before, written = contents(), Path("sales.csv").stat().st_mtime_ns
    Path("stores.csv").unlink()
    out = run("example").out
    assert (out.count("is already there"), out.count("Wrote stores.csv")) == (3, 1)
    assert (contents(), Path("sales.csv").stat().st_mtime_ns) == (before, written)


@pytest.mark.parametrize("name", [NAMES[0], NAMES[-1]])
def test_a_users_file_stops_it_before_anything_is_written(run, name):
    Path(name).write_bytes(b"mine\n")
    done = run("example", 1)
    assert (done.out, contents()) == ("", {name: b"mine\n"})
    assert done.err.startswith(f"error: {name}: it exists and is not the sample")


def test_an_edit_of_the_same_length_is_kept(run):
    run("example")
    edited = Path("sales.csv").read_bytes().replace(b"2024", b"2025")
    Path("sales.csv").write_bytes(edited)
    run("example", 1)
    assert Path("sales.csv").read_bytes() == edited


@pytest.mark.parametrize("make", [Path.mkdir, lambda path: path.symlink_to("elsewhere")])
def test_a_folder_or_a_broken_link_of_that_name_stops_it_too(run, make):
    make(Path("houses.csv"))
    assert "nothing was written" in run("example", 1).err
    assert [path.name for path in Path().iterdir()] == ["houses.csv"]


def test_the_folder_must_not_be_a_file(run):
    Path("notes").write_bytes(b"mine")
    assert run("example notes", 1).err == "error: notes: it is not a folder\n"


@pytest.mark.parametrize("generate", [samples.sales, samples.stores, samples.houses])
def test_the_seed_decides_the_values(generate):
    assert generate(seed=1).equals(generate(seed=1))
    assert not generate(seed=1).equals(generate(seed=2))
