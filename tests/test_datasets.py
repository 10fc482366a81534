import functools
import http.server
import threading
from dataclasses import replace

import numpy as np
import pytest

from gpu_krls import datasets
from gpu_krls.datasets import published
from tests.support import assert_close, paper_nino, paper_sunspots

FILES = {
    "SN_ms_tot_V2.0.csv": "1999;11;1999.874;  -1.0;-1;-1;1\n1999;12;1999.958;  12.5;-1;-1;1\n",
    "nino34.long.data": " 1999 1999\n 1999" + "  26.5" * 11 + " -99.99\n -99.99\n a footer\n",
}


def test_generated_series_have_the_papers_moments():
    for series, mean, variance in (
        (datasets.mackey_glass(20_000), 0.89, 0.083),
        (datasets.lorenz(11_000), 25.42, 77.44),
    ):
        assert_close(series.mean() / mean, 1, 0.02)
        assert_close(series.var() / variance, 1, 0.05)
    X, y = datasets.nonlinear_regression(5000)
    assert_close(np.std(y - np.sin(X[:, 0]) - X[:, 1] / 10 - np.cos(X[:, 2])), 0.1, 0.005)


@pytest.mark.parametrize(
    "generate",
    [
        datasets.mackey_glass,
        datasets.lorenz,
        lambda n, seed: datasets.nonlinear_regression(n, seed=seed)[1],
    ],
)
def test_a_seed_fixes_the_values_whatever_the_length(generate):
    assert_close(generate(50, 1), generate(90, 1)[:50], 0)
    assert (generate(50, 1) != generate(50, 2)).any()


def test_the_publishers_files_give_the_papers_series():
    for series, length, mean in (paper_sunspots(), 3216, 82.46), (paper_nino(), 1800, 26.96):
        assert len(series) == series.count() == length
        assert_close(series.mean(), mean, 0.005)


@pytest.fixture
def publisher(tmp_path, monkeypatch):
    """A local server in the place of both publishers. Yields the folder that it serves."""
    folder = tmp_path / "served"
    folder.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setattr(
            published,
            "SOURCES",
            {k: replace(s, folder_url=url) for k, s in published.SOURCES.items()},
        )
        monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


def test_files_are_downloaded_once(publisher):
    for name, text in FILES.items():
        (publisher / name).write_text(text)
    for _ in range(2):
        np.testing.assert_array_equal(datasets.sunspots(), [np.nan, 12.5])
        np.testing.assert_array_equal(datasets.nino()["1999-11":], [26.5, np.nan])
        for file in publisher.iterdir():
            file.unlink()


def test_a_failed_or_wrong_download_is_named_and_not_kept(publisher):
    with pytest.raises(FileNotFoundError, match=r"nino34\.long\.data could not be downloaded"):
        datasets.nino()
    (publisher / "nino34.long.data").write_text("<html>moved</html>")
    with pytest.raises(ValueError, match="is not laid out as"):
        datasets.nino()
    (publisher / "nino34.long.data").write_text(FILES["nino34.long.data"])
    assert datasets.nino().count() == 11
