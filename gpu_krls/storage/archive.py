"""A zip file of one JSON header and plain NumPy arrays. Nothing in it is pickled."""

import json
import math
import zipfile
import zlib
from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_krls.atomic import replacing

DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    ValueError,
    RuntimeError,
    SyntaxError,
    OverflowError,
)
"""What reading a damaged archive can raise."""


def to_json(value: Any) -> Any:
    """For json.dumps(default=...): NumPy and pandas values, and ranges, as plain ones."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, range):
        return list(value)
    raise TypeError(f"{value!r} cannot be saved")


def _stringify_keys(value: Any) -> Any:
    """JSON takes no tuple as a key, which an id from several columns is."""
    if isinstance(value, Mapping):
        return {str(k) if isinstance(k, tuple) else k: _stringify_keys(v) for k, v in value.items()}
    if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        return [*map(_stringify_keys, value)]
    return value


def write_archive(
    path: str | PathLike[str], header: Mapping[str, Any], arrays: Mapping[str, NDArray]
) -> None:
    text = json.dumps(_stringify_keys(header), default=to_json)
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("header.json", text)
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _read_array(archive: zipfile.ZipFile, name: str) -> NDArray:
    """NumPy would take the memory that a shape claims before it found the data to be short."""
    with archive.open(name) as member:
        is_short = np.lib.format.read_magic(member) == (1, 0)
        read = (
            np.lib.format.read_array_header_1_0 if is_short else np.lib.format.read_array_header_2_0
        )
        shape, _, dtype = read(member)
        if math.prod(shape) * dtype.itemsize != archive.getinfo(name).file_size - member.tell():
            raise ValueError(f"{name} does not hold an array of shape {shape}")
        member.seek(0)
        return np.lib.format.read_array(member)


def read_archive(path: str | PathLike[str]) -> tuple[dict[str, Any], dict[str, NDArray]]:
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if (damaged := archive.testzip()) is not None:
                    raise zipfile.BadZipFile(f"{damaged} fails its checksum")
                arrays = {
                    name.removesuffix(".npy"): _read_array(archive, name)
                    for name in archive.namelist()
                    if name.endswith(".npy")
                }
                return json.loads(archive.read("header.json")), arrays
        except OSError as error:  # A damaged offset makes zipfile seek out of the file.
            raise zipfile.BadZipFile(error) from error
