"""A table from a file: CSV and its dialects, xlsx, Parquet, npy, or standard input."""

import io
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from gpu_krls.data.files.delimited import read_cells, read_text
from gpu_krls.data.frames import table_of
from gpu_krls.data.table import FileOptions, Table
from gpu_krls.text import quoted_list

LARGEST_TEXT_FILE = 2**28
LARGEST_BINARY_FILE = 2**32
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_NOT_READ = (".xz", ".zip", ".xls", ".ods", ".json", ".feather", ".arrow", ".pdf")


def _from_frame(source: str, frame: pd.DataFrame, has_header: bool = True) -> Table:
    if frame.index.name is None and frame.index.dtype.kind in "iu":
        frame = frame.reset_index(drop=True)
    if frame.empty:
        raise ValueError(f"{source} has no rows")
    table = table_of(source, frame)
    names = enumerate(table.names, 1)
    labels = [(name if has_header else "") or str(number) for number, name in names]
    return replace(
        table, labels=list(labels), lines=table.lines + 1, is_file=True, has_header=has_header
    )


def _read_workbook(path: Path, options: FileOptions) -> Table:
    with zipfile.ZipFile(path) as archive:
        unpacked = sum(item.file_size for item in archive.infolist())
    _check_size(str(path), unpacked, LARGEST_TEXT_FILE)
    sheets = pd.read_excel(path, None, header=None, dtype=str, na_filter=False, engine="openpyxl")
    wanted = (options.sheet or "").casefold()
    found = [name for name, rows in sheets.items() if len(rows) and wanted in ("", name.casefold())]
    if len(found) != 1:
        raise ValueError(
            f"{path} has sheets {quoted_list(sheets)}: choose one with data with --sheet"
        )
    return read_cells(str(path), sheets[found[0]].fillna("#N/A"), options)


def _read_parquet(path: Path) -> pd.DataFrame:
    from pyarrow import parquet

    # Floats would merge large integers in a column that has a null.
    return parquet.read_table(path).to_pandas(integer_object_nulls=True)


def _read_text_bytes(path: Path) -> bytes:
    """Read at most one byte more than the limit, however large the file is once decompressed."""
    if (compression := _COMPRESSIONS.get(path.suffix.lower())) is None:
        return path.read_bytes()
    try:
        with pa.input_stream(path, compression) as stream:
            return stream.read(LARGEST_TEXT_FILE + 1)
    except OSError as error:
        raise ValueError(f"{path} cannot be read as {compression}: {error}") from error


def _read_binary(path: Path, options: FileOptions) -> Table:
    try:
        if path.suffix.lower() == ".xlsx":
            return _read_workbook(path, options)
        if path.suffix.lower() == ".npy":
            array = np.load(path, allow_pickle=False)
            return _from_frame(str(path), pd.DataFrame(array), array.dtype.names is not None)
        return _from_frame(str(path), _read_parquet(path))
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError, SyntaxError) as error:
        if str(error).startswith(str(path)):
            raise
        raise ValueError(f"{path} cannot be read as {path.suffix[1:]}: {error}") from error


def _check_size(source: str, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(
            f"{source} is over the limit of {limit >> 20:,} MiB for its format. Keep only the "
            "columns that you need, or feed it in parts with gpu-krls update."
        )


def _decoded(source: str, data: bytes, encoding: str) -> str:
    _check_size(source, len(data), LARGEST_TEXT_FILE)
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding).read().removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{source} is not {encoding} text ({error}). Save it as UTF-8, or give --encoding, "
            "such as cp1252 or utf-16."
        ) from error


def read_table(file: str, options: FileOptions = FileOptions()) -> Table:
    """`file` is a path, whose ending gives the format, or "-" for text on standard input."""
    path, source = Path(file), "standard input" if file == "-" else file
    is_binary = path.suffix.lower() in (".xlsx", ".npy", ".parquet", ".pq")
    if path.suffix.lower() in _NOT_READ:
        raise ValueError(
            f"{source}: {path.suffix} files are not read. Save it as CSV, xlsx or Parquet."
        )
    if file != "-":
        limit = LARGEST_BINARY_FILE if is_binary else LARGEST_TEXT_FILE
        _check_size(source, path.stat().st_size, limit)
    if is_binary:
        return _read_binary(path, options)
    data = sys.stdin.buffer.read(LARGEST_TEXT_FILE + 1) if file == "-" else _read_text_bytes(path)
    text = _decoded(source, data, options.encoding or "utf-8")
    del data
    return read_text(source, text, options)


@contextmanager
def table_of_file(file: str, options: FileOptions) -> Iterator[Table]:
    """Afterwards the table is empty, and the memory that Arrow would keep is free for models."""
    table = read_table(file, options)
    yield table
    table.columns.clear()
    pa.default_memory_pool().release_unused()
